"""The mapping between the tensors of a network and those of its family's files."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from glmtune.models.network import Network
from glmtune.weights.files import NamedTensors
from glmtune.weights.writing import DeferredTensor

StateDict = Mapping[str, DeferredTensor]
PeftLora = tuple[dict[str, Any], dict[str, Tensor]]
"""A LoRA adapter's config and tensors."""


class StateDictAdapter:
    """Renames, splits or joins lazy tensors without reading them. This base class changes nothing."""

    lora_prefix = "base_model.model."
    """What peft puts before a layer's path when it adapts the model's own code."""
    lora_aliases: Mapping[str, tuple[str, ...]] = {}
    """The network's names for the linear layers that were published under another."""

    def from_files(self, tensors: Mapping[str, Tensor]) -> NamedTensors:
        """Yield the network's tensors, given memory-mapped ones by their stored names."""
        yield from tensors.items()

    def to_files(self, network: Network, tensors: StateDict) -> StateDict:
        """Return the tensors to store, given the network's."""
        return tensors

    def extra_tensors(self, tensors: StateDict, dtype: torch.dtype) -> StateDict:
        """Return what other programs expect in an export, although the network has no place for it."""
        return {}

    def passed_through(self) -> list[str]:
        """Return the names of the stored tensors that the network is without, such as a tower's or an MTP layer's."""
        return []

    def lora_from_files(self, config: dict[str, Any], tensors: dict[str, Tensor]) -> PeftLora:
        """Translate a stored LoRA adapter to the network's names."""
        return config, tensors

    def lora_exclusions(self, excluded: Collection[str] | None) -> Collection[str] | None:
        """Extend peft's `exclude_modules` by the published model's modules that the network is without."""
        return excluded

    def stored_layers(self, paths: Iterable[str]) -> dict[str, list[str]]:
        """Map the stored path of each of these linear layers to all the network's layers that it fuses."""
        return {path: [path] for path in paths}
