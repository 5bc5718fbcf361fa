"""Train some tokens' rows of the embedding and the head beside a LoRA adapter, as peft's `trainable_token_indices`.

peft's own layers copy the whole matrix on every pass, and need it unpacked and unsharded. Here the frozen layer runs as
it is, and the trained tokens' part of its output is then replaced.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from glmtune.compat.peft import is_adapter_disabled, set_adapter_disabled
from glmtune.core.errors import InputError
from glmtune.methods.adapter import FILE_PREFIX, ROWS_SUFFIX, Adapter
from glmtune.models.control_tokens import TokenLayers, stored_rows
from glmtune.models.family import Family
from glmtune.models.network import Network
from glmtune.weights.quantization.layers import PackedEmbedding, PackedLinear


class Rows(nn.Module):
    """Trained rows of an embedding or a head, as its child `token_rows`. They replace its rows for the tokens `ids`."""

    ids: Tensor

    def __init__(self, ids: list[int], weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight
        self.register_buffer("ids", torch.tensor(ids), persistent=False)
        set_adapter_disabled(self, False)  # So that it has the switch that peft's layers have.

    def attach_to(self, layer: nn.Module) -> None:
        layer.token_rows = self
        layer.register_forward_hook(self._replace)

    def _replace(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output if is_adapter_disabled(self) else self(inputs[0], output, self._scale_or_bias(layer))

    def _scale_or_bias(self, layer: nn.Module) -> Any:
        """What the frozen layer applies besides its matrix: an embedding's scale, or a head's bias."""
        raise NotImplementedError


class EmbeddingRows(Rows):
    places: Tensor

    def __init__(self, ids: list[int], weight: nn.Parameter, vocabulary: int) -> None:
        super().__init__(ids, weight)
        places = torch.full((vocabulary,), -1, dtype=torch.int32)
        places[self.ids] = torch.arange(len(ids), dtype=torch.int32)
        self.register_buffer("places", places, persistent=False)

    def forward(self, tokens: Tensor, output: Tensor, scale: Tensor | float | None) -> Tensor:
        places = self.places[tokens]
        own = functional.embedding(places.clamp(min=0), self.weight).to(output.dtype)
        if scale is not None:
            own = own * (scale.to(own.dtype) if isinstance(scale, Tensor) else scale)
        return torch.where(places[..., None] >= 0, own, output)

    def _scale_or_bias(self, layer: nn.Module) -> Any:
        return getattr(layer, "embed_scale", None)


class _HeadRows(Rows):
    def forward(self, hidden: Tensor, logits: Tensor, bias: Tensor | None) -> Tensor:
        own = functional.linear(hidden, self.weight, None if bias is None else bias[self.ids])
        return logits.index_copy_(-1, self.ids, own.to(logits.dtype))

    def _scale_or_bias(self, layer: nn.Module) -> Any:
        return layer.bias


class TokenRows:
    """All of an adapter's trained token rows: the stored ones, then any new ones, which start as the base's."""

    def __init__(self, family: Family, network: Network, wanted: Sequence[int], start: Adapter | None) -> None:
        """Call this before peft adapts `network`."""
        self._family, self._start = family, start
        self._layers = layers = TokenLayers.of(network)
        stored = _stored_ids(start, layers) if start else {}
        self._new = [token for token in wanted if not any(token in ids for ids in stored.values())]
        self._ids = {path: ids for path in layers.shapes if (ids := [*stored.get(path, ()), *self._new])}
        # As in peft, a tied head has rows of its own only if they are for other tokens.
        is_apart = layers.head in stored and stored[layers.head] != stored.get(layers.embedding)
        self._is_shared = layers.is_tied and layers.embedding in self._ids and not is_apart
        if self._is_shared:
            self._ids.pop(layers.head, None)
        self.stored_shapes = {
            _file_name(path): torch.Size([len(ids), layers.shapes[path][1]]) for path, ids in stored.items()
        }
        self._rows: dict[str, Rows] = {}

    def attach(self, network: Network) -> None:
        """Add the rows to the network, in float32 on the meta device. Call this after peft has wrapped its layers."""
        layers = self._layers
        for path, ids in self._ids.items():
            vocabulary, width = layers.shapes[path]
            weight = nn.Parameter(torch.empty(len(ids), width, dtype=torch.float32, device="meta"))
            rows = _HeadRows(ids, weight) if path == layers.head else EmbeddingRows(ids, weight, vocabulary)
            rows.attach_to(_plain_layer(network, path))
            self._rows[path] = rows
            if self._is_shared:
                _HeadRows(ids, weight).attach_to(_plain_layer(network, layers.head))

    def starting_weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        new = stored_rows(self._family, self._layers, self._new) if self._new else {}
        stored = self._start.tensors if self._start else {}
        for path, rows in self._rows.items():
            parts = stored.get(_file_name(path)), new.get(path)
            yield rows.weight, torch.cat([part.float() for part in parts if part is not None])

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The live weights, by their names in the file."""
        return {_file_name(path): rows.weight for path, rows in self._rows.items()}

    @property
    def setting(self) -> list[int] | dict[str, list[int]] | None:
        """peft's `trainable_token_indices`. A plain list is for the embedding and a head that is tied to it."""
        return self._ids[self._layers.embedding] if self._is_shared else self._ids or None


def _stored_ids(adapter: Adapter, layers: TokenLayers) -> dict[str, list[int]]:
    """`adapter.token_ids`, checked against its config and the model."""
    stored = adapter.token_ids
    for path, ids in stored.items():
        if path not in layers.shapes or max(ids) >= layers.shapes[path][0]:
            raise adapter.mismatch(f"the model has no place for row {max(ids)} of {path}")
    if setting := adapter.config.get("trainable_token_indices"):
        covered = [*stored, layers.head] if layers.is_tied and layers.embedding in stored else [*stored]
        for key in setting if isinstance(setting, dict) else [layers.embedding]:
            if not any(path.endswith(key) for path in covered):
                raise adapter.mismatch(f"it lacks the token rows of {key}")
    return stored


def _file_name(path: str) -> str:
    return FILE_PREFIX + path + ROWS_SUFFIX


def _plain_layer(network: Network, path: str) -> nn.Module:
    layer = network.module.get_submodule(path)
    is_scaled = isinstance(layer, nn.Embedding) and hasattr(layer, "embed_scale")  # Gemma's.
    if type(layer) not in (nn.Embedding, nn.Linear, PackedEmbedding, PackedLinear) and not is_scaled:
        raise InputError(
            f"Single tokens' rows cannot be trained in {path}: --modules-to-save, an adapter or the model's own code "
            "changes that layer.",
            "Use --trainable-tokens none, or merge the adapter into its model and use the result as --model.",
        )
    return layer
