"""The first ChatGLM-6B. Start at `family.py`."""
