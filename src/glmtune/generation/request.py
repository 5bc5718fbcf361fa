"""A prompt to answer, with the state of its decoding."""

import numpy as np
from numpy.typing import NDArray

from glmtune.core.chat.template import Template
from glmtune.core.config.options import DecodingOptions
from glmtune.core.example import Example
from glmtune.generation.beam_search import BeamSearch
from glmtune.generation.continuation import Reply
from glmtune.generation.sampling import PLAIN, Sampler, Steering


class Request:
    """A prompt to answer, and how to decode it. When it finishes, either `reply` or `error` is set."""

    def __init__(
        self,
        template: Template,
        prompt: Example,
        options: DecodingOptions,
        position_limit: int | None,
        number: int = 0,
        steering: Steering = PLAIN,
    ) -> None:
        """Sampling is seeded by `options.seed` and `number`."""
        self.prompt, self.beams = prompt, options.num_beams
        self.reply: Reply | None = None
        self.error: Exception | None = None
        self.cached_tokens = 0
        """How many of the prompt's tokens were computed for another request."""
        self._position_step = np.array(template.position_step, dtype=np.int32)
        position = int(prompt.positions[:, -1] @ self._position_step)
        limit = min(options.max_new_tokens, position_limit - position) if position_limit else options.max_new_tokens
        self.cache_tokens = len(prompt) + self.beams * max(limit - 1, 0)
        """The most that it puts in the cache. The last token is never an input."""
        settings = template, options, limit
        self.sampler = None if self.uses_beams else Sampler(*settings, number, prompt, steering)
        self.beam_search = BeamSearch(*settings) if self.uses_beams else None

    @property
    def uses_beams(self) -> bool:
        return self.beams > 1

    def accept(self, reply: Reply | None) -> None:
        """Called after each step, with the reply if that step finished it. A subclass may set `reply` sooner."""
        self.reply = reply

    def inputs(self, ids: list[int]) -> NDArray[np.int32]:
        """The prompt followed by generated `ids`, as [tokens, 1 + rows of positions]: each one's id and position."""
        prompt = np.column_stack([self.prompt.input_ids, *self.prompt.positions])
        return np.concatenate([prompt, self.generated_inputs(ids, 0)], dtype=np.int32)

    def generated_inputs(self, ids: list[int], start: int) -> NDArray[np.int32]:
        """Like `inputs`, for `ids[start:]` alone."""
        positions = self.prompt.positions[:, -1] + np.arange(start + 1, len(ids) + 1)[:, None] * self._position_step
        return np.column_stack([ids[start:], positions]).astype(np.int32)
