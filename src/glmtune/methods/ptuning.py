"""P-tuning v2: learnt keys and values in front of every layer, unrotated, with the real tokens' positions unmoved."""

from torch import Tensor, nn

from glmtune.compat.torch import is_fake
from glmtune.core.config.options import MethodOptions
from glmtune.methods.adapter import Adapter
from glmtune.methods.base import Method
from glmtune.models.network import Network
from glmtune.ops.attention.segments import KeysValues
from glmtune.weights.mapped import copy_by_tiles


class PrefixEncoder(nn.Module):
    """Produces every layer's prefix keys and values. Its tensors are named as in ChatGLM's own checkpoints."""

    def __init__(
        self,
        shapes: list[tuple[int, int]],
        length: int,
        hidden_size: int | None,
        embedding_width: int | None,
        dropout: float,
    ) -> None:
        """With `hidden_size`, the prefix is projected through that width from an embedding of `embedding_width`."""
        super().__init__()
        self._shapes = shapes
        width = sum(groups * size for groups, size in shapes)
        self.embedding = nn.Embedding(length, (embedding_width or hidden_size) if hidden_size else width)
        self.trans = nn.Sequential()
        if hidden_size:
            self.trans.extend(
                [nn.Linear(self.embedding.embedding_dim, hidden_size), nn.Tanh(), nn.Linear(hidden_size, width)]
            )
        else:
            # The original's N(0, 1) drowns a small model's own keys and values, and takes many steps to undo.
            nn.init.normal_(self.embedding.weight, std=0.02)
        self.dropout = nn.Dropout(dropout)

    def forward(self) -> list[KeysValues]:
        flat = self.dropout(self.trans(self.embedding.weight))  # [length, layers x 2 x groups x head size]
        parts = flat.split([groups * size for groups, size in self._shapes], dim=1)
        tensors = [part.unflatten(1, shape).transpose(0, 1) for part, shape in zip(parts, self._shapes, strict=True)]
        return list(zip(tensors[::2], tensors[1::2], strict=True))


class PTuning(Method):
    file_stem = "prefix"

    def __init__(self, options: MethodOptions, hidden_size: int, start: Adapter | None) -> None:
        self._options = options
        self._hidden_size = hidden_size
        self._start = start
        self.prefix_length = options.prefix_length

    def prefix_encoder(self, network: Network) -> nn.Module:
        options = self._options
        hidden_size = self._hidden_size if options.prefix_projection else None
        # ChatGLM2's and ChatGLM3's own checkpoints project from an embedding as wide as the prefix.
        width = self._start.tensors["embedding.weight"].shape[1] if self._start else None
        self._encoder = PrefixEncoder(
            network.key_value_shapes(), options.prefix_length, hidden_size, width, options.prefix_dropout
        )
        if self._start:
            self._start.check_tensors({name: tensor.shape for name, tensor in self._encoder.state_dict().items()})
            for name, weight in self._encoder.state_dict().items():
                if not is_fake(weight):
                    copy_by_tiles(weight, self._start.tensors[name])
        return self._encoder

    def adapter_tensors(self, network: Network) -> dict[str, Tensor]:
        return dict(self._encoder.named_parameters())
