"""Model families: each one's network, chat templates and files. Start at `family.py`, then `registry.py`."""
