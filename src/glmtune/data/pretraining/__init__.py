"""Cut tokenized corpora into pre-training samples. Start at `datasets.py`."""
