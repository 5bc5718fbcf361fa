"""AdamW. Its state is allocated at the start, so that the first step needs what every later one does."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Set
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from glmtune.core.config.options import MethodOptions, RecipeOptions
from glmtune.core.errors import InputError
from glmtune.core.system.extras import bitsandbytes
from glmtune.models.loading.placement import Placement
from glmtune.weights.files import find_weight_files, read_tensors
from glmtune.weights.mapped import copy_by_tiles
from glmtune.weights.writing import DeferredTensor

log = logging.getLogger(__name__)

MOMENTS = ("exp_avg", "exp_avg_sq")
_VALUES, _SCALES = ("state1", "state2"), ("absmax1", "absmax2")
_BLOCK = 256
_SMALLEST_IN_8_BITS = 4096
# On a CPU, bitsandbytes makes five float copies of whatever it is given.
_SLICE = {"cpu": 2**19, "cuda": 2**30}


class AdamW:
    """AdamW over this process's part of each weight, with its state in 32 or 8 bits."""

    def __init__(
        self,
        weights: Mapping[str, nn.Parameter],
        recipe: RecipeOptions,
        placement: Placement,
        embeddings: Set[Tensor] = frozenset(),
    ) -> None:
        """The state of `embeddings` is always in 32 bits, as bitsandbytes advises: their gradients are very uneven."""
        self._weights, self._recipe, self._placement = weights, recipe, placement
        self._groups = weight_groups(weights, recipe, placement)
        self.states = {
            name: _new_state(placement.local(weight), _in_8_bits(weight, recipe, embeddings))
            for name, weight in weights.items()
        }

    @staticmethod
    def state_bytes(weights: Iterable[Tensor], recipe: RecipeOptions, embeddings: Set[Tensor] = frozenset()) -> int:
        sizes = [(weight.numel(), _in_8_bits(weight, recipe, embeddings)) for weight in weights]
        return sum(4 + (2 * (n + 4 * -(-n // _BLOCK)) if in_8_bits else 8 * n) for n, in_8_bits in sizes)

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        local = self._placement.local
        for weights, decay, ratio in self._groups:
            group = [
                (local(weight), local(weight.grad), self.states[name])
                for name, weight in weights.items()
                if weight.grad is not None
            ]
            self._step_fused([entry for entry in group if "exp_avg" in entry[2]], learning_rate * ratio, decay)
            for weight, gradient, state in group:
                if "exp_avg" not in state:
                    self._step_8_bit(weight, gradient, state, learning_rate * ratio, decay)

    def save(self, folder: Path) -> None:
        tensors = {
            f"{name}/{key}": self._placement.deferred(self._weights[name], own)
            if key in MOMENTS
            else DeferredTensor.of(own)
            for name, state in self.states.items()
            for key, own in state.items()
        }
        self._placement.write(tensors, folder, "optimizer")

    def load(self, folder: Path) -> None:
        for name, key, tensor in stored_states(folder, self._weights, self._placement):
            if key in (*_VALUES, *_SCALES) and key not in self.states[name] and self._recipe.optimizer == "adamw-8bit":
                log.info("The checkpoint has the optimizer's state of %s in 8 bits, so this run keeps it so.", name)
                step = self.states.pop(name)["step"].cpu()
                self.states[name] = _new_state(self._placement.local(self._weights[name]), True) | {"step": step}
            own = self.states[name].get(key)
            if own is None or (key not in MOMENTS and own.shape != tensor.shape):
                raise _mismatch(folder, name)
            if key in MOMENTS:
                self._placement.put(self._weights[name], tensor, own)
            else:
                copy_by_tiles(own, tensor)

    def _step_fused(self, group: list[tuple[Tensor, Tensor, dict[str, Tensor]]], rate: float, decay: float) -> None:
        recipe = self._recipe
        adamw(
            [weight for weight, _, _ in group],
            [gradient for _, gradient, _ in group],
            [state["exp_avg"] for _, _, state in group],
            [state["exp_avg_sq"] for _, _, state in group],
            [],
            [state["step"] for _, _, state in group],
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=recipe.adam_beta1,
            beta2=recipe.adam_beta2,
            eps=recipe.adam_epsilon,
            lr=rate,
            weight_decay=decay,
        )

    def _step_8_bit(
        self, weight: Tensor, gradient: Tensor, state: dict[str, Tensor], rate: float, decay: float
    ) -> None:
        recipe, size, step = self._recipe, _SLICE[weight.device.type], int(state["step"].add_(1))
        flat = [tensor.view(-1).split(size) for tensor in (gradient, weight, state["state1"], state["state2"])]
        scales = [state[key].split(size // _BLOCK) for key in _SCALES]
        settings = recipe.adam_beta1, recipe.adam_beta2, 0.0, 0.0, recipe.adam_epsilon, step, rate
        for *parts, absmax1, absmax2 in zip(*flat, *scales, strict=True):
            bitsandbytes().optimizer_update_8bit_blockwise(
                "adam", *parts, *settings, *self._code_books, absmax1, absmax2, weight_decay=decay
            )

    @cached_property
    def _code_books(self) -> list[Tensor]:
        device = next(iter(self._weights.values())).device
        return [bitsandbytes().create_dynamic_map(signed=signed).to(device) for signed in (True, False)]


def weight_groups(
    weights: Mapping[str, nn.Parameter], recipe: RecipeOptions, placement: Placement
) -> list[tuple[dict[str, nn.Parameter], float, float]]:
    """The matrices and then the other weights, each group with its weight decay and its multiple of the rate."""
    ratio = recipe.lora_plus_ratio if isinstance(recipe, MethodOptions) else 1.0
    groups: dict[tuple[bool, float], dict[str, nn.Parameter]] = {}
    for name, weight in weights.items():
        is_vector = len(placement.whole_shape(weight)) < 2
        is_faster = "lora_B" in name or "lora_magnitude_vector" in name
        groups.setdefault((is_vector, ratio if is_faster else 1.0), {})[name] = weight
    return [(groups[key], 0.0 if key[0] else recipe.weight_decay, key[1]) for key in sorted(groups)]


def stored_states(
    folder: Path, weights: Mapping[str, Tensor], placement: Placement
) -> Iterator[tuple[str, str, Tensor]]:
    """Yield a checkpoint's (weight name, state key, whole tensor). A weight without gradients may have none."""
    for stored, tensor in read_tensors(find_weight_files(folder, ("optimizer.safetensors",))):
        name, _, key = stored.rpartition("/")
        if name not in weights and (key == "step" or not tensor.any()):
            continue  # Earlier releases kept a state for a vision tower, which never had a gradient.
        if name not in weights or (key in MOMENTS and tensor.shape != tuple(placement.whole_shape(weights[name]))):
            raise _mismatch(folder, name)
        yield name, key, tensor


def _mismatch(folder: Path, name: str) -> InputError:
    return InputError(f"{folder}: the optimizer's state does not match the weights, at {name}.")


def _new_state(weight: Tensor, in_8_bits: bool) -> dict[str, Tensor]:
    if not in_8_bits:
        moments = {key: torch.zeros_like(weight) for key in MOMENTS}
        return {"step": torch.zeros((), device=weight.device), **moments}
    values = {key: weight.new_zeros(weight.numel(), dtype=torch.uint8) for key in _VALUES}
    scales = {key: weight.new_zeros(-(-weight.numel() // _BLOCK)) for key in _SCALES}
    return {"step": torch.zeros(()), **values, **scales}


def _in_8_bits(weight: Tensor, recipe: RecipeOptions, embeddings: Set[Tensor]) -> bool:
    return recipe.optimizer == "adamw-8bit" and weight.numel() >= _SMALLEST_IN_8_BITS and weight not in embeddings
