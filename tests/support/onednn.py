"""Tiny models are too small for oneDNN's products, and most processors do not take them."""

from glmtune.ops import products


def take_for_every_product(patch):
    patch.setattr(products, "_onednn_is_faster", lambda: True)
    patch.setattr(products, "_FEWEST_ROWS", 1)
    patch.setattr(products, "_SMALLEST_WEIGHT", 1)
