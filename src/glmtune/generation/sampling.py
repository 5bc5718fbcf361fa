"""Choose a token from logits: penalties, greedy decoding and sampling."""

import logging

import numpy as np
import torch

from glmtune.core.chat.template import Template
from glmtune.core.config.options import DecodingOptions, flag
from glmtune.generation.continuation import Continuation, Reply

log = logging.getLogger(__name__)


class Sampler:
    """Decodes one sequence, greedily at temperature 0. It has its own random state, so batching changes no reply."""

    def __init__(self, template: Template, options: DecodingOptions, max_new_tokens: int, number: int) -> None:
        self._template, self._options, self._max_new_tokens = template, options, max_new_tokens
        seed = np.random.SeedSequence([options.seed, number]).generate_state(1)[0]
        self._random = torch.Generator().manual_seed(int(seed))

    def advance(self, sequences: list[Continuation], logits: torch.Tensor) -> list[Continuation] | Reply:
        """Choose the next token. Return the sequences that go on, or the finished reply."""
        [sequence], [scores] = sequences, logits.cpu()  # The CPU draws the same tokens for any device.
        apply_penalties(scores, sequence.ids, self._template, self._options)
        token = self._sample(scores) if self._options.temperature else int(scores.argmax())
        if token in self._template.stop_ids:
            return Reply(sequence.ids, stopped=True)
        if len(sequence.ids) + 1 >= self._max_new_tokens:
            return Reply([*sequence.ids, token], stopped=False)
        return [sequence.followed_by(token, self._template)]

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


def apply_penalties(scores: torch.Tensor, ids: list[int], template: Template, options: DecodingOptions) -> None:
    """Apply the minimum length and repetition controls in place. They look at the reply, never at the prompt."""
    if options.repetition_penalty != 1 and ids:
        seen = scores[ids]
        scores[ids] = torch.where(seen < 0, seen * options.repetition_penalty, seen / options.repetition_penalty)
    banned = [token for token in template.stop_ids if token < len(scores)] if len(ids) < options.min_new_tokens else []
    if size := options.no_repeat_ngram_size:
        opening = ids[len(ids) - size + 1 :]
        banned += [ids[at + size - 1] for at in range(len(ids) - size + 1) if ids[at : at + size - 1] == opening]
    if banned:
        scores[banned] = -torch.inf


def warn_of_unused_options(options: DecodingOptions) -> None:
    needs = {} if options.temperature else dict.fromkeys(["top_p", "top_k"], "a --temperature above 0")
    if options.num_beams == 1:
        needs["length_penalty"] = "--num-beams above 1"
    for name, needed in needs.items():
        if getattr(options, name) != DecodingOptions.model_fields[name].default:
            log.warning("%s has no effect without %s.", flag(name), needed)
    if options.min_new_tokens > options.max_new_tokens:
        log.warning("--max-new-tokens %d cuts every reply short of --min-new-tokens.", options.max_new_tokens)
