"""Tokenize and truncate records into examples. Start at `record_tokenizer.py`."""
