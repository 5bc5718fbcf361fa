"""Apply a Jinja chat template, learning its conventions by rendering samples.

Start at `template.py`, then `writer.py`, which renders prompts and replies.
"""
