"""Where each of a network's tensors is in the publisher's files, worked out from transformers' conversion mapping.

Loading and saving both follow it, so a saved model has the names and the form of its base.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from glmtune.compat.transformers import conversion_steps, transposes_only_misfits
from glmtune.core.errors import InputError, first_few
from glmtune.models.hf.towers import is_inside
from glmtune.weights.files import SAME_MODEL
from glmtune.weights.joined import JoinedTensor, StoredTensor, split_into, transposed
from glmtune.weights.writing import DeferredTensor

# Old checkpoints hold these, and every model now computes them.
_COMPUTED = re.compile(r"inv_freq$|position_ids$|\.attn\.(masked_)?bias$")
_LAST_NUMBER = re.compile(r"(.*[._])(\d+)(\..*)")
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")
_LAYER = re.compile(r"(?:.*?\.)?layers\.(\d+)\.")
_PREDICTION_MODULE = re.compile(r"(^|\.)mtp[._]")
_STACKED = [("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]
_CONCATENATED = [("Concatenate", 0)]


@dataclass(frozen=True)
class Blueprint:
    """What a model's class says about its tensors, without the files."""

    shapes: Mapping[str, torch.Size]
    aliases: Mapping[str, str]
    """The further names of tied weights, each with the first."""
    decoder: str
    """The language model's path."""
    towers: Sequence[str]
    ignored: Sequence[str]
    """Patterns of stored tensors that transformers knows it does not use."""
    layers: int
    prediction_layers: int
    """How many multi-token-prediction layers follow the model's own."""
    rename: Callable[[str], tuple[str, Any, str | None]]


@dataclass(frozen=True)
class Source:
    """The stored tensors whose values, one after another, make one of the network's."""

    shape: torch.Size
    parts: Mapping[str, torch.Size]
    is_stack: bool = False
    is_transposed: bool = False

    def read(self, stored: Mapping[str, Tensor]) -> StoredTensor:
        parts = [stored[name] for name in self.parts]
        if self.is_transposed:
            return JoinedTensor(self.shape, parts[0].mT.unbind(), True) if len(self.shape) == 3 else parts[0].mT
        return JoinedTensor(self.shape, parts, self.is_stack) if self.is_stack or parts[1:] else parts[0]

    def to_files(self, tensor: DeferredTensor) -> dict[str, DeferredTensor]:
        if self.is_stack or len(self.parts) > 1:
            return dict(zip(self.parts, split_into(tensor, list(self.parts.values())), strict=True))
        return dict.fromkeys(self.parts, transposed(tensor) if self.is_transposed else tensor)


@dataclass(frozen=True)
class _Match:
    stored: str
    converter: Any
    pattern: str | None


class FileLayout:
    """Sorts a checkpoint's tensors into the network's, those that pass through to a saved model, and unused ones."""

    def __init__(self, blueprint: Blueprint, stored: Mapping[str, Tensor], folder: Path) -> None:
        """Only the shapes and dtypes of `stored` are read."""
        self._stored, self._folder = stored, folder
        self.sources: dict[str, Source] = {}
        self.needs_transformers = False
        """Whether some tensor takes a conversion other than renaming, stacking, concatenating or transposing."""
        matches: defaultdict[str, list[_Match]] = defaultdict(list)
        others: dict[str, str] = {}
        for name, (own, converter, pattern) in _renamed(blueprint, stored).items():
            if own in blueprint.shapes:
                matches[own].append(_Match(name, converter, pattern))
            elif not _COMPUTED.search(name):
                others[name] = own
        for own, found in matches.items():
            if source := self._source(own, blueprint.shapes[own], found):
                self.sources[own] = source
            else:
                self.needs_transformers = True
        for alias, first in blueprint.aliases.items():  # Either name of a tied weight may be the one that is stored.
            if first not in self.sources and alias in self.sources:
                self.sources[first] = self.sources.pop(alias)
        self.passed = _passing_through(blueprint, others)
        """Towers, multi-token-prediction layers, and whatever else transformers knows to skip."""
        self.unused = sorted(others.keys() - set(self.passed))

    def _source(self, own: str, shape: torch.Size, found: list[_Match]) -> Source | None:
        converter = found[0].converter
        steps = conversion_steps(converter) if converter else []
        is_joined = steps in _STACKED or steps == _CONCATENATED
        is_transposed = steps == [("Transpose", len(shape) - 2, len(shape) - 1)] and len(shape) <= 3
        if steps and not is_joined and not is_transposed:
            return None
        rivals = [match for match in found[1:] if not is_joined or not match.converter]
        if rivals:
            raise self._error(f"have {own} twice: as {found[0].stored} and as {rivals[0].stored}")
        if steps in _STACKED:
            return self._stack(shape, found)
        if is_joined:
            return self._concatenation(shape, found)
        name = found[0].stored
        if is_transposed and transposes_only_misfits(converter) and self._stored[name].shape == shape:
            is_transposed = False
        if is_transposed:
            self._check_shape(name, (*shape[:-2], shape[-1], shape[-2]))
        return Source(shape, {name: self._stored[name].shape}, is_transposed=is_transposed)

    def _stack(self, shape: torch.Size, found: list[_Match]) -> Source:
        patterns = found[0].converter.source_patterns
        numbered = [(_numbered(match.stored), match) for match in found]
        # The mapping spells a missing tensor's name, but a name that is there is more certain.
        ends = {pattern: pattern.rpartition("*")[2].replace("\\", "").rstrip("$") for pattern in patterns}
        ends |= {match.pattern: end for (_, _, end), match in numbered}
        start = numbered[0][0][0]
        names = [f"{start}{expert}{ends[pattern]}" for expert in range(shape[0]) for pattern in patterns]
        if missing := [name for name in names if name not in self._stored]:
            raise self._error(f"lack {first_few(missing)}")
        if extra := sorted({match.stored for match in found}.difference(names)):
            raise self._error(f"have {first_few(extra)}, beside the {shape[0]} experts that config.json gives")
        each = torch.Size([shape[1] // len(patterns), *shape[2:]])
        for name in names:
            self._check_shape(name, each)
        return Source(shape, dict.fromkeys(names, each), is_stack=True)

    def _concatenation(self, shape: torch.Size, found: list[_Match]) -> Source:
        patterns = found[0].converter.source_patterns
        if missing := [pattern for pattern in patterns if all(match.pattern != pattern for match in found)]:
            lacking = [pattern.replace("\\", "") for pattern in missing]
            raise self._error(f"have {found[0].stored}, but lack its layer's {first_few(lacking)}")
        found = sorted(found, key=lambda match: (patterns.index(match.pattern), _numbered(match.stored)[1]))
        parts = {match.stored: self._stored[match.stored].shape for match in found}
        for name, part in parts.items():
            self._check_shape(name, (part[0] if part else 1, *shape[1:]))
        if (rows := sum(part[0] for part in parts.values())) != shape[0]:
            raise self._error(f"have {rows} rows in {first_few(parts)}, but config.json implies {shape[0]}")
        return Source(shape, parts)

    def _check_shape(self, name: str, shape: Sequence[int]) -> None:
        tensor = self._stored[name]
        if tensor.shape != tuple(shape) or not tensor.dtype.is_floating_point:
            raise InputError(
                f"{self._folder}: {name} is {tensor.dtype} {list(tensor.shape)}, "
                f"but config.json implies floats of shape {list(shape)}.",
                SAME_MODEL,
            )

    def _error(self, fault: str) -> InputError:
        return InputError(f"{self._folder}: the weights {fault}.", SAME_MODEL)


def _renamed(blueprint: Blueprint, names: Collection[str]) -> dict[str, tuple[str, Any, str | None]]:
    """Rename each stored tensor. Experts that go into one stack differ only in their number, so one stands for all."""
    renamed = {}
    stacks: dict[str, tuple[str, Any, str | None]] = {}
    for name in sorted(names):  # Some renamings depend on the names before them.
        family = _EXPERT_NUMBER.sub("*", name)
        renamed[name] = found = stacks.get(family) or blueprint.rename(name)
        if "*" in (found[2] or ""):
            stacks[family] = found
    return renamed


def _numbered(name: str) -> tuple[str, int, str]:
    """Cut a name at its last number."""
    match = _LAST_NUMBER.fullmatch(name)
    return (match[1], int(match[2]), match[3]) if match else (name, 0, "")


def _passing_through(blueprint: Blueprint, others: Mapping[str, str]) -> list[str]:
    """`others` maps the stored names that the network has no place for to their renamed forms."""
    layers = {name: match for name in others if (match := _LAYER.match(name)) and int(match[1]) >= blueprint.layers}
    # A config may not count these layers. Each joins a token's embedding to the hidden state before it.
    predicting = {match[0] for name, match in layers.items() if name.startswith(("eh_proj", "enorm"), match.end())}
    last = blueprint.layers + blueprint.prediction_layers

    def passes(name: str, own: str) -> bool:
        if (layer := layers.get(name)) and (layer[0] in predicting or int(layer[1]) < last):
            return True
        if is_inside(own, blueprint.towers) or _PREDICTION_MODULE.search(name):
            return True
        return any(re.search(pattern, each) for pattern in blueprint.ignored for each in (name, own))

    return [name for name, own in others.items() if passes(name, own)]
