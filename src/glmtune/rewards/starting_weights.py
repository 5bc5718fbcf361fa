"""The reference of GRPO's KL term, without a second model: the starting values of the trained weights, in a file."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from glmtune.core.errors import RunError, first_line
from glmtune.methods.tuned import TunedModel

_TILE = 2**22


class StartingWeights:
    """This rank's shards of the trained weights, as they are now. The file has no name, and goes with the process."""

    def __init__(self, model: TunedModel, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            for tile in _tiles(model):
                self._file.write(tile.cpu().contiguous().numpy().data)
            self._file.flush()
        except OSError as error:
            raise RunError(
                f"Could not keep the starting weights for --beta in {folder}: {first_line(error)}",
                "Free some disk space, or leave --beta out.",
            ) from error

    @contextmanager
    def in_place(self, model: TunedModel) -> Iterator[None]:
        """Give the model its starting weights. The present ones wait on the host, while there are no gradients."""
        present = [tile.to("cpu", copy=True) for tile in _tiles(model)]
        try:
            self._file.seek(0)
            for tile in _tiles(model):
                stored = torch.empty(tile.shape, dtype=tile.dtype)
                self._file.readinto(stored.numpy().data)
                tile.copy_(stored)
            yield
        finally:
            for tile, value in zip(_tiles(model), present, strict=True):
                tile.copy_(value)


def _tiles(model: TunedModel) -> Iterator[Tensor]:
    """Views of the shards, with no gathered copy left that would hide a change to them."""
    weights = list(model.trainable.values())
    model.placement.drop_gathered(weights)
    for shard in (torch.atleast_1d(model.placement.local(weight)) for weight in weights):
        if shard.numel():
            yield from shard.split(max(_TILE * len(shard) // shard.numel(), 1))
