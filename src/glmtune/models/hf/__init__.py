"""The family of all causal models that transformers implements. Start at `family.py`."""
