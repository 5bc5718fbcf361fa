"""Tokenizers and chat templates. Start at `jinja/template.py`, or `sentence_piece.py` for older GLMs."""
