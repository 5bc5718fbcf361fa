"""Run a distillation's teacher over the student's micro-batches."""

from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from glmtune.core.batch import Batch
from glmtune.core.plan import Plan
from glmtune.distributed.context import Poll
from glmtune.engines.layerwise import LayerwisePass
from glmtune.methods.tuned import TunedModel


class Teacher:
    """A frozen model. It runs before the student does, and only its hidden states at the targets are kept."""

    def __init__(self, model: TunedModel) -> None:
        model.freeze()
        self.model = model
        # Weak, so that a pass that fails leaves nothing behind.
        self._states: WeakKeyDictionary[Batch, Tensor] = WeakKeyDictionary()

    @torch.no_grad()
    def read(self, batches: Sequence[Batch], student: Plan, poll: Poll) -> None:
        """Compute the states of those micro-batches that have none yet. Streamed weights are fetched once for all."""
        model, waiting = self.model, [batch for batch in batches if batch not in self._states]
        model.plan = replace(model.plan, feed_forward_tokens=student.feed_forward_tokens)
        while waiting:
            if model.plan.streaming:
                layerwise = LayerwisePass(model, poll)
                with layerwise.running():
                    found = layerwise.target_states(waiting, [None] * (len(waiting) - 1))
            else:
                poll()
                found = [model.target_states(waiting[0])]
            self._states.update({waiting.pop(0): states for states in found})

    def take_states(self, batches: Sequence[Batch]) -> Tensor:
        """[targets, hidden size], of micro-batches that have been read."""
        states = [self._states.pop(batch) for batch in batches]
        return states[0] if len(states) == 1 else torch.cat(states)

    def logits(self, states: Tensor) -> Tensor:
        return self.model.logits(states)
