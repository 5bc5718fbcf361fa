"""Frozen matrices in int8, int4, NF4 or half precision: `codecs` packs them, `layers` computes with them."""
