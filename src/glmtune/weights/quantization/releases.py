"""Models that were published quantized: what their config.json says, and which stored tensors belong together."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from glmtune.core.errors import InputError
from glmtune.weights.files import SAME_MODEL
from glmtune.weights.quantization.small_floats import Float8, MicroscaledFloat4, SmallFloats
from glmtune.weights.quantization.tensor import Blocks, QuantizedTensor

RELEASE_FORMATS = ("fp8", "mxfp4")
_OTHER_MODEL = "Use its full-precision version, with --quantize to save memory. FP8 and MXFP4 releases load too."
_ACTIVATION_SCALES = (".input_scale", "activation_scale")


class Release(ABC):
    """One format of quantized checkpoints."""

    name: str
    codec: SmallFloats

    def __init__(self, path: Path, skipped: object) -> None:
        """`path` is that of config.json, and `skipped` its list of the modules that are not quantized."""
        self._path = path
        if not isinstance(skipped, list) or not all(isinstance(each, str) for each in skipped):
            raise InputError(f"{path}: quantization_config's skipped modules are not a list of names.", SAME_MODEL)
        self._names = {_without_wrapper(each) for each in skipped}
        try:
            self._patterns = [
                re.compile(each[3:] if each.startswith("re:") else rf"(.*\.)?{_wildcards(each)}(\.|$)")
                for each in self._names
                if each.startswith("re:") or "*" in each
            ]
        except re.error as error:
            raise InputError(f"{path}: quantization_config has a bad pattern: {error}.", SAME_MODEL) from error

    def quantizes(self, name: str, is_experts: bool) -> bool:
        """Whether config.json has this weight of a linear layer, or of experts, quantized."""
        path = _without_wrapper(name.removesuffix(".weight"))
        parts = path.split(".")
        runs = {".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end)}
        return runs.isdisjoint(self._names) and not any(pattern.match(path) for pattern in self._patterns)

    @abstractmethod
    def joined(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The tensors of the full-precision checkpoint, given those of all the files. Reads nothing."""

    def _misfit(self, problem: str) -> InputError:
        return InputError(f"{self._path.parent}: {problem}.", SAME_MODEL)


class Fp8Release(Release):
    """E4M3 matrices, with a scale for each block, for each output or for the whole matrix."""

    name = "fp8"

    def __init__(self, path: Path, skipped: object, block_rows: int | None, block_columns: int | None) -> None:
        """A size of None means the whole side."""
        super().__init__(path, skipped)
        self.codec, self._block_rows = Float8(block_columns), block_rows

    def joined(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        tensors = {name: tensor for name, tensor in stored.items() if not name.endswith(_ACTIVATION_SCALES)}
        for name, values in stored.items():
            scales = next((each for each in (f"{name}_scale_inv", f"{name}_scale") if each in stored), None)
            if values.dtype == torch.float8_e4m3fn and values.ndim in (2, 3) and scales:
                tensors[name] = self._join(values, tensors.pop(scales), scales)
            elif f"{name}_scale_inv" in stored:
                raise self._misfit(f"{name} has scales, and is {values.dtype} {list(values.shape)}, not E4M3 matrices")
        for name, tensor in tensors.items():
            if tensor.is_floating_point() and tensor.itemsize == 1:
                raise self._misfit(f"{name} is {tensor.dtype}, and the weights lack {name}_scale_inv")
        return tensors

    def _join(self, values: Tensor, scales: Tensor, name: str) -> Tensor:
        *stack, rows, columns = values.shape
        block = self._block_rows or rows, self.codec.block or columns
        grid = [*stack, -(-rows // block[0]), -(-columns // block[1])]
        fits = [size for size in scales.shape if size != 1] == [size for size in grid if size != 1]
        if not fits or (scales.ndim == len(grid) and list(scales.shape) != grid) or not _are_scales(scales):
            raise self._misfit(
                f"{name} is {scales.dtype} {list(scales.shape)}, but blocks of {block} need floats of shape {grid}"
            )
        return QuantizedTensor(Blocks(self.codec, values.view(torch.int8), scales.view(grid), columns, block[0]))


class Mxfp4Release(Release):
    """gpt-oss's experts: `x_blocks` and `x_scales` hold `x`, with its last two dimensions swapped."""

    name = "mxfp4"
    codec: MicroscaledFloat4 = MicroscaledFloat4()

    def quantizes(self, name: str, is_experts: bool) -> bool:
        return is_experts and super().quantizes(name, is_experts)

    def joined(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        tensors, width = dict(stored), self.codec.block // 2
        for name in [each.removesuffix("_blocks") for each in stored if each.endswith("_blocks")]:
            values, scales = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales", None)
            if scales is None:
                raise self._misfit(f"the weights lack {name}_scales")
            are_bytes = values.dtype == torch.uint8 and scales.itemsize == 1 and _are_scales(scales)
            if not are_bytes or scales.ndim != 3 or values.shape != (*scales.shape, width):
                raise self._misfit(
                    f"{name}_blocks is {values.dtype} {list(values.shape)} with {scales.dtype} {list(scales.shape)} "
                    f"scales, but MXFP4 has {width} bytes and a byte of scale in each block"
                )
            values = values.flatten(2)
            blocks = Blocks(self.codec, values, scales.view(torch.uint8), 2 * values.shape[2], 1)
            tensors[name] = QuantizedTensor(blocks, transposed=True)
        return tensors


def read_release(config: Mapping[str, Any], path: Path) -> Release | None:
    """The format that a config.json names, or None for plain weights. Refuses one that cannot be read."""
    text = config.get("text_config")
    settings = config.get("quantization_config") or (isinstance(text, dict) and text.get("quantization_config"))
    if not settings:
        return None
    if not isinstance(settings, dict):
        raise InputError(f"{path}: quantization_config is not an object.", SAME_MODEL)
    method = settings.get("quant_method")
    skipped = settings.get("modules_to_not_convert") or settings.get("ignored_layers") or settings.get("ignore") or []
    if method == "mxfp4":
        return Mxfp4Release(path, skipped)
    if method == "fp8" and (settings.get("fmt") or "e4m3", settings.get("expert_dtype") or "fp8") == ("e4m3", "fp8"):
        return Fp8Release(path, skipped, *_block(settings.get("weight_block_size", [128, 128]), path))
    if method == "compressed-tensors" and (weights := _fp8_weights(settings)):
        if weights["strategy"] == "block":
            return Fp8Release(path, skipped, *_block(weights.get("block_structure"), path))
        return Fp8Release(path, skipped, 1 if weights["strategy"] == "channel" else None, None)
    raise InputError(
        f"{path} describes a quantized model, in {_described(settings)}, which glmtune cannot read.", _OTHER_MODEL
    )


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config.json of the same model with dequantized weights."""
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    if isinstance(plain.get("text_config"), dict):
        plain["text_config"] = without_quantization(plain["text_config"])
    return plain


def _block(size: object, path: Path) -> tuple[int | None, int | None]:
    match size:
        case None:
            return None, None
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise InputError(f"{path}: the block size in quantization_config is {size}, not two positive numbers.", SAME_MODEL)


def _fp8_weights(settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """How compressed-tensors quantized the weights, if all are in plain FP8 in one way."""
    groups = settings.get("config_groups")
    if not isinstance(groups, dict) or settings.get("format") != "float-quantized" or settings.get("transform_config"):
        return None
    kinds: list[Any] = [group.get("weights") if isinstance(group, dict) else None for group in groups.values()]
    match kinds:
        case [{"type": "float", "num_bits": 8, "strategy": "channel" | "tensor" | "block"} as first, *others]:
            return dict(first) if first.get("symmetric", True) and all(each == first for each in others) else None
    return None


def _described(settings: Mapping[str, Any]) -> str:
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = settings.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else "an unnamed format")
    kinds = [str(settings[key]) for key in ("quant_algo", "format", "fmt", "expert_dtype") if settings.get(key)]
    return f"{method} ({', '.join(kinds)})" if kinds else str(method)


def _are_scales(tensor: Tensor) -> bool:
    """Floats, or E8M0's exponents, which some releases store as plain bytes."""
    is_wide = tensor.is_floating_point() and tensor.itemsize > 1
    return is_wide or str(tensor.dtype) in ("torch.uint8", "torch.float8_e8m0fnu")


def _without_wrapper(path: str) -> str:
    """Releases with a vision tower name the language model's modules with or without this."""
    return path.replace("language_model.", "")


def _wildcards(pattern: str) -> str:
    """Lists of modules write "anything" as a regular expression does, or as a shell does."""
    return re.sub(r"\.?\*", ".*", pattern)
