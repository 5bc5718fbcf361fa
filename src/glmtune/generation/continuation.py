"""A sequence that is being generated, and the forward passes that extend it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from glmtune.core.batch import Batch, Segment, send
from glmtune.methods.tuned import TunedModel
from glmtune.ops.attention.kv_cache import CachePath, RecurrentStates


@dataclass(frozen=True)
class Reply:
    ids: list[int]
    """The generated tokens, without the stop token."""
    stopped: bool
    """Whether it ended by itself, rather than at a length limit."""


@dataclass(frozen=True, eq=False)
class Chunk:
    """Tokens that the cache does not hold yet. They are one segment of a pass."""

    tokens: NDArray[np.int32]
    """[tokens, 1 + rows of positions]: each one's id and position."""
    path: CachePath
    causal: bool = True
    follows: RecurrentStates | None = None
    """The states before it. They may be those of an earlier chunk of this step, and so still be empty."""
    is_snapshot: bool = False
    """Whether its final states are kept for other sequences."""


@dataclass(eq=False)
class Continuation:
    ids: list[int]
    """The tokens generated so far."""
    path: CachePath
    uncached: list[Chunk] = field(default_factory=list)
    """The next step's input: first what is new of the prompt, then the latest token."""

    def followed_by(self, token: int) -> "Continuation":
        """Return the sequence one token longer. Any number may follow one sequence, and they share its cache."""
        return Continuation([*self.ids, token], self.path)


def next_logits(model: TunedModel, continuations: list[Continuation]) -> torch.Tensor:
    """Compute the uncached tokens, and return the next tokens' logits as [continuations, vocabulary].

    A sequence must come after those that compute a prefix of it.
    """
    last_chunks, last_states = {each.uncached[-1] for each in continuations}, []
    for pack in _passes([chunk for each in continuations for chunk in each.uncached], model):
        ends = np.cumsum([len(chunk.tokens) for chunk in pack]) - 1
        wanted = send(ends[[chunk in last_chunks for chunk in pack]], model.device)
        last_states.append(_hidden_states(model, pack).index_select(0, wanted))
    for each in continuations:
        each.uncached = []
    return model.logits(torch.cat(last_states)).float()


def _passes(chunks: list[Chunk], model: TunedModel) -> Iterator[list[Chunk]]:
    """Pack the chunks in order. The leading single tokens are the decoding batch, which is never divided."""
    pack: list[Chunk] = []
    tokens = 0
    for chunk in chunks:
        is_decoding = tokens == len(pack)
        is_full = tokens + len(chunk.tokens) > model.plan.micro_batch_tokens
        if is_decoding:  # Beside a prompt, a recurrent layer would pad each single token to a whole chunk.
            is_full = len(chunk.tokens) > 1 and (is_full or bool(model.network.recurrent))
        if pack and is_full:
            yield pack
            pack, tokens = [], 0
        pack.append(chunk)
        tokens += len(chunk.tokens)
    yield pack


def _hidden_states(model: TunedModel, pack: Sequence[Chunk]) -> torch.Tensor:
    numbers = {id(chunk.path.states): number for number, chunk in enumerate(pack)}
    # The paths say what a segment attends to. Only a recurrent layer needs its parent.
    segments = tuple(Segment(len(chunk.tokens), chunk.causal, numbers.get(id(chunk.follows))) for chunk in pack)
    for chunk, segment in zip(pack, segments, strict=True):
        if chunk.follows and segment.parent is None:
            chunk.path.states.update(chunk.follows)
    columns: NDArray[Any] = np.concatenate([chunk.tokens for chunk in pack]).T
    inputs = send(np.ascontiguousarray(columns, dtype=np.int64), model.device)
    batch = Batch(inputs[0], inputs[1:], segments, inputs[0, :0], inputs[0, :0], ())
    hidden = model.hidden_states(batch, [chunk.path for chunk in pack])
    for chunk in pack:
        if chunk.is_snapshot:
            chunk.path.states.update(snapshot(chunk.path.states))
    return hidden


def snapshot(states: RecurrentStates) -> RecurrentStates:
    """Copy states that are to be kept. As views, they would keep those of their whole batch in memory."""
    return {layer: (tail.clone(), state.clone()) for layer, (tail, state) in states.items()}
