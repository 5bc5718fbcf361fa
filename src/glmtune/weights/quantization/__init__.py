"""Frozen matrices in few bits. `codecs` packs them, `layers` computes with them, `releases` reads published ones."""
