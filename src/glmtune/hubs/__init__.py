"""Hugging Face and ModelScope: which one a job uses, whether it answers, and ModelScope's files. Start with `choice`.

`models/loading/hub.py` fetches models and adapters with these, and `data/hub_datasets.py` data sets.
"""
