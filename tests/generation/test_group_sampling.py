"""Tokens drawn for a whole batch follow the distribution that transformers' processors give."""

import numpy as np
import pytest
import torch
from transformers.generation import logits_process as steps

from glmtune.generation.group_sampling import draw_tokens

DRAWS = 4000


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1.0, 0, 1.0), (0.6, 0, 0.8), (2.0, 5, 0.9)])
def test_tokens_follow_the_distribution(temperature, top_k, top_p):
    logits = 3 * torch.randn(1, 600, generator=torch.Generator().manual_seed(0))
    warpers = [steps.TemperatureLogitsWarper(temperature), steps.TopKLogitsWarper(top_k or 600)]
    wanted = steps.LogitsProcessorList([*warpers, steps.TopPLogitsWarper(top_p)])(None, logits).softmax(1)[0].numpy()
    drawn = draw_tokens(logits.repeat(DRAWS, 1), [np.random.RandomState(0)] * DRAWS, temperature, top_k, top_p)
    counts = np.bincount(drawn, minlength=600)
    assert not counts[wanted == 0].any()
    assert (abs(counts - DRAWS * wanted) <= 4 * np.sqrt(DRAWS * wanted) + 2).all()
