"""A sequence that is being generated, and the forward pass that extends it."""

from dataclasses import dataclass, field

import numpy as np
import torch

from glmtune.core.batch import Batch
from glmtune.core.chat.template import Template
from glmtune.core.errors import RunError
from glmtune.core.example import NO_TARGET, Example
from glmtune.data.batching.packing import micro_batches
from glmtune.methods.tuned import TunedModel
from glmtune.ops.attention.kv_cache import KVCache


@dataclass(frozen=True)
class Reply:
    ids: list[int]
    """The generated tokens, without the stop token."""
    stopped: bool
    """Whether it ended by itself, rather than at a length limit."""


@dataclass(frozen=True)
class Continuation:
    uncached: Example
    """The next forward pass's input: first the prompt, then the latest token."""
    cache: KVCache
    ids: list[int] = field(default_factory=list)

    def followed_by(self, token: int, template: Template, fork: bool = False) -> "Continuation":
        """Return the sequence one token longer. It takes over the cache, unless `fork` is set."""
        positions = self.uncached.positions[:, -1:] + np.array(template.position_step, dtype=np.int32)[:, None]
        latest = Example(np.array([token], dtype=np.int32), np.array([NO_TARGET], dtype=np.int32), positions)
        return Continuation(latest, self.cache.fork() if fork else self.cache, [*self.ids, token])


def next_logits(model: TunedModel, continuations: list[Continuation]) -> torch.Tensor:
    """Extend the caches, and return the next tokens' logits as [continuations, vocabulary]."""
    caches = (each.cache for each in continuations)
    last_states = []
    for pack in micro_batches([each.uncached for each in continuations], model.plan.micro_batch_tokens):
        batch = Batch.of(pack, model.device)
        hidden = model.hidden_states(batch, {segment: next(caches) for segment in batch.last_segments})
        last_states.append(hidden[(np.cumsum([len(example) for example in pack]) - 1).tolist()])
    logits = model.logits(torch.cat(last_states)).float()
    if not logits.isfinite().all():
        raise RunError("The model's logits are not finite.", "Try --dtype bfloat16 or float32.")
    return logits
