"""Read lists of chat messages. Start at `reader.py`."""
