"""The token loop, with continuous batching: requests join and leave between any two steps."""

import torch

from glmtune.core.chat.template import Template
from glmtune.core.config.options import DecodingOptions
from glmtune.core.example import Example
from glmtune.generation.beam_search import BeamSearch
from glmtune.generation.continuation import Continuation, Reply, next_logits
from glmtune.generation.sampling import PLAIN, Sampler, Steering
from glmtune.methods.tuned import TunedModel
from glmtune.ops.attention.kv_cache import KVCache


class Request:
    """A prompt to answer, and how to decode it. `reply` is set when it finishes."""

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
        self.prompt, self.uses_beams = prompt, options.num_beams > 1
        self.reply: Reply | None = None
        position = int(prompt.positions[:, -1] @ template.position_step)
        limit = min(options.max_new_tokens, position_limit - position) if position_limit else options.max_new_tokens
        self.max_length, settings = len(prompt) + limit, (template, options, limit)
        self.sampler = None if self.uses_beams else Sampler(*settings, number, prompt, steering)
        self._decoder = self.sampler or BeamSearch(*settings)

    def advance(self, sequences: list[Continuation], logits: torch.Tensor) -> list[Continuation]:
        result = self._decoder.advance(sequences, logits)
        if isinstance(result, Reply):
            self.reply, result = result, []
        return result


class Generator:
    """Runs requests on one model, and owns their key-value caches. The caller decides how many fit in memory."""

    def __init__(self, model: TunedModel) -> None:
        self._model = model
        self.running: dict[Request, list[Continuation]] = {}

    def add(self, request: Request) -> None:
        cache = KVCache(self._model.prefix_length + request.max_length)
        self.running[request] = [Continuation(request.prompt, cache)]

    def step(self) -> None:
        """Give every running request a token, inside `model.evaluating()`. After an error, they must be aborted."""
        running = list(self.running.items())
        logits = next_logits(self._model, [each for _, sequences in running for each in sequences])
        if not any(request.uses_beams for request in self.running):
            logits = logits.cpu()  # One transfer, not one for each sampler.
        for (request, sequences), rows in zip(running, logits.split([len(own) for _, own in running]), strict=True):
            self.running[request] = request.advance(sequences, rows)
            if request.reply:
                del self.running[request]

    def abort(self, request: Request) -> None:
        """Drop a request and free its cache, if it is still running."""
        self.running.pop(request, None)
