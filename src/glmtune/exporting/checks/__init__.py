"""Check an export's logits and prompts against those of training. Start at `logits.py`."""
