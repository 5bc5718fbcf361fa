"""Read the original release: one pickled state for each model-parallel rank."""

import argparse
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glmtune.core.errors import InputError
from glmtune.models.loading.shards import find_shards
from glmtune.weights.files import unpickle
from glmtune.weights.mapped import release_pages

_BY_ROWS = ("word_embeddings.weight", "dense_h_to_4h.weight", "dense_h_to_4h.bias")
_BY_COLUMNS = ("attention.dense.weight", "dense_4h_to_h.weight")
_FIRST_PROJECTION = "transformer.layers.0.attention.query_key_value.weight"
_COPY_AGAIN = "Copy all the shards from one checkpoint."


class _Unused:
    """A stub for the training code's pickled objects, whose classes are never imported."""


def _harmless_types() -> list[Any]:
    """Return the types stored beside the weights: NumPy's RNG state, the arguments and the loss scaler."""
    rebuild_array, rebuild_scalar = np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0]
    return [
        *(np.ndarray, np.dtype, argparse.Namespace),
        *(type(np.dtype(kind)) for kind in ("uint32", "uint64", "int32", "int64", "float32", "float64")),
        *((rebuild_array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
        *((rebuild_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
        *(
            (_Unused, f"{module}.loss_scaler.{name}")
            for module in ("fp16", "deepspeed.runtime.fp16")
            for name in ("LossScaler", "DynamicLossScaler")
        ),
    ]


class Shards:
    """The memory-mapped shards of a model-parallel checkpoint."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths = find_shards(folder)

    @cached_property
    def _states(self) -> list[dict[str, Tensor]]:
        states = [_read(path) for path in self._paths]
        rows, width = states[0][_FIRST_PROJECTION].shape
        count = 3 * width // rows
        find_shards(self._folder, at_least=count)  # No file says how many there should be, but a shard's width does.
        for rank, (path, state) in enumerate(zip(self._paths, states, strict=True)):
            if rank >= count or not _same_checkpoint(state, states[0]):
                raise InputError(f"{path} does not belong with {self._paths[0].name}.", _COPY_AGAIN)
            if any(torch.equal(state[_FIRST_PROJECTION], earlier[_FIRST_PROJECTION]) for earlier in states[:rank]):
                raise InputError(f"{path} is a copy of another rank's shard.", _COPY_AGAIN)
        for state in states:
            release_pages(state[_FIRST_PROJECTION])
        return states

    def sizes(self) -> dict[str, int]:
        """Return config.json's sizes, except the number of heads, which no shape tells."""
        first = self._states[0]
        rows, width = first["word_embeddings.weight"].shape
        return {
            "num_layers": sum(name.endswith("query_key_value.weight") for name in first),
            "hidden_size": width,
            "vocab_size": rows * len(self._states),
            "max_sequence_length": len(first["transformer.position_embeddings.weight"]) - 1,
        }

    def matrix_dtype(self) -> torch.dtype | None:
        dtypes = {tensor.dtype for state in self._states for tensor in state.values() if tensor.ndim == 2}
        return dtypes.pop() if len(dtypes) == 1 else None

    def merging_bytes(self) -> int:
        """Return the peak memory of `merged`: the largest tensor, twice."""
        return 2 * len(self._states) * max(tensor.nbytes for tensor in self._states[0].values())

    def merged(self) -> Iterator[tuple[str, Tensor]]:
        states = self._states
        del self._states  # Shards in PyTorch's old format were read whole, and are freed as they are used.
        for name in list(states[0]):
            parts = [state.pop(name) for state in states]
            yield name, _joined(name, parts)
            for part in parts:
                release_pages(part)


def _joined(name: str, parts: list[Tensor]) -> Tensor:
    if "query_key_value" in name:  # Each rank has its block of Q, then of K, then of V.
        return torch.cat([part.unflatten(0, (3, -1)) for part in parts], dim=1).flatten(0, 1)
    if name.endswith(_BY_ROWS):
        return torch.cat(parts)
    return torch.cat(parts, dim=1) if name.endswith(_BY_COLUMNS) else parts[0]


def _same_checkpoint(state: dict[str, Tensor], first: dict[str, Tensor]) -> bool:
    """Compare two ranks' shapes and their replicated norms, which may differ by rounding."""
    if {name: tensor.shape for name, tensor in state.items()} != {name: tensor.shape for name, tensor in first.items()}:
        return False
    norms = (name for name in first if "layernorm" in name)
    return all(torch.allclose(state[name].float(), first[name].float(), rtol=2e-3, atol=1e-4) for name in norms)


def _read(path: Path) -> dict[str, Tensor]:
    with torch.serialization.safe_globals(_harmless_types()):
        stored = unpickle(path)
    state = stored.get("module") if isinstance(stored, dict) else None
    needed = (_FIRST_PROJECTION, "word_embeddings.weight", "transformer.position_embeddings.weight")
    if not isinstance(state, dict) or not all(isinstance(state.get(name), Tensor) for name in needed):
        raise InputError(f"{path} does not hold a GLM's weights under 'module'.", _COPY_AGAIN)
    return state
