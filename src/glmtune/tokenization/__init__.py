"""Tokenizers and chat templates. Start at `jinja/template.py`; the older GLMs' templates are in `models/glm`."""
