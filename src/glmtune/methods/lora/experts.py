"""LoRA on routed experts, stored as peft's `target_parameters`.

peft's own layer builds every expert's adapted weights on each pass. Here the factors are parameters of the experts'
module, in peft's layout, and `ops.experts` applies them to each expert's tokens.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from glmtune.compat.peft import set_adapter_disabled
from glmtune.core.config.options import MethodOptions
from glmtune.core.errors import InputError
from glmtune.methods.adapter import FILE_PREFIX, Adapter
from glmtune.models.network import EXPERT_PROJECTIONS, Mixture, Network, Slot


class ExpertLora:
    """The experts' factors that a stored adapter has, or else those that --lora-experts asks for."""

    def __init__(self, options: MethodOptions, network: Network, start: Adapter | None) -> None:
        self._options, self._start = options, start
        if start:
            _check_leaves_routers(start, network)
        self._targets = [(mixture, names) for mixture in network.mixtures if (names := self._adapted(mixture))]
        self._slots: dict[str, Slot] = {}
        self.shapes: dict[str, torch.Size] = {}
        """By their names in the file."""

    def attach(self) -> None:
        """Add the factors, in float32 on the meta device. Call this after peft has frozen what is not its own."""
        for mixture, names in self._targets:
            module: Any = mixture.experts
            module.lora_scales = {}
            set_adapter_disabled(module, False)
            for index, name in enumerate(names):
                rank, alpha = (self._setting(kind, f"{mixture.path}.{name}") for kind in ("rank", "alpha"))
                module.lora_scales[name] = alpha / (math.sqrt(rank) if self._options.rslora else rank)
                (outputs, inputs), width = mixture.shapes[name], int(rank) * mixture.count
                # peft wraps the module once for each parameter, so the first is the innermost.
                path = FILE_PREFIX + mixture.path + ".base_layer" * (len(names) - 1 - index)
                for factor, shape in (("lora_A", (width, inputs)), ("lora_B", (outputs, width))):
                    weight = nn.Parameter(torch.empty(shape, dtype=torch.float32, device="meta"))
                    module.register_parameter(f"{name}_{factor}", weight)
                    self._slots[f"{path}.{factor}.weight"] = Slot(module, f"{name}_{factor}")
                    self.shapes[f"{path}.{factor}.weight"] = weight.shape

    def starting_weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        for name, slot in self._slots.items():
            if self._start:
                yield slot.tensor, self._start.tensors[name]
            elif ".lora_A." in name:
                yield slot.tensor, nn.init.kaiming_uniform_(torch.empty(self.shapes[name]), a=5**0.5)
            else:
                yield slot.tensor, torch.zeros(self.shapes[name])

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The live weights, by their names in the file."""
        return {name: slot.tensor for name, slot in self._slots.items()}

    @property
    def setting(self) -> list[str] | None:
        """peft's `target_parameters`."""
        if self._start:
            return self._start.config.get("target_parameters") or None
        tails = {f"{mixture.path.rpartition('.')[2]}.{name}" for mixture, names in self._targets for name in names}
        return sorted(tails) or None

    def _adapted(self, mixture: Mixture) -> list[str]:
        if not self._start:
            return list(EXPERT_PROJECTIONS) * self._options.lora_experts
        targets = self._start.config.get("target_parameters") or []
        if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
            raise InputError(
                f"{self._start.folder}: target_parameters is not a list of names.", "Copy the adapter again."
            )
        return [
            name for name in EXPERT_PROJECTIONS if any(f".{mixture.path}.{name}".endswith(f".{t}") for t in targets)
        ]

    def _setting(self, kind: str, path: str) -> float:
        """A parameter's rank or alpha, which a stored adapter may set by a pattern."""
        default = self._options.lora_rank if kind == "rank" else self._options.lora_alpha
        patterns = (self._start.config.get(f"{kind}_pattern") if self._start else None) or {}
        return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", path)), default)


def _check_leaves_routers(adapter: Adapter, network: Network) -> None:
    routers = {mixture.router for mixture in network.mixtures}
    for path, module in network.module.named_modules():
        if module in routers and f"{FILE_PREFIX}{path}.lora_A.weight" in adapter.tensors:
            raise InputError(
                f"{adapter.folder} adapts the router {path}, which glmtune cannot do.",
                "Merge the adapter into its model with peft, and use the result as --model.",
            )
