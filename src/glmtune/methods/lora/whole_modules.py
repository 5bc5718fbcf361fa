"""Train copies of the embedding, the head or norms beside a LoRA adapter, as peft's `modules_to_save`."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from glmtune.core.errors import InputError, nearest
from glmtune.models.control_tokens import TokenLayers
from glmtune.models.loading.placement import Placement
from glmtune.models.network import Network


def whole_modules(network: Network, wanted: Sequence[str]) -> list[str]:
    """Check --modules-to-save, and return the paths that end in its names.

    As in the peft of LLaMA-Factory 0.9.5, `norm` also matches `input_layernorm`. Later versions match only whole names,
    so an adapter's config lists the paths, which all versions read alike.
    """
    if not wanted:
        return []
    layers, unreached = TokenLayers.of(network), network.untrainable_weights()
    paths = [
        path
        for path, module in network.module.named_modules()
        if path in layers.shapes or (_is_norm(module) and unreached.isdisjoint(module.parameters()))
    ]
    short = sorted({path.rpartition(".")[2] for path in paths})
    for name in wanted:
        if not any(path.endswith(name) for path in paths):
            match = nearest(name, short)
            raise InputError(
                f"--modules-to-save {name}: only the embedding, the head and norms are trained whole beside LoRA. "
                f"This model has {', '.join(short)}.",
                f"Did you mean {match}?" if match else "Choose among those, or use --method freeze or full.",
            )
    return [path for path in paths if path.endswith(tuple(wanted))]


def starting_copies(network: Network, paths: Sequence[str], placement: Placement) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair each weight of a new copy with the base's value."""
    for path in paths:
        wrapper: Any = network.module.get_submodule(path)
        for name, weight in wrapper.modules_to_save["default"].named_parameters():
            yield weight, placement.deferred(wrapper.original_module.get_parameter(name)).whole().float()


def _is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__ and any(True for _ in module.parameters(recurse=False))
