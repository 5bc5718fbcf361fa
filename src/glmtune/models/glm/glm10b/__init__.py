"""GLM-10B and the smaller blank-infilling GLMs. Start at `family.py`."""
