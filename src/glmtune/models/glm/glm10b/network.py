"""GLM-10B's network for packed sequences, with the published module names."""

from typing import Literal, Self

from pydantic import BaseModel, PositiveInt, model_validator
from torch import Tensor, nn

from glmtune.core.batch import Batch
from glmtune.models.glm.feed_forward import FeedForward
from glmtune.models.network import Network
from glmtune.models.splits import Split, glm_splits
from glmtune.ops.attention.segments import SegmentAttention


class Config(BaseModel):
    num_layers: PositiveInt
    hidden_size: PositiveInt
    num_attention_heads: PositiveInt
    vocab_size: PositiveInt
    max_sequence_length: PositiveInt
    embedding_dropout_prob: float = 0.1
    attention_dropout_prob: float = 0.1
    output_dropout_prob: float = 0.1
    # The original release differs from the hub's in these two. A model saved from it records them.
    gelu_approximation: Literal["none", "tanh"] = "none"
    gmask_is_end_of_piece: bool = False

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        return self


class Attention(nn.Module):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        self.index, self.dropout = index, config.attention_dropout_prob
        self.head_size = config.hidden_size // config.num_attention_heads
        self.query_key_value = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, hidden: Tensor, attention: SegmentAttention) -> Tensor:
        # Three contiguous thirds: [tokens, 3, heads, head size].
        query, key, value = self.query_key_value(hidden).unflatten(1, (3, -1, self.head_size)).permute(1, 2, 0, 3)
        mixed = attention(self.index, query, key, value, dropout=self.dropout if self.training else 0.0)
        return self.dense(mixed.flatten(1))


class Layer(nn.Module):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        self.input_layernorm = nn.LayerNorm(config.hidden_size)
        self.attention = Attention(config, index)
        self.post_attention_layernorm = nn.LayerNorm(config.hidden_size)
        self.mlp = FeedForward(config.hidden_size, 4 * config.hidden_size, config.gelu_approximation)
        self.dropout = nn.Dropout(config.output_dropout_prob)

    def forward(self, hidden: Tensor, attention: SegmentAttention) -> Tensor:
        hidden = hidden + self.dropout(self.attention(self.input_layernorm(hidden), attention))
        return hidden + self.dropout(self.mlp(self.post_attention_layernorm(hidden)))


class Transformer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.position_embeddings = nn.Embedding(config.max_sequence_length + 1, config.hidden_size)
        self.block_position_embeddings = nn.Embedding(config.max_sequence_length + 1, config.hidden_size)
        self.dropout = nn.Dropout(config.embedding_dropout_prob)
        self.layers = nn.ModuleList(Layer(config, index) for index in range(config.num_layers))
        self.final_layernorm = nn.LayerNorm(config.hidden_size)

    def forward(self, words: Tensor, positions: Tensor, attention: SegmentAttention) -> Tensor:
        hidden = words + self.position_embeddings(positions[0]) + self.block_position_embeddings(positions[1])
        hidden = self.dropout(hidden)
        for layer in self.layers:
            hidden = layer(hidden, attention)
        return self.final_layernorm(hidden)


class GLM(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.transformer = Transformer(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.lm_head.weight = self.word_embeddings.weight


class GLMNetwork(Network):
    module: GLM

    def __init__(self, config: Config) -> None:
        self._config = config
        self.module = GLM(config)
        self.layers = list(self.module.transformer.layers)

    def hidden_states(self, batch: Batch, attention: SegmentAttention) -> Tensor:
        return self.module.transformer(self.module.word_embeddings(batch.input_ids), batch.positions, attention)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.module.lm_head(hidden)

    def splits(self) -> dict[str, Split]:
        return glm_splits(self._config.num_attention_heads, 4 * self._config.hidden_size, projection_sections=3)

    def key_value_shapes(self) -> list[tuple[int, int]]:
        heads = self._config.num_attention_heads
        return [(heads, self._config.hidden_size // heads)] * (2 * self._config.num_layers)
