"""Read Excel workbooks. Start at `workbooks.py`."""
