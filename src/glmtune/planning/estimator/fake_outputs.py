"""Repeat an operation on fake tensors from the shapes that it gave before, which is quicker than torch's own cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from glmtune.compat.torch import FakeTensor, new_fake_tensor

_PLAIN = {int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
_MOST_KEPT = 8192


class _Output(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    base: int | None
    """Which of the input tensors has its storage, if any."""
    is_input: bool


class _NotRepeatable(Exception):
    pass


# By an operation and its arguments' shapes: the type of its result, and the tensors in that.
_known: dict[object, tuple[type, list[_Output | None]]] = {}


def call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What `func(*args, **kwargs)` returns in a dry run."""
    inputs: list[FakeTensor] = []
    try:
        key = func, torch.get_default_dtype(), _describe(args, inputs), _describe(list(kwargs.items()), inputs)
    except _NotRepeatable:
        return func(*args, **kwargs)
    if known := _known.get(key):
        made = [output and _make(output, inputs) for output in known[1]]
        return made[0] if known[0] is FakeTensor else known[0](made)
    result = func(*args, **kwargs)
    if inputs and type(result) in (FakeTensor, tuple, list):
        try:
            outputs = _outputs([result] if isinstance(result, Tensor) else result, inputs)
            if key[2] == _describe(args, []):  # It has not reshaped an input in place.
                if len(_known) >= _MOST_KEPT:
                    _known.clear()
                _known[key] = type(result), outputs
        except _NotRepeatable:
            pass
    return result


def _describe(values: Any, tensors: list[FakeTensor]) -> tuple[object, ...]:
    """All that decides the shapes of a result. The tensors are added to `tensors`."""
    parts: list[object] = []
    for value in values:
        if (kind := type(value)) in _PLAIN:
            parts.append((kind, value))
        elif kind is list or kind is tuple:
            parts.append(_describe(value, tensors))
        else:
            _check_plain(value)
            parts.append((value.shape, value.stride(), value.storage_offset(), value.dtype))
            tensors.append(value)
    return tuple(parts)


def _check_plain(value: Any) -> None:
    """Real tensors, and the tiny fake ones whose value torch tracks, go through torch."""
    if type(value) is not FakeTensor or value.constant is not None or value.fake_device.type != "cpu":
        raise _NotRepeatable
    if value.dtype.is_complex or value.layout != torch.strided:
        raise _NotRepeatable


def _outputs(tensors: Any, inputs: list[FakeTensor]) -> list[_Output | None]:
    storages, new = [each.untyped_storage() for each in inputs], list[object]()
    outputs: list[_Output | None] = []
    for tensor in tensors:
        if tensor is None:
            outputs.append(None)
            continue
        _check_plain(tensor)
        storage = tensor.untyped_storage()
        bases = [index for index, each in enumerate(storages) if each is storage]
        base = bases[0] if bases else None
        is_input = base is not None and tensor is inputs[base]
        output = _Output(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, base, is_input)
        is_remade_alike = base is not None or _make(output, inputs).untyped_storage().nbytes() == storage.nbytes()
        if len(bases) > 1 or not is_remade_alike or (base is None and (output.offset or id(storage) in new)):
            raise _NotRepeatable
        new.append(id(storage))
        outputs.append(output)
    return outputs


def _make(output: _Output, inputs: list[FakeTensor]) -> FakeTensor:
    base = None if output.base is None else inputs[output.base]
    if base is not None and output.is_input:
        return base
    storage = None if base is None else base.untyped_storage()
    return new_fake_tensor(inputs[0], output.shape, output.stride, output.dtype, storage, output.offset)
