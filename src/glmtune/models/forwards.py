"""Replace, wrap and restore the `forward` of a module instance."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Make `forward(module, ...)` the module's forward pass."""
    module.forward = MethodType(forward, module)  # Not a partial, for which torch.compile would trace each layer anew.


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Make `wrapper(the present forward, ...)` the module's forward pass."""
    module.forward = partial(wrapper, module.forward)


def call_together(layers: Sequence[nn.Module], input: Tensor) -> Sequence[Tensor]:
    """Call linear layers on one input: in one operation, if they have a forward pass with a `together` attribute."""
    together, *others = {getattr(layer.forward, "together", None) for layer in layers}
    return together(layers, input) if together and not others else [layer(input) for layer in layers]


def reset_forward(module: nn.Module) -> None:
    """Go back to the forward pass of the module's class."""
    vars(module).pop("forward", None)


@contextmanager
def restoring_forwards(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Undo, on leaving, the changes that are made inside to these modules' forward passes."""
    before = {module: vars(module).get("forward") for module in modules}
    try:
        yield
    finally:
        for module, forward in before.items():
            reset_forward(module)
            if forward:
                module.forward = forward


@contextmanager
def original_forwards(root: nn.Module) -> Iterator[None]:
    """Run every module under `root` as its class wrote it."""
    with restoring_forwards(root.modules()):
        for module in root.modules():
            reset_forward(module)
        yield
