"""Draw the next tokens of many sequences at once, on the model's device.

Each draw is an argmax over logits plus Gumbel noise, so a rounding error changes a token only in a near tie. It has two
levels, a block of the vocabulary and then a token in it, which takes some hundreds of random numbers instead of one
for each token. They come from the CPU, so every device draws the same.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from glmtune.core.batch import send

_BLOCK = 256
_ROWS_SORTED = 8
"""Sorting takes several times the logits' memory, so top-p goes a few rows at a time."""


def draw_tokens(
    logits: Tensor, randoms: Sequence[np.random.RandomState], temperature: float, top_k: int = 0, top_p: float = 1.0
) -> list[int]:
    """Draw a token from each row of float32 `logits` with that row's random state. The logits are overwritten."""
    weights = logits.sub_(logits.amax(dim=1, keepdim=True)).div_(max(temperature, 1e-30)).exp_()
    if 0 < top_k < weights.shape[1]:
        weights.masked_fill_(weights < weights.topk(top_k).values[:, -1:], 0)
    for rows in weights.split(_ROWS_SORTED) if top_p < 1 else ():
        falling = rows.sort(descending=True).values
        sums = falling.cumsum(dim=1)
        last_kept = (sums < top_p * sums[:, -1:]).sum(dim=1, keepdim=True)
        rows.masked_fill_(rows < falling.gather(1, last_kept), 0)
    if spare := -weights.shape[1] % _BLOCK:
        weights = functional.pad(weights, (0, spare))
    blocks = weights.unflatten(1, (-1, _BLOCK))
    # A weight divided by an exponential variable is the exponential of a logit plus Gumbel noise.
    drawn = np.stack([random.standard_exponential(blocks.shape[1] + _BLOCK) for random in randoms])
    noise = send(drawn.astype(np.float32).clip(1e-30), logits.device)
    block = (blocks.sum(dim=2) / noise[:, :-_BLOCK]).argmax(dim=1)
    within = (blocks[torch.arange(len(block), device=block.device), block] / noise[:, -_BLOCK:]).argmax(dim=1)
    return (block * _BLOCK + within).tolist()
