"""Build a command's datasets from its options. Start at `datasets.py`."""
