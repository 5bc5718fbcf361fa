"""Build models, datasets, memory plans and callbacks from a command's options. Start at `setup.py`."""
