"""A prompt and the tokens generated after it so far, with their key-value cache."""

from dataclasses import dataclass, field

import numpy as np
import torch

from glmtune.core.batch import Batch
from glmtune.core.chat.template import Template
from glmtune.core.config.options import DecodingOptions
from glmtune.core.errors import RunError
from glmtune.core.example import NO_TARGET, Example
from glmtune.data.batching.packing import micro_batches
from glmtune.methods.tuned import TunedModel
from glmtune.ops.attention.segments import Cache


@dataclass(frozen=True)
class Reply:
    ids: list[int]
    """Without the token that ended it."""
    stopped: bool
    """Whether it ended by itself, rather than at a limit."""


@dataclass(frozen=True)
class Continuation:
    unread: Example
    """What the cache does not hold yet."""
    ids: list[int] = field(default_factory=list)
    cache: Cache = field(default_factory=dict)

    def followed_by(self, token: int, template: Template) -> "Continuation":
        """Cached tensors are replaced, never changed, so beams can share them."""
        positions = self.unread.positions[:, -1:] + np.array(template.position_step, dtype=np.int32)[:, None]
        unread = Example(np.array([token], dtype=np.int32), np.array([NO_TARGET], dtype=np.int32), positions)
        return Continuation(unread, [*self.ids, token], dict(self.cache))


def next_logits(model: TunedModel, continuations: list[Continuation]) -> torch.Tensor:
    """[continuations, vocabulary]"""
    caches = (each.cache for each in continuations)
    last_states = []
    for pack in micro_batches([each.unread for each in continuations], model.plan.micro_batch_tokens):
        batch = Batch.of(pack, model.device)
        hidden = model.hidden_states(batch, {segment: next(caches) for segment in batch.last_segments})
        last_states.append(hidden[(np.cumsum([len(example) for example in pack]) - 1).tolist()])
    logits = model.logits(torch.cat(last_states)).float()
    if not logits.isfinite().all():
        raise RunError("The model's logits are not finite.", "Try --dtype bfloat16 or float32.")
    return logits


def constrain(scores: torch.Tensor, ids: list[int], template: Template, options: DecodingOptions) -> None:
    """Apply the length and repetition controls in place. They look at the reply, never at the prompt."""
    if options.repetition_penalty != 1 and ids:
        seen = scores[ids]
        scores[ids] = torch.where(seen < 0, seen * options.repetition_penalty, seen / options.repetition_penalty)
    banned = [token for token in template.stop_ids if token < len(scores)] if len(ids) < options.min_new_tokens else []
    if size := options.no_repeat_ngram_size:
        opening = ids[len(ids) - size + 1 :]
        banned += [ids[at + size - 1] for at in range(len(ids) - size + 1) if ids[at : at + size - 1] == opening]
    if banned:
        scores[banned] = -torch.inf
