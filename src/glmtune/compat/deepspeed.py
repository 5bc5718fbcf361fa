"""DeepSpeed's private names."""

from typing import Any

from torch import Tensor


def skip_shared_memory_extension(deepspeed: Any) -> None:
    """Stop DeepSpeed from compiling its CPU all-reduce when it starts."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def link_optimizer_states(optimizer: Any) -> None:
    """Relink ZeRO 1/2 optimizer state to the weights. DeepSpeed links it before later parameter groups have state."""
    optimizer._hp_optimizer_states_linked = False
    optimizer._lazy_init_hp_params_optimizer_state()


def state_partition(optimizer: Any, weight: Tensor, key: str) -> Tensor:
    """This rank's part of one of a weight's optimizer states, under ZeRO 3."""
    return optimizer._get_fp32_opt_state_partition(weight, False, key)[0]
