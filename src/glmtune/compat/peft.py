"""peft's private names."""

from torch import nn

_SWITCH = "_disable_adapters"


def has_adapter_switch(module: nn.Module) -> bool:
    return hasattr(module, _SWITCH)


def is_adapter_disabled(module: nn.Module) -> bool:
    return getattr(module, _SWITCH)


def set_adapter_disabled(module: nn.Module, disabled: bool) -> None:
    """Switch a layer's adapter off or on. peft's `enable_adapters` would also change which weights need gradients."""
    vars(module)[_SWITCH] = disabled
