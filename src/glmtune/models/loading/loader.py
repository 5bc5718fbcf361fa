"""Set weight dtypes, swap in quantized layers, and copy the checkpoint in row blocks to limit peak memory."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Streamable:
    """What decides, beside the plan, which frozen matrices are streamed and in which dtype."""

    family: Family
    stays: Callable[[str], bool]
    """Whether the module at a path must stay resident."""


def pack_frozen_weights(
    network: Network, plan: Plan, quantization: str | None, streamable: Streamable | None = None
) -> None:
    """Swap frozen layers for ones that stream their matrix, or hold it quantized or in the files' half precision."""
    module, quantized = network.module, set(network.linear_layers() if quantization else ())
    # Publishers often store routers in float32, which a plan that is made before the download cannot see.
    wide = network.float32_weights() | {weight for each in network.gating_modules() for weight in each.parameters()}
    resident = {name for name, weight in module.named_parameters() if weight in wide}
    unnarrowed = resident | network.in_other_dtypes
    streaming = plan.streaming if streamable else None
    layers = {inner: index for index, layer in reversed(list(enumerate(network.layers))) for inner in layer.modules()}
    streamed_dtype = _streamed_dtypes(network, streamable.family, plan) if streaming and streamable else None

    def is_streamed(name: str, paths: list[str]) -> bool:
        if not streaming or not streamable or name in resident or any(map(streamable.stays, paths)):
            return False
        layer = layers.get(module.get_submodule(paths[0]))
        return streaming.embeddings if layer is None else layer < streaming.layers

    def codec_of(name: str, is_quantized: bool, inputs: int, streams: bool) -> Codec | None:
        if quantization and is_quantized and (codec := _quantizing(quantization, network.packed_in_files.get(name))):
            if codec == RowScaled(4) and inputs % 2:
                path = name.rpartition(".")[0]
                raise InputError(f"--quantize int4: {path} has an odd width, {inputs}.", "Use int8.")
            return codec
        if streams and streamed_dtype:
            return HalfPrecisionCodec(streamed_dtype(name))
        return HalfPrecisionCodec(plan.narrow_dtype) if plan.narrow_dtype and name not in unnarrowed else None

    for paths in _sharing_a_matrix(network):
        name, first = f"{paths[0]}.weight", module.get_submodule(paths[0])
        streams = is_streamed(name, paths)
        if codec := codec_of(name, paths[0] in quantized, _matrix_shape(first)[1], streams):
            matrix = PackedMatrix(*_matrix_shape(first), codec, plan.dtype, plan.device.type == "cuda")
            if streams and streaming:
                matrix.stream(layers.get(first), streaming.whole_layers)
            network.slots |= _pack(module, paths, matrix)
    for mixture in network.mixtures:
        for name, shape in mixture.shapes.items():
            is_frozen = not getattr(mixture.experts, name).requires_grad
            streams = is_frozen and is_streamed(f"{mixture.path}.{name}", [mixture.path])
            if not (codec := codec_of(f"{mixture.path}.{name}", True, shape[1], streams)):
                continue
            packed = PackedExperts(mixture.count, *shape, mixture.transposed, codec, plan.dtype)
            if streams and streaming:
                packed.stream(layers[mixture.experts], streaming.whole_layers)
            delattr(mixture.experts, name)
            mixture.experts.add_module(name, packed)
            network.slots[f"{mixture.path}.{name}"] = Slot(packed, "values")


def _streamed_dtypes(network: Network, family: Family, plan: Plan) -> Callable[[str], torch.dtype]:
    """By name, the dtype that a float matrix is fetched in: its own, if that is known and narrower than the plan's."""
    original = family.original
    stored, others = (
        original.matrix_dtype,
        (network if original is family else original.build(plan.dtype)).in_other_dtypes,
    )
    usual = stored if stored and stored.itemsize < plan.dtype.itemsize else plan.dtype
    return lambda name: plan.dtype if name in others else usual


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
def fill(
    family: Family,
    slots: dict[str, Slot],
    placement: Placement,
    put_streamed: Callable[[str, Slot, StoredTensor], None] | None = None,
) -> None:
    """Copy the checkpoint's tensors into their slots. Refuses a missing, extra or misshapen one.

    The tensors of streamed matrices go to `put_streamed` instead.
    """
    waiting = dict(slots)
    stored_packed = stored_row_scaling(family) is not None
    if stored_packed:
        waiting |= {f"{name}_scale": Slot(slot.owner, "scales") for name, slot in slots.items() if _has_scales(slot)}
    for path, tensors in family.stored_tensors(slots.keys()):
        for name, tensor in tensors:
            if name not in waiting:
                raise InputError(f"{path} has {name}, which the model has no place for, or has already.", SAME_MODEL)
            slot, place = waiting.pop(name), f"{path}: {name}"
            owner = slot.owner
            packs = isinstance(owner, PackedMatrix) and not (stored_packed and _has_scales(slot))
            if isinstance(owner, PackedExperts):
                _check_fits(tensor, owner.stored_shape, True, place)
            elif isinstance(owner, PackedMatrix) and packs:
                _check_fits(tensor, owner.shape[:: -1 if slot.transposed else 1], True, place)
            else:
                _check_fits(tensor, placement.whole_shape(slot.tensor), slot.tensor.is_floating_point(), place)
            if isinstance(owner, PackedMatrix) and owner.is_streamed:
                assert put_streamed
                put_streamed(name, slot, tensor)
            elif isinstance(owner, PackedExperts):
                _fill_experts(owner, tensor)
            elif isinstance(owner, PackedMatrix) and packs:
                _fill_matrix(owner, tensor, slot.transposed)
            elif isinstance(tensor, JoinedTensor):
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
        is_embedding = type(module) is nn.Embedding or _is_scaled_embedding(module)
        return is_embedding or (network.is_linear(module) and (path in inside or not subclassed))

    return [paths for paths in users.values() if all(map(is_plain, paths))]


def _is_scaled_embedding(module: nn.Module) -> bool:
    """Gemma's and its relatives', which only multiply their rows by a number."""
    is_named = type(module).__name__.endswith("ScaledWordEmbedding")
    return is_named and isinstance(module, nn.Embedding) and hasattr(module, "embed_scale")


def _pack(root: nn.Module, paths: list[str], matrix: PackedMatrix) -> dict[str, Slot]:
    first = root.get_submodule(paths[0])
    slots = {f"{paths[0]}.weight": Slot(matrix, "values", _is_transposed(first))}
    for path in paths:
        old = root.get_submodule(path)
        bias, scale = getattr(old, "bias", None), getattr(old, "embed_scale", None)
        new = PackedEmbedding(matrix, scale) if isinstance(old, nn.Embedding) else PackedLinear(matrix, bias)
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
