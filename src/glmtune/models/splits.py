"""How tensor parallelism shards the linear layers of a transformer block."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Split:
    """The sharding of one linear layer: column-parallel (by outputs) or row-parallel (by inputs)."""

    by: Literal["outputs", "inputs"]
    units: int
    """The number of indivisible units: heads, key-value groups or neurons."""
    sections: int = 1
    """The number of fused projections. Each process takes a part of each."""
    is_keys_or_values: bool = False
    """Whether groups are replicated when there are more processes than groups."""

    def parts(self, ways: int) -> int | None:
        """Return the number of distinct shards, or None if the units do not divide."""
        if self.units % ways == 0:
            return ways
        return self.units if self.is_keys_or_values and ways % self.units == 0 else None


def glm_splits(heads: int, inner_width: int, projection_sections: int) -> dict[str, Split]:
    return {
        "attention.query_key_value": Split("outputs", heads, projection_sections),
        "attention.dense": Split("inputs", heads),
        "mlp.dense_h_to_4h": Split("outputs", inner_width),
        "mlp.dense_4h_to_h": Split("inputs", inner_width),
    }


def llama_splits(heads: int, groups: int, inner_width: int) -> dict[str, Split]:
    return {
        "self_attn.q_proj": Split("outputs", heads),
        "self_attn.k_proj": Split("outputs", groups, is_keys_or_values=True),
        "self_attn.v_proj": Split("outputs", groups, is_keys_or_values=True),
        "self_attn.o_proj": Split("inputs", heads),
        "mlp.gate_proj": Split("outputs", inner_width),
        "mlp.up_proj": Split("outputs", inner_width),
        "mlp.gate_up_proj": Split("outputs", inner_width, sections=2),
        "mlp.down_proj": Split("inputs", inner_width),
    }
