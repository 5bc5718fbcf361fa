"""The GLM models in their published layouts, one folder for each. Start at `published.py`."""
