"""Tiny models are too small for oneDNN's matmuls, and most processors do not take them."""

from glmtune.ops import matmul


def use_for_every_matmul(patch):
    patch.setattr(matmul.LINEAR, "_chosen", {})
    patch.setattr(matmul, "_has_onednn_for_avx512", lambda: True)
    patch.setattr(matmul, "_is_amd", lambda: True)
    patch.setattr(matmul, "_FEWEST_ROWS", 1)
    patch.setattr(matmul, "_SMALLEST_WEIGHT", 1)
