"""Float32 arithmetic for the checks that compare two computations, whatever the weights' dtype and torch's settings."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from glmtune.compat.torch import CAST_OP, TorchDispatchMode

_aten = torch.ops.aten
_HALF = (torch.float16, torch.bfloat16)
_TILE_ELEMENTS = 2**20
_CUBLAS_OVERRIDE = "NVIDIA_TF32_OVERRIDE"


@contextmanager
def without_tf32() -> Iterator[None]:
    """Run float32 matmuls at full precision, then restore the user's settings. Also works as a decorator."""
    with _keeping_matmul_settings():
        torch.set_float32_matmul_precision("highest")  # Sets each backend's `fp32_precision` too.
        yield


@contextmanager
def tf32_under_torchs_control() -> Iterator[None]:
    """Replace NVIDIA_TF32_OVERRIDE=1, which is read below torch, with the setting that `without_tf32` can lift."""
    if os.environ.get(_CUBLAS_OVERRIDE) != "1":
        yield
        return
    with _keeping_matmul_settings():
        torch.backends.cuda.matmul.allow_tf32 = True
        del os.environ[_CUBLAS_OVERRIDE]
        try:
            yield
        finally:
            os.environ[_CUBLAS_OVERRIDE] = "1"


@contextmanager
def in_float32(device: torch.device) -> Iterator[None]:
    """Run a half-precision network in float32, without gradients. Its weights are widened a tile at a time."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False), without_tf32(), _Widening():
        yield


@contextmanager
def _keeping_matmul_settings() -> Iterator[None]:
    """Restore torch's matmul precision on leaving: the older global setting, and each backend's newer one."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    with ExitStack() as stack:
        for backend in backends:
            stack.callback(_restore, backend, backend.fp32_precision)
        for backend in backends:  # The older one cannot be read while they disagree with it.
            backend.fp32_precision = "ieee"
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        yield


def _restore(backend: Any, precision: str) -> None:
    backend.fp32_precision = "none"  # It may have been inherited from `torch.backends.fp32_precision`.
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision


class _Widening(TorchDispatchMode):
    """Embeddings come out in float32, nothing is cast back, and a half-precision operand is widened to match."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _aten.embedding.default:
            return func(*args, **kwargs).float()
        dtypes = {each.dtype for each in args if isinstance(each, Tensor)}
        if torch.float32 not in dtypes:
            return func(*args, **kwargs)
        if func is CAST_OP and kwargs.get("dtype") in _HALF:
            return func(*args, **kwargs | {"dtype": torch.float32})
        if func.overloadpacket in (_aten.mm, _aten.bmm, _aten.addmm) and args[-1].dtype in _HALF:
            return _tiled_matmul(*args[-2:], *args[:-2], **kwargs)
        if not dtypes.isdisjoint(_HALF) and not func.overloadpacket.__name__.endswith("_"):
            args = [each.float() if isinstance(each, Tensor) and each.dtype in _HALF else each for each in args]
        return func(*args, **kwargs)


def _tiled_matmul(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, beta: float = 1, alpha: float = 1, out: Any = None
) -> Tensor:
    """Multiply by a half-precision [inputs, outputs] weight, upcasting it a tile at a time."""
    input, width = input.float(), max(_TILE_ELEMENTS // weight.shape[-2], 1)
    output = input.new_empty(*input.shape[:-1], weight.shape[-1]) if out is None else out
    for start in range(0, weight.shape[-1], width):
        output[..., start : start + width] = input @ weight[..., start : start + width].float() * alpha
    return output if bias is None else output.add_(bias, alpha=beta)
