"""Checkpoint storage; start at `run_folder`. Resuming is driven by `_train` in `commands/train.py`."""
