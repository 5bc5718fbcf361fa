"""What a Jinja chat template's conventions are, found by rendering samples with it.

Start at `writer.py`, which writes prompts and replies. The other modules each find one convention for it.
"""
