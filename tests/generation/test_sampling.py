"""Biases, penalties and log-probabilities, against their definitions."""

import pytest
import torch
from pydantic import ValidationError

from glmtune.core.config.options import DecodingOptions
from glmtune.core.errors import RunError
from glmtune.generation.sampling import PLAIN, Sampler, Steering, apply_penalties, choose_tokens

from support.build import example_of, template_of


@pytest.fixture(scope="module")
def template(llama):
    return template_of(llama)


def sampler(template, steering=PLAIN, **options):
    return Sampler(template, DecodingOptions(**options), 9, 0, example_of([7, 8]), steering)


def test_biases_and_penalties_follow_openais_formula(template):
    options = DecodingOptions(presence_penalty=0.5, frequency_penalty=-2, logit_bias={7: 3, 9: -100})
    apply_penalties(scores := torch.ones(11), [7, 8, 8, 8], template, options)
    assert scores[6:].tolist() == [1, 1 + 3 - 0.5 + 2, 1 - 0.5 + 6, -99, 1]


@pytest.mark.parametrize("bias", ["7", "a=1", "7=101", "7=nan", "-1=2", 7])
def test_a_malformed_bias_is_refused(bias):
    with pytest.raises(ValidationError, match="a bias from -100 to 100"):
        DecodingOptions(logit_bias=bias)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_row_of_a_batch_is_chosen_by_its_own_settings_and_fails_alone(template, device):
    logits = torch.randn(50, generator=torch.Generator().manual_seed(0))
    logits[20] = 5
    samplers = [
        sampler(template),
        sampler(template, logit_bias="999=1"),
        sampler(template, temperature=9, top_p=0),
        watched := sampler(template, Steering(top_logprobs=2), logit_bias="30=100", temperature=1),
    ]
    plain, failed, narrow, biased = choose_tokens(samplers, logits.expand(4, -1).to(device))
    assert (plain, narrow, biased) == (20, 20, 30) and isinstance(failed, RunError)
    raw = logits.log_softmax(0).tolist()
    assert watched.logprobs == [(30, raw[30], sorted(enumerate(raw), key=lambda pair: -pair[1])[:2])]
