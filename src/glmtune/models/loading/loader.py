"""Set weight dtypes, swap in quantized layers, and copy the checkpoint in row blocks to limit peak memory."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain

import torch
from torch import Tensor, nn

from glmtune.core.errors import InputError, first_few
from glmtune.core.plan import Plan
from glmtune.models.family import Family
from glmtune.models.loading.placement import Placement
from glmtune.models.network import Network, Slot
from glmtune.weights.files import SAME_MODEL
from glmtune.weights.joined import JoinedTensor, StoredTensor
from glmtune.weights.quantization.codecs import Codec, HalfPrecisionCodec, RowScaled, codec_named
from glmtune.weights.quantization.layers import PackedEmbedding, PackedExperts, PackedLinear, PackedMatrix
from glmtune.weights.quantization.releases import RELEASE_FORMATS
from glmtune.weights.quantization.small_floats import SmallFloats
from glmtune.weights.writing import DeferredTensor


def slots_of(module: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Slot]:
    """Find where each of `tensors` sits in `module`, keeping their keys."""
    places = {
        tensor: Slot(owner, attribute)
        for owner in module.modules()
        for attribute, tensor in (*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False))
    }
    return {name: places[tensor] for name, tensor in tensors.items()}


def set_dtypes(network: Network, trained: Collection[nn.Parameter], dtype: torch.dtype) -> None:
    """Make the trained weights float32, freeze the others in `dtype`, and note the network's slots."""
    module, in_float32 = network.module, {*trained, *network.float32_weights()}
    for weight in module.parameters():
        weight.requires_grad_(weight in trained)
        weight.data = weight.data.to(torch.float32 if weight in in_float32 else dtype)
    stored = module.state_dict(keep_vars=True)
    paths = (
        name.rpartition(".") for name, _ in (*module.named_parameters(), *module.named_buffers()) if name in stored
    )
    network.slots = {path + dot + name: Slot(module.get_submodule(path), name) for path, dot, name in paths}


def pack_frozen_weights(network: Network, plan: Plan, quantization: str | None) -> None:
    """Swap frozen layers for ones that hold their matrix quantized, or in the checkpoint's own half precision."""
    module, quantized = network.module, set(network.linear_layers() if quantization else ())
    # Publishers often store routers in float32, which a plan that is made before the download cannot see.
    wide = network.float32_weights() | {weight for each in network.gating_modules() for weight in each.parameters()}
    unnarrowed = {name for name, weight in module.named_parameters() if weight in wide} | network.in_other_dtypes

    def codec_of(name: str, is_quantized: bool, inputs: int) -> Codec | None:
        if quantization and is_quantized and (codec := _quantizing(quantization, network.packed_in_files.get(name))):
            if codec == RowScaled(4) and inputs % 2:
                path = name.rpartition(".")[0]
                raise InputError(f"--quantize int4: {path} has an odd width, {inputs}.", "Use int8.")
            return codec
        return HalfPrecisionCodec(plan.narrow_dtype) if plan.narrow_dtype and name not in unnarrowed else None

    for paths in _sharing_a_matrix(network):
        inputs = _matrix_shape(module.get_submodule(paths[0]))[1]
        if codec := codec_of(f"{paths[0]}.weight", paths[0] in quantized, inputs):
            network.slots |= _pack(module, paths, codec, plan.dtype, plan.device.type == "cuda")
    for mixture in network.mixtures:
        for name, shape in mixture.shapes.items():
            if not (codec := codec_of(f"{mixture.path}.{name}", True, shape[1])):
                continue
            packed = PackedExperts(mixture.count, *shape, mixture.transposed, codec, plan.dtype)
            delattr(mixture.experts, name)
            mixture.experts.add_module(name, packed)
            network.slots[f"{mixture.path}.{name}"] = Slot(packed, "values")


def _quantizing(quantization: str, stored: SmallFloats | None) -> Codec | None:
    """A release's matrix is quantized again only to fewer bits: to as many, it would only lose precision."""
    if quantization in RELEASE_FORMATS or (stored and stored.bits <= (8 if quantization == "int8" else 4)):
        return stored
    return codec_named(quantization)


def stored_row_scaling(family: Family) -> str | None:
    """int8 or int4, if the files hold `RowScaled`'s own tensors. A release's come from the family as floats."""
    stored = family.architecture.stored_quantization
    return None if stored in RELEASE_FORMATS else stored


@torch.no_grad()
def fill(family: Family, slots: dict[str, Slot], placement: Placement) -> None:
    """Copy the checkpoint's tensors into their slots. Refuses a missing, extra or misshapen one."""
    waiting = dict(slots)
    stored_packed = stored_row_scaling(family) is not None
    if stored_packed:
        waiting |= {f"{name}_scale": Slot(slot.owner, "scales") for name, slot in slots.items() if _has_scales(slot)}
    for path, tensors in family.stored_tensors(slots.keys()):
        for name, tensor in tensors:
            if name not in waiting:
                raise InputError(f"{path} has {name}, which the model has no place for, or has already.", SAME_MODEL)
            slot, place = waiting.pop(name), f"{path}: {name}"
            if isinstance(slot.owner, PackedExperts):
                _check_fits(tensor, slot.owner.stored_shape, True, place)
                _fill_experts(slot.owner, tensor)
            elif isinstance(slot.owner, PackedMatrix) and not (stored_packed and _has_scales(slot)):
                _check_fits(tensor, slot.owner.shape[:: -1 if slot.transposed else 1], True, place)
                _fill_matrix(slot.owner, tensor, slot.transposed)
            else:
                _check_fits(tensor, placement.whole_shape(slot.tensor), slot.tensor.is_floating_point(), place)
                if isinstance(tensor, JoinedTensor):
                    placement.put_joined(slot.tensor, tensor)
                else:
                    placement.put(slot.tensor, tensor.detach())
    if waiting:
        raise InputError(f"{family.folder.path}: the weights lack {first_few(waiting)}.", SAME_MODEL)


def _fill_experts(packed: PackedExperts, tensor: StoredTensor) -> None:
    if isinstance(tensor, JoinedTensor) and tensor.is_stack and not packed.transposed:
        _fill_matrix(packed, tensor, False)
        return
    stack = tensor.deferred() if isinstance(tensor, JoinedTensor) else DeferredTensor.of_mapped(tensor.detach())
    for index, matrix in enumerate(chain.from_iterable(stack.pieces())):
        packed.fill_expert(index, matrix.T if packed.transposed else matrix)


def _fill_matrix(packed: PackedMatrix, tensor: StoredTensor, transposed: bool) -> None:
    if isinstance(tensor, JoinedTensor) and not transposed:
        for start, part in tensor.runs():
            packed.fill(part, start // packed.shape[1])
        return
    matrix = tensor.deferred().whole() if isinstance(tensor, JoinedTensor) else tensor.detach()
    packed.fill(matrix.T if transposed else matrix)


def _sharing_a_matrix(network: Network) -> list[list[str]]:
    """For each frozen matrix, the paths of the modules that use it, if all of them can be packed."""
    users: defaultdict[Tensor, list[str]] = defaultdict(list)
    for name, weight in network.module.named_parameters(remove_duplicate=False):
        if name.endswith(".weight") and weight.ndim == 2 and not weight.requires_grad:
            users[weight].append(name.removesuffix(".weight"))

    inside = set(network.linear_layers())

    def is_plain(path: str) -> bool:
        module = network.module.get_submodule(path)
        subclassed = isinstance(module, nn.Linear) and type(module) is not nn.Linear
        return type(module) is nn.Embedding or (network.is_linear(module) and (path in inside or not subclassed))

    return [paths for paths in users.values() if all(map(is_plain, paths))]


def _pack(root: nn.Module, paths: list[str], codec: Codec, dtype: torch.dtype, on_gpu: bool) -> dict[str, Slot]:
    first = root.get_submodule(paths[0])
    matrix = PackedMatrix(*_matrix_shape(first), codec, dtype, on_gpu)
    slots = {f"{paths[0]}.weight": Slot(matrix, "values", _is_transposed(first))}
    for path in paths:
        old = root.get_submodule(path)
        bias = getattr(old, "bias", None)
        new = PackedEmbedding(matrix) if isinstance(old, nn.Embedding) else PackedLinear(matrix, bias)
        root.set_submodule(path, new)
        if bias is not None:
            slots[f"{path}.bias"] = Slot(new, "bias")
    return slots


def _has_scales(slot: Slot) -> bool:
    return isinstance(slot.owner, PackedMatrix) and not isinstance(slot.owner.codec, HalfPrecisionCodec)


def _is_transposed(layer: nn.Module) -> bool:
    return not isinstance(layer, nn.Linear | nn.Embedding)  # GPT-2 stores [inputs, outputs].


def _matrix_shape(layer: nn.Module) -> tuple[int, int]:
    rows, columns = layer.get_parameter("weight").shape[:: -1 if _is_transposed(layer) else 1]
    return rows, columns


def _check_fits(tensor: StoredTensor, shape: Sequence[int], floats: bool, place: str) -> None:
    if tensor.shape != tuple(shape) or tensor.is_floating_point() != floats:
        raise InputError(
            f"{place} is {tensor.dtype} {list(tensor.shape)}, but config.json implies "
            f"{'floats' if floats else 'integers'} of shape {list(shape)}.",
            SAME_MODEL,
        )
