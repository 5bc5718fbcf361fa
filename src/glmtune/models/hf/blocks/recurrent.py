"""Run transformers' gated delta net and Kimi delta attention over the segment tree."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from glmtune.models.hf.support import RECURRENT, Unsupported


def find_recurrent(layers: Sequence[nn.Module], config: Any) -> dict[int, nn.Module]:
    """The recurrent block of each layer that has one in place of attention, by the layer's number."""
    found = {}
    for index, kind in enumerate(getattr(config, "layer_types", None) or ()):
        if kind == "linear_attention":
            blocks = [block for block in layers[index].children() if hasattr(block, "conv1d")]
            if len(blocks) != 1:
                raise Unsupported(RECURRENT)
            found[index] = blocks[0]
    return found


def use_delta_rule(block: nn.Module, device: torch.device) -> None:
    """`device` is the one to choose a kernel for. Until a block follows the tree, the probe refuses its model."""
