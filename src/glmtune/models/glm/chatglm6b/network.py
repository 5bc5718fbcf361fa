"""ChatGLM-6B's network for packed sequences, with the published module names."""

from typing import Literal, Self

import torch
from pydantic import BaseModel, PositiveInt, model_validator
from torch import Tensor, nn

from glmtune.core.batch import Batch
from glmtune.models.glm.feed_forward import FeedForward
from glmtune.models.network import Network
from glmtune.models.splits import Split, glm_splits
from glmtune.ops.attention.segments import SegmentAttention
from glmtune.ops.pointwise import Rotation

# sqrt(2 * layers) by design, but the original's layers always assume the published depth of 28.
_RESIDUAL_SCALE = 56**0.5


class Config(BaseModel):
    num_layers: PositiveInt
    hidden_size: PositiveInt
    inner_hidden_size: PositiveInt
    num_attention_heads: PositiveInt
    vocab_size: PositiveInt
    layernorm_epsilon: float = 1e-5
    max_sequence_length: PositiveInt = 2048
    quantization_bit: Literal[0, 4, 8] | None = 0

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        if self.hidden_size % (4 * self.num_attention_heads):
            raise ValueError("hidden_size must be a multiple of 4 x num_attention_heads")
        return self

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


class Attention(nn.Module):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        self.index = index
        self.head_size = config.head_size
        self.query_key_value = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, hidden: Tensor, rotation: Rotation, attention: SegmentAttention) -> Tensor:
        # The projection is interleaved by head: [tokens, heads, 3, head size].
        fused = self.query_key_value(hidden).unflatten(1, (-1, 3, self.head_size))
        query, key, value = fused.unbind(2)
        # A view of the values would keep the whole projection until the backward pass.
        heads = rotation(query), rotation(key), value.contiguous()
        mixed = attention(self.index, *(each.transpose(0, 1) for each in heads))
        return self.dense(mixed.flatten(1))


class Layer(nn.Module):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        self.input_layernorm = nn.LayerNorm(config.hidden_size, config.layernorm_epsilon)
        self.attention = Attention(config, index)
        self.post_attention_layernorm = nn.LayerNorm(config.hidden_size, config.layernorm_epsilon)
        self.mlp = FeedForward(config.hidden_size, config.inner_hidden_size, "tanh")

    def forward(self, hidden: Tensor, rotation: Rotation, attention: SegmentAttention) -> Tensor:
        # Unlike most transformers, the residual carries the normalized value.
        normed = self.input_layernorm(hidden)
        normed = self.post_attention_layernorm(_RESIDUAL_SCALE * normed + self.attention(normed, rotation, attention))
        return _RESIDUAL_SCALE * normed + self.mlp(normed)


class Transformer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.head_size = config.head_size
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Layer(config, index) for index in range(config.num_layers))
        self.final_layernorm = nn.LayerNorm(config.hidden_size, config.layernorm_epsilon)

    def forward(self, batch: Batch, attention: SegmentAttention) -> Tensor:
        hidden = self.word_embeddings(batch.input_ids)
        rotation = _rotation(batch.positions, self.head_size)
        for layer in self.layers:
            hidden = layer(hidden, rotation, attention)
        return self.final_layernorm(hidden)


class ChatGLM(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.transformer = Transformer(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.lm_head.weight = self.transformer.word_embeddings.weight


class ChatGLMNetwork(Network):
    module: ChatGLM

    def __init__(self, config: Config) -> None:
        self._config = config
        self.module = ChatGLM(config)
        self.layers = list(self.module.transformer.layers)

    def hidden_states(self, batch: Batch, attention: SegmentAttention) -> Tensor:
        return self.module.transformer(batch, attention)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.module.lm_head(hidden)

    def splits(self) -> dict[str, Split]:
        return glm_splits(self._config.num_attention_heads, self._config.inner_hidden_size, projection_sections=1)

    def key_value_shapes(self) -> list[tuple[int, int]]:
        return [(self._config.num_attention_heads, self._config.head_size)] * (2 * self._config.num_layers)


def _rotation(positions: Tensor, head_size: int) -> Rotation:
    """Return the 2D rotary embedding: each half of a head has its own row of positions."""
    half = head_size // 2
    exponents = torch.arange(0, half, 2, dtype=torch.float32, device=positions.device) / half
    frequencies = (1.0 / 10000**exponents).half().float()  # The model was trained with them rounded to fp16.
    angles = positions.T[:, None, :, None] * frequencies  # [tokens, 1, 2, head size / 4]
    return Rotation(torch.cat([angles.cos()] * 2, dim=3).flatten(2), angles.sin().flatten(2), half // 2)
