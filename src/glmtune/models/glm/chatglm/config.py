"""The published config.json of ChatGLM2, ChatGLM3 and GLM-4, and its translation for transformers."""

from typing import Literal

from pydantic import BaseModel, PositiveInt
from transformers import GlmConfig

from glmtune.compat.transformers import use_eager_attention

FIXED = {
    "rmsnorm": True,
    "post_layer_norm": True,
    "add_qkv_bias": True,
    "add_bias_linear": False,
    "multi_query_attention": True,
    "apply_residual_connection_post_layernorm": False,
    "fp32_residual_connection": False,
    "hidden_dropout": 0,
}


class Config(BaseModel):
    num_layers: PositiveInt
    hidden_size: PositiveInt
    ffn_hidden_size: PositiveInt
    num_attention_heads: PositiveInt
    multi_query_group_num: PositiveInt
    kv_channels: PositiveInt
    padded_vocab_size: PositiveInt
    seq_length: PositiveInt = 2048
    layernorm_epsilon: float = 1e-5
    rope_ratio: float = 1
    attention_dropout: float = 0
    quantization_bit: Literal[0, 4, 8] | None = 0
    eos_token_id: int | list[int] | None = None

    def for_transformers(self) -> GlmConfig:
        config = GlmConfig.from_dict(
            {
                "vocab_size": self.padded_vocab_size,
                "hidden_size": self.hidden_size,
                "intermediate_size": self.ffn_hidden_size,
                "num_hidden_layers": self.num_layers,
                "num_attention_heads": self.num_attention_heads,
                "num_key_value_heads": self.multi_query_group_num,
                "head_dim": self.kv_channels,
                "max_position_embeddings": self.seq_length,
                "rms_norm_eps": self.layernorm_epsilon,
                "attention_bias": True,
                "attention_dropout": float(self.attention_dropout),
                "tie_word_embeddings": False,
                "pad_token_id": None,  # A padding row would get no gradient, and the original has none.
                "eos_token_id": self.eos_token_id,
                "rope_parameters": {
                    "rope_type": "default",
                    "rope_theta": 10000.0 * self.rope_ratio,
                    "partial_rotary_factor": 0.5,
                },
            }
        )
        use_eager_attention(config)
        return config
