"""Let the replicas of a sharded model generate different replies, although each pass gathers weights from them all."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
from torch import Tensor

from glmtune.core.batch import Batch
from glmtune.core.chat.template import Template
from glmtune.core.errors import RunError
from glmtune.core.example import NO_TARGET, Example
from glmtune.distributed.context import DistributedContext
from glmtune.methods.tuned import TunedModel
from glmtune.ops.attention.kv_cache import CachePath

_DONE, _HEAD, _LAYERS = range(3)


@contextmanager
def in_lockstep(model: TunedModel, world: DistributedContext, template: Template) -> Iterator[None]:
    """Inside, ranks agree before each pass through the layers or the head. One that needs none runs a dummy token."""
    hidden_states, logits = model.hidden_states, model.logits
    ids, positions = np.zeros(1, np.int32), np.zeros((len(template.position_step), 1), np.int32)
    dummy = Batch.of([Example(ids, np.full(1, NO_TARGET, np.int32), positions)], model.device)
    state: Tensor | None = None

    def wait_for(wanted: int) -> None:
        nonlocal state
        while (turn := max(world.numbers("which pass is next", wanted))) != wanted:
            if turn == _LAYERS:
                state = hidden_states(dummy)
            else:
                assert state is not None  # The head's turn comes only after one of the layers.
                logits(state)

    def paced_hidden_states(batch: Batch, paths: Sequence[CachePath] = ()) -> Tensor:
        nonlocal state
        wait_for(_LAYERS)
        hidden = hidden_states(batch, paths)
        state = hidden[:1].clone()
        return hidden

    def paced_logits(hidden: Tensor) -> Tensor:
        wait_for(_HEAD)
        return logits(hidden)

    vars(model).update(hidden_states=paced_hidden_states, logits=paced_logits)
    try:
        yield
    except RunError:  # Between passes, so the other ranks can still finish and be told.
        with suppress(RunError):
            wait_for(_DONE)
        raise
    else:
        wait_for(_DONE)
    finally:
        del vars(model)["hidden_states"], vars(model)["logits"]
