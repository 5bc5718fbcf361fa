"""The on-disk cache of tokenized data. Start at `token_store.py`."""
