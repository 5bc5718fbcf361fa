"""Tiny models are too small for oneDNN's matmuls, and most processors do not take them."""

from glmtune.ops import matmul


def use_for_every_matmul(patch):
    patch.setattr(matmul.LINEAR, "_chosen", {})
    patch.setattr(matmul, "_onednn_is_faster", lambda: True)
    patch.setattr(matmul, "_FEWEST_ROWS", 1)
    patch.setattr(matmul, "_SMALLEST_WEIGHT", 1)
