"""Put LoRA's updates and trained token rows into the weights, a tile of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from glmtune.methods.lora.token_rows import Rows
from glmtune.ops.precision import without_tf32
from glmtune.weights.lazy import LazyTensor, rows_and_pieces
from glmtune.weights.writing import DeferredTensor

_ADAPTER = "default"


@dataclass(frozen=True)
class Update:
    """One layer's LoRA update, `scale * up @ down`. With DoRA, each output is then scaled to its magnitude."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float
    magnitude: Tensor | None = None  # [outputs]
    transposed: bool = False
    """Whether the weight is [inputs, outputs], as in an embedding or GPT-2."""

    def added_to(self, weight: DeferredTensor) -> DeferredTensor:
        left, right = (self.down.T, self.up.T) if self.transposed else (self.up, self.down)

        def sums() -> Iterator[tuple[slice, Tensor]]:
            for rows, piece in rows_and_pieces(weight):
                with without_tf32():
                    update = left[rows] @ right
                yield rows, update.mul_(self.scale).add_(piece)

        def pieces() -> Iterator[Tensor]:
            if self.magnitude is None:
                return (tile for _, tile in sums())
            if self.transposed:  # An output's weights run through every tile, so their length takes a pass of its own.
                factors = self.magnitude / torch.stack([tile.square().sum(0) for _, tile in sums()]).sum(0).sqrt()
                return (tile.mul_(factors) for _, tile in sums())
            return (tile.mul_((self.magnitude[rows] / tile.norm(dim=1))[:, None]) for rows, tile in sums())

        return DeferredTensor(weight.shape, torch.float32, pieces)


def lora_updates(adapted: nn.Module) -> dict[str, Update]:
    """Each adapted layer's update, by the layer's path."""
    return {path: update for path, module in adapted.named_modules() if (update := _update_in(module))}


def merged_weights(adapted: nn.Module, names: list[str]) -> dict[str, DeferredTensor]:
    """The base weights called `names`, with the adapter merged in. Weights that stay tied get the same object."""
    merged = {}
    with_rows: dict[tuple[int, int], DeferredTensor] = {}
    for name in names:
        *path, attribute = name.split(".")
        module: Any = adapted
        for part in path:
            module = module.get_submodule(part)
            if hasattr(module, "modules_to_save"):  # The adapter brings a whole module of its own.
                module = module.modules_to_save[_ADAPTER]
        update = _update_in(module)
        tensor = getattr(module.get_base_layer() if update else module, attribute)
        weight = tensor.source if isinstance(tensor, LazyTensor) else DeferredTensor.of(tensor)
        if attribute == "weight" and (rows := getattr(module, "token_rows", None)):
            weight = with_rows.setdefault((id(tensor), id(rows.weight)), _with_rows(weight, rows))
        if attribute in getattr(module, "lora_scales", ()):
            weight = _with_expert_updates(weight, module, attribute)
        merged[name] = update.added_to(weight) if update and attribute == "weight" else weight
    return merged


def _with_expert_updates(weight: DeferredTensor, experts: Any, name: str) -> DeferredTensor:
    count, scale = weight.shape[0], experts.lora_scales[name]
    downs = getattr(experts, f"{name}_lora_A").detach().cpu().unflatten(0, (count, -1))
    ups = getattr(experts, f"{name}_lora_B").detach().cpu().unflatten(1, (-1, count))

    def matrix(index: int) -> Tensor:
        assert weight.matrix
        update = Update(downs[index], ups[..., index], scale, transposed=experts.is_transposed)
        [merged] = update.added_to(DeferredTensor.of(weight.matrix(index))).pieces()
        return merged

    return DeferredTensor.of_matrices(weight.shape, torch.float32, matrix)


def _with_rows(weight: DeferredTensor, trained: Rows) -> DeferredTensor:
    ids, values = trained.ids.cpu(), trained.weight.detach().cpu()

    def pieces() -> Iterator[Tensor]:
        for rows, piece in rows_and_pieces(weight):
            inside = (ids >= rows.start) & (ids < rows.stop)
            yield piece.float().index_copy(0, ids[inside] - rows.start, values[inside])

    return DeferredTensor(weight.shape, torch.float32, pieces)


def _update_in(layer: Any) -> Update | None:
    if not hasattr(layer, "lora_embedding_A"):  # Every LoRA layer has it. Asking peft would import it for nothing.
        return None
    is_embedding = _ADAPTER in layer.lora_embedding_A
    if is_embedding:
        down, up = layer.lora_embedding_A[_ADAPTER], layer.lora_embedding_B[_ADAPTER]
    else:
        down, up = layer.lora_A[_ADAPTER].weight, layer.lora_B[_ADAPTER].weight
    magnitude = layer.lora_magnitude_vector[_ADAPTER].weight.detach().cpu() if layer.use_dora[_ADAPTER] else None
    transposed = is_embedding or layer.fan_in_fan_out
    return Update(down.detach().cpu(), up.detach().cpu(), layer.scaling[_ADAPTER], magnitude, transposed)
