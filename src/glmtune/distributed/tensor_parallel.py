"""Split each layer by heads and by inner width. The embedding, the norms and the head stay whole.

Weights are plain tensors, so that peft's layers and the fused projections need no sharding rules of their own. DTensor
carries activations into and out of each block.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate

from glmtune.core.errors import InputError
from glmtune.models.network import Network, Slot
from glmtune.models.splits import Split


@dataclass(frozen=True)
class ShardSpec:
    """How tensor parallelism splits one weight. Ranks that hold the same part are neighbours."""

    parts: int = 1
    dim: int = 0
    sections: int = 1
    has_partial_gradient: bool = False
    """Whether ranks holding the same shard must sum their gradients. If false, each already has the full one."""

    def part_of(self, whole: Tensor, part: int) -> list[Tensor]:
        """One part of the whole weight, as a view of each fused section."""
        return [section.chunk(self.parts, self.dim)[part] for section in whole.chunk(self.sections, self.dim)]

    def joined(self, parts: list[Tensor]) -> Tensor:
        by_section = zip(*(part.chunk(self.sections, self.dim) for part in parts), strict=True)
        return torch.cat([piece for pieces in by_section for piece in pieces], self.dim)


def split_layers(network: Network, ways: int, mesh: DeviceMesh | None) -> dict[Slot, ShardSpec]:
    """Split the layers, on the meta device. Without a mesh only the shapes change, which is enough for a dry run."""
    splits = network.splits()
    _check_divides(network, ways)
    specs: dict[Slot, ShardSpec] = {}
    for layer in network.layers:
        modules = dict(layer.named_modules())
        present = {path: split for path, split in splits.items() if path in modules}
        for block in dict.fromkeys(modules[path.rpartition(".")[0]] for path in present):
            # Whatever else a block has, such as a norm over each head, sees only this process's heads.
            specs |= {slot: ShardSpec(has_partial_gradient=True) for slot in _slots(block)}
            if mesh:
                block.register_forward_pre_hook(partial(_entering, mesh), with_kwargs=True)
            if hasattr(block, "num_key_value_groups"):  # How many heads share each, in transformers' own attention.
                block.num_key_value_groups //= ways // key_value_parts(network, ways)
        for path, split in present.items():
            specs |= _shard_specs(modules[path], split, split.parts(ways) or 1)
            if mesh and split.by == "inputs":
                _sum_outputs(modules[path], mesh)
    for slot, spec in specs.items():
        if spec.parts > 1:
            weight = slot.tensor
            setattr(slot.owner, slot.attribute, nn.Parameter(_blank_part(weight, spec), weight.requires_grad))
    return specs


def key_value_parts(network: Network, ways: int) -> int:
    return min(split.parts(ways) or 1 for split in network.splits().values())


def _check_divides(network: Network, ways: int) -> None:
    if not network.splits():
        raise InputError(
            "--tensor-parallel is for the GLM family and for Llama, Mistral, Qwen, Gemma and Granite models.",
            "Use --engine fsdp for this one.",
        )
    for path, split in network.splits().items():
        if split.parts(ways) is None:
            raise InputError(
                f"--tensor-parallel {ways} does not divide the {split.units} heads, groups or neurons of {path}.",
                "Choose a number that does, or use --engine fsdp.",
            )


def _slots(module: nn.Module) -> Iterator[Slot]:
    return (Slot(owner, name) for owner in module.modules() for name, _ in owner.named_parameters(recurse=False))


def _shard_specs(module: Any, split: Split, parts: int) -> dict[Slot, ShardSpec]:
    """How to split the weights of a linear module, or of peft's wrapper of one."""
    base = getattr(module, "base_layer", module)
    if not isinstance(base, nn.Linear):
        raise InputError("--tensor-parallel cannot split a module that the adapter replaces.", "Use --engine fsdp.")
    spec = ShardSpec(parts, int(split.by == "inputs"), split.sections, has_partial_gradient=True)
    names = ("lora_B", "lora_magnitude_vector") if split.by == "outputs" else ("lora_A",)
    specs = {Slot(owner, "weight"): spec for name in names for owner in getattr(module, name, {}).values()}
    specs[Slot(base, "weight")] = spec
    if base.bias is not None:
        specs[Slot(base, "bias")] = spec if split.by == "outputs" else ShardSpec()
    return specs


def _blank_part(weight: Tensor, spec: ShardSpec) -> Tensor:
    shape = list(weight.shape)
    shape[spec.dim] //= spec.parts
    return weight.new_empty(shape)


def _entering(mesh: DeviceMesh, block: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, Any]:
    """A block's pre-hook: every rank has the whole input, so the input's partial gradients are all-reduced."""

    def shared(hidden: Tensor) -> Tensor:
        return DTensor.from_local(hidden, mesh, [Replicate()], run_check=False).to_local(grad_placements=[Partial()])

    if arguments:
        return (shared(arguments[0]), *arguments[1:]), named
    return arguments, named | {"hidden_states": shared(named["hidden_states"])}


def _sum_outputs(module: Any, mesh: DeviceMesh) -> None:
    base = getattr(module, "base_layer", module)

    def summed(part: Tensor) -> Tensor:
        return DTensor.from_local(part, mesh, [Partial()], run_check=False).full_tensor()

    def leaving(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        if base.bias is None:
            return summed(output)
        bias = base.bias.to(output.dtype)  # Every process has added it, and it must count once.
        return summed(output - bias) + bias

    def row_lengths(weight: Tensor, lora_weight: Tensor, scaling: float, adapter_name: str | None = None) -> Tensor:
        squares = torch.linalg.norm((weight + scaling * lora_weight).detach(), dim=1).float().square()
        return summed(squares).sqrt().to(weight.dtype)

    module.register_forward_hook(leaving)
    for magnitude in getattr(module, "lora_magnitude_vector", {}).values():
        magnitude.get_weight_norm = row_lengths  # DoRA's rows span the processes.
