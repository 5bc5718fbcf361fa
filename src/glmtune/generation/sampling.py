"""Choose a token from logits: biases, penalties, constraints, greedy decoding and sampling."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from glmtune.core.chat.template import Template
from glmtune.core.config.options import DecodingOptions, flag
from glmtune.core.errors import RunError, first_line
from glmtune.core.example import Example
from glmtune.generation.constraints.constraint import Constraint
from glmtune.generation.continuation import Reply

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Steering:
    """What a request asks of its sampler beyond the decoding options. Beam search takes none of it."""

    constraint: Constraint | None = None
    top_logprobs: int | None = None
    """Record each token's log-probability, with those of this many of the likeliest. None records nothing."""


PLAIN = Steering()


class TokenLogprob(NamedTuple):
    """A token's log-probability under the model itself, before any bias, penalty, temperature or constraint."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class Sampler:
    """Decodes one sequence, greedily at temperature 0. It has its own random state, so batching changes no reply."""

    def __init__(
        self,
        template: Template,
        options: DecodingOptions,
        max_new_tokens: int,
        number: int,
        prompt: Example,
        steering: Steering = PLAIN,
    ) -> None:
        self._template, self._options, self._max_new_tokens = template, options, max_new_tokens
        seed = np.random.SeedSequence([options.seed, number]).generate_state(1)[0]
        self._random = torch.Generator().manual_seed(int(seed))
        self._guide = steering.constraint.guide(prompt, max_new_tokens) if steering.constraint else None
        self._top_logprobs = steering.top_logprobs
        self._samples = bool(options.temperature and options.top_p)
        penalties = (options.presence_penalty, options.frequency_penalty, options.repetition_penalty != 1)
        self._needs_scores = any((self._samples, *penalties, options.logit_bias, options.no_repeat_ngram_size))
        self._needs_scores |= steering != PLAIN
        self.ids: list[int] = []
        self.logprobs: list[TokenLogprob] = []
        """One for each of `ids`, if they were asked for."""

    @property
    def closed_early(self) -> bool:
        """Whether the token limit made the constraint end the reasoning or the answer in the model's place."""
        return self._guide is not None and self._guide.closed_early

    @property
    def takes_likeliest(self) -> bool:
        """Whether the next token is simply the one with the highest logit."""
        return not self._needs_scores and len(self.ids) >= self._options.min_new_tokens

    def choose(self, logits: torch.Tensor) -> int:
        """Choose the next token from one row of logits on the CPU, which draws the same tokens for any device."""
        scores = logits.clone()
        apply_penalties(scores, self.ids, self._template, self._options)
        if self._guide:
            self._guide.mask(scores)
            if scores.max() == -torch.inf:  # The format outranks the minimum length and the ban on n-grams.
                self._guide.mask(scores := logits.clone())
        token = self._sample(scores) if self._samples else int(scores.argmax())
        if self._guide:
            token = self._guide.take(token)
        if self._top_logprobs is not None and token not in self._template.stop_ids:
            logprobs = logits.log_softmax(0)
            values, tokens = logprobs.topk(min(self._top_logprobs, len(logprobs)))
            top = list(zip(tokens.tolist(), values.tolist(), strict=True))
            self.logprobs.append(TokenLogprob(token, float(logprobs[token]), top))
        return token

    def append(self, token: int) -> int | Reply:
        """Add the chosen token. Return it if the sequence goes on, or else the finished reply."""
        if token in self._template.stop_ids:
            return Reply(self.ids, stopped=True)
        self.ids.append(token)
        return Reply(self.ids, stopped=False) if len(self.ids) >= self._max_new_tokens else token

    def _sample(self, scores: torch.Tensor) -> int:
        from transformers.generation import logits_process as steps

        options = self._options
        warpers = steps.LogitsProcessorList([steps.TemperatureLogitsWarper(options.temperature)])
        if options.top_k:
            warpers.append(steps.TopKLogitsWarper(options.top_k))
        if options.top_p < 1:
            warpers.append(steps.TopPLogitsWarper(options.top_p))
        shifted = scores.double() - scores.max()  # So that a tiny temperature cannot overflow.
        probabilities = warpers(torch.LongTensor([[]]), shifted[None]).softmax(1)
        return int(torch.multinomial(probabilities, 1, generator=self._random))


def choose_tokens(samplers: Sequence[Sampler], logits: torch.Tensor) -> list[int | Reply | RunError]:
    """Give each sampler a token from its row of `logits`. Return that token, its finished reply, or its failure.

    Only the rows that need more than their highest logit leave the device.
    """
    others = [row for row, sampler in enumerate(samplers) if not sampler.takes_likeliest]
    likeliest = logits.argmax(1).tolist() if len(others) < len(samplers) else []
    scores = dict(zip(others, logits[others].cpu(), strict=True)) if others else {}
    outcomes: list[int | Reply | RunError] = []
    for row, sampler in enumerate(samplers):
        try:
            outcomes.append(sampler.append(sampler.choose(scores[row]) if row in scores else likeliest[row]))
        except Exception as error:  # The rows before it have their tokens already, so the step must end.
            outcomes.append(error if isinstance(error, RunError) else RunError(first_line(error)))
    return outcomes


def apply_penalties(scores: torch.Tensor, ids: list[int], template: Template, options: DecodingOptions) -> None:
    """Apply the biases, minimum length and repetition controls in place. They look at the reply, not the prompt."""
    if options.logit_bias:
        tokens, biases = token_biases(tuple(options.logit_bias))
        if max(tokens) >= len(scores):
            raise RunError(f"--logit-bias names token {max(tokens)}, and the last is {len(scores) - 1}.", "Correct it.")
        scores[tokens] += scores.new_tensor(biases)
    if options.repetition_penalty != 1 and ids:
        seen = scores[ids]
        scores[ids] = torch.where(seen < 0, seen * options.repetition_penalty, seen / options.repetition_penalty)
    if (options.presence_penalty or options.frequency_penalty) and ids:
        used, counts = np.unique(ids, return_counts=True)
        scores[used.tolist()] -= scores.new_tensor(options.presence_penalty + options.frequency_penalty * counts)
    banned = [token for token in template.stop_ids if token < len(scores)] if len(ids) < options.min_new_tokens else []
    if size := options.no_repeat_ngram_size:
        opening = ids[len(ids) - size + 1 :]
        banned += [ids[at + size - 1] for at in range(len(ids) - size + 1) if ids[at : at + size - 1] == opening]
    if banned:
        scores[banned] = -torch.inf


@lru_cache(maxsize=64)
def token_biases(logit_bias: tuple[str, ...]) -> tuple[list[int], list[float]]:
    """Split the option's `ID=BIAS` pairs into the ids and the biases."""
    pairs = [pair.split("=") for pair in logit_bias]
    return [int(token) for token, _ in pairs], [float(bias) for _, bias in pairs]


def warn_of_unused_options(options: DecodingOptions) -> None:
    needs = {} if options.temperature else dict.fromkeys(["top_p", "top_k"], "a --temperature above 0")
    if options.num_beams == 1:
        needs["length_penalty"] = "--num-beams above 1"
    for name, needed in needs.items():
        if getattr(options, name) != DecodingOptions.model_fields[name].default:
            log.warning("%s has no effect without %s.", flag(name), needed)
    if options.min_new_tokens > options.max_new_tokens:
        log.warning("--max-new-tokens %d cuts every reply short of --min-new-tokens.", options.max_new_tokens)
