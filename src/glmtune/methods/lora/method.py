"""LoRA, DoRA and rsLoRA through peft, and in its file format."""

import copy
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from glmtune.core.config.options import MethodOptions
from glmtune.core.errors import InputError, first_line, nearest
from glmtune.core.system.extras import hidden
from glmtune.methods.adapter import FILE_PREFIX, ROWS_SUFFIX, Adapter
from glmtune.methods.base import Method
from glmtune.methods.lora.experts import ExpertLora
from glmtune.methods.lora.token_rows import TokenRows
from glmtune.methods.lora.whole_modules import starting_copies, whole_modules
from glmtune.models.family import Family
from glmtune.models.loading.loader import slots_of
from glmtune.models.loading.placement import Placement
from glmtune.models.network import EXPERT_PROJECTIONS, Network

# Settings of a stored adapter that are passed on. Others can import code, or change what the adapter means.
_HONOURED = {
    *("r", "lora_alpha", "lora_dropout", "use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
}
_DESCRIPTIVE = {
    *("peft_type", "peft_version", "task_type", "base_model_name_or_path", "revision", "inference_mode"),
    *("auto_mapping", "merge_weights"),
}


class Lora(Method):
    file_stem = "adapter_model"

    def __init__(self, options: MethodOptions, family: Family, start: Adapter | None) -> None:
        self._options = options
        self._family = family
        self._start = start

    @property
    def allows_half_precision_weights(self) -> bool:  # type: ignore[override]
        """Whether frozen weights may stay in 16 bits: not if the adapter has embedding LoRA or whole saved modules."""
        return not (self._other_tensors or self._new_modules)

    def needs_plain_layer(self, path: str) -> bool:
        own = (name for name in self._other_tensors if name.startswith(f"{FILE_PREFIX}{path}."))
        return path.endswith(self._new_modules) or any(not name.endswith(".bias") for name in own)

    @property
    def _new_modules(self) -> tuple[str, ...]:
        return () if self._start else tuple(self._options.modules_to_save)

    @cached_property
    def _other_tensors(self) -> list[str]:
        """What a stored adapter has beside updates of linear layers and token rows."""
        plain = (".lora_A.", ".lora_B.", ".lora_magnitude_vector", ROWS_SUFFIX)
        names = self._start.tensors if self._start else ()
        return [name for name in names if not any(part in name for part in plain)]

    def adapt(self, network: Network) -> None:
        from peft import LoraConfig, inject_adapter_in_model
        from peft.tuners.lora import LoraLayer

        settings = _stored_settings(self._start) if self._start else self._new_settings(network)
        settings["lora_dropout"] = self._options.lora_dropout
        tokens = [token for token in self._options.trainable_tokens if isinstance(token, int)]
        self._rows = TokenRows(self._family, network, tokens, self._start)
        self._experts = ExpertLora(self._options, network, self._start)
        if network.mixtures:
            settings["target_modules"] = _apart_from_experts(network, settings["target_modules"])
        try:
            with warnings.catch_warnings(), _without_bitsandbytes(), torch.device("meta"):
                warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right for each layer.
                warnings.filterwarnings("ignore", "You have passed exclude_modules")  # The network has no tower.
                warnings.filterwarnings("ignore", ".*`ensure_weight_tying` is not set")  # An export unties them.
                self._config = LoraConfig(task_type="CAUSAL_LM", **settings)
                if self._config.target_modules or not self._experts.setting:
                    inject_adapter_in_model(self._config, network.module)
        except (ValueError, TypeError, AttributeError, NotImplementedError, re.error) as error:
            if self._start is None:
                raise
            raise self._start.mismatch(first_line(error).rstrip(".")) from error
        for weight in network.module.parameters():
            if weight.requires_grad:
                weight.data = weight.data.float()
        for unreached in network.untrainable_weights():  # Another tool's adapter may cover an indexer.
            unreached.requires_grad_(False)
        gating = {inner for module in network.gating_modules() for inner in module.modules()}
        for layer in network.module.modules():
            if isinstance(layer, LoraLayer):
                # Autocast would only cast the float32 copy back, but it is off in a router.
                layer.cast_input_dtype_enabled = layer in gating
                for magnitude in layer.lora_magnitude_vector.values():
                    magnitude.get_lora_weight = _update_of  # type: ignore[assignment]
        # Now, because an engine replaces the weights, and peft would then hand out copies of them.
        is_stored = self._start and self._config.target_modules
        own = _adapter_tensors(network.module) if is_stored or self._new_modules else _new_tensors(network.module)
        self._slots = slots_of(network.module, own)
        copies = _copies_of_the_base(network.module, self._start) if self._start and is_stored else {}
        self._experts.attach()
        if self._start:
            self._copies = slots_of(network.module, copies)
            updates = {name: tensor for name, tensor in self._start.tensors.items() if name not in copies}
            shapes = (
                {name: tensor.shape for name, tensor in own.items()} | self._rows.stored_shapes | self._experts.shapes
            )
            replace(self._start, tensors=updates).check_tensors(shapes)
        self._rows.attach(network)

    def starting_weights(self, network: Network, placement: Placement) -> Iterator[tuple[Tensor, Tensor]]:
        yield from self._rows.starting_weights()
        yield from self._experts.starting_weights()
        if not self._start:
            yield from _new_weights(network.module, placement)
            yield from starting_copies(network, self._config.modules_to_save or (), placement)
            return
        for name, slot in self._copies.items():
            base = placement.deferred(slot.tensor).whole().float().cpu()
            if not torch.allclose(base, self._start.tensors[name].float(), rtol=1e-2, atol=1e-6):
                raise self._start.mismatch(f"the model has no place for {name}")
        for name, slot in self._slots.items():
            yield slot.tensor, self._start.tensors[name]

    def adapter_tensors(self, network: Network) -> dict[str, Tensor]:
        return {name: slot.tensor for name, slot in self._slots.items()} | self._rows.tensors | self._experts.tensors

    def save_settings(self, folder: Path) -> None:
        config = copy.copy(self._config)
        config.inference_mode, config.base_model_name_or_path = True, self._family.folder.name
        config.revision = self._family.folder.commit
        config.trainable_token_indices = self._rows.setting
        config.exclude_modules = self._family.state_dict_adapter.lora_exclusions(config.exclude_modules)  # type: ignore[assignment]
        config.target_parameters = self._experts.setting
        if isinstance(config.target_modules, set):
            config.target_modules = sorted(config.target_modules)
        config.save_pretrained(str(folder))

    def _new_settings(self, network: Network) -> dict[str, Any]:
        options = self._options
        return {
            "r": options.lora_rank,
            "lora_alpha": int(options.lora_alpha) if options.lora_alpha.is_integer() else options.lora_alpha,
            "use_dora": options.dora,
            "use_rslora": options.rslora,
            "target_modules": _targets(network, options.lora_targets),
            "modules_to_save": whole_modules(network, options.modules_to_save) or None,
        }


def _update_of(lora_A: Any, lora_B: Any, adapter_name: str | None = None) -> Tensor:
    """B @ A, for DoRA. peft passes an identity matrix through both, which takes 1 GiB on ChatGLM's widest layer."""
    return (lora_B.weight @ lora_A.weight).detach() if isinstance(lora_A, nn.Linear) else (lora_A @ lora_B).T


def _targets(network: Network, wanted: list[str]) -> list[str]:
    """Check --lora-targets and return peft's `target_modules`, which match the end of a module's path."""
    linear = network.linear_layers()
    short = sorted({name.rpartition(".")[2] for name in linear})
    if wanted in ([], ["all"], ["all-linear"]):
        wanted = short

    def matching(names: list[str]) -> list[str]:
        return [path for path in names if any(f".{path}".endswith(f".{name}") for name in wanted)]

    for name in wanted:
        if not any(f".{path}".endswith(f".{name}") for path in linear):
            if network.mixtures and name.rpartition(".")[2] in ("experts", *EXPERT_PROJECTIONS):
                raise InputError(
                    f"--lora-targets {name}: only the routed experts have that name.", "Use --lora-experts."
                )
            match = nearest(name, short)
            raise InputError(
                f"--lora-targets {name}: the model's layers have no such linear layer. They have {', '.join(short)}.",
                f"Did you mean {match}?" if match else "Choose among those.",
            )
    # A short name may also match something outside the layers, such as a vision tower.
    return (
        wanted
        if matching([name for name, _ in network.module.named_modules()]) == matching(linear)
        else matching(linear)
    )


def _apart_from_experts(network: Network, targets: list[str] | str) -> list[str]:
    """Name each target with its parent, since peft takes a bare `up_proj` or `gate` to mean experts or router."""
    linear = network.linear_layers()
    if isinstance(targets, str):
        every = [path for path, module in network.module.named_modules() if network.is_linear(module)]
        return linear if targets == "all-linear" else [path for path in every if re.fullmatch(targets, path)]
    named = set()
    for target in targets:
        if target in ("gate_proj", "up_proj", "down_proj", "gate", "w1", "w2", "w3"):
            paths = [path.split(".") for path in linear if path.endswith(f".{target}")]
            named |= {".".join(path[-2:]) for path in paths}
        else:
            named.add(target)
    return sorted(named)


def _stored_settings(adapter: Adapter) -> dict[str, Any]:
    from peft import LoraConfig

    defaults, known = asdict(LoraConfig()), _HONOURED | _DESCRIPTIVE | {"trainable_token_indices", "target_parameters"}
    if adapter.token_ids and all(".layers." in name or ".token_adapter." in name for name in adapter.tensors):
        known.add("ensure_weight_tying")  # All that it could tie is the token rows, which are tied anyway.
    for key, value in adapter.config.items():
        harmless = not value or value == defaults.get(key) or (key, value) == ("init_lora_weights", "gaussian")
        if key not in known and not harmless:
            raise InputError(
                f"{adapter.folder / 'adapter_config.json'} sets {key}, which glmtune cannot honour.",
                "Merge the adapter into its model with peft, and use the result as --model.",
            )
    settings = {key: value for key, value in adapter.config.items() if key in _HONOURED and value is not None}
    if paths := adapter.whole_modules:  # The peft that saved it may have matched more modules by the same names.
        settings["modules_to_save"] = list(dict.fromkeys([*settings["modules_to_save"], *paths]))
    return settings


def _adapter_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The adapter's live weights, by their names in peft's file."""
    from peft import get_peft_model_state_dict

    tensors = get_peft_model_state_dict(module, module.state_dict(keep_vars=True), save_embedding_layers=False)
    return {FILE_PREFIX + name: tensor for name, tensor in tensors.items()}


def _new_tensors(module: nn.Module) -> dict[str, Tensor]:
    """`_adapter_tensors` for a new adapter, in linear time: peft's own grows with the square of the layers."""
    named = ((name, weight) for name, weight in module.named_parameters() if ".lora_" in name)
    return {FILE_PREFIX + re.sub(r"(?<=vector)\.default\.weight|\.default\b", "", name): each for name, each in named}


def _new_weights(module: nn.Module, placement: Placement) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair each new LoRA weight with the initial value that peft would give it."""
    from peft.tuners.lora import LoraLayer

    layers: list[Any] = [layer for layer in module.modules() if isinstance(layer, LoraLayer)]
    for layer in layers:
        down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        yield down, nn.init.kaiming_uniform_(torch.empty(*placement.whole_shape(down)), a=5**0.5)
        yield up, torch.zeros(*placement.whole_shape(up))
        if layer.use_dora["default"]:
            base = placement.deferred(layer.base_layer.weight).whole()
            yield (
                layer.lora_magnitude_vector["default"].weight,
                torch.linalg.norm(base, dim=int(not layer.fan_in_fan_out)),
            )


def _copies_of_the_base(module: nn.Module, adapter: Adapter) -> dict[str, Tensor]:
    """The base weights that peft stored beside the update of a head or embedding, perhaps in another dtype."""
    own, updates = module.state_dict(keep_vars=True), _adapter_tensors(module)
    return {
        name: weight
        for name, tensor in adapter.tensors.items()
        if ".base_layer." in name
        and name not in updates
        and (weight := own.get(name.removeprefix(FILE_PREFIX).replace(".token_adapter.base_layer", ""))) is not None
        and weight.shape == tensor.shape
    }


@contextmanager
def _without_bitsandbytes() -> Iterator[None]:
    """Hide bitsandbytes from peft, whose import of it takes a second and 45 MiB, and may fetch code from the hub."""
    from peft import import_utils

    checks = import_utils.is_bnb_available, import_utils.is_bnb_4bit_available
    try:
        with hidden("bitsandbytes"):
            for check in checks:
                check.cache_clear()
            yield
    finally:
        for check in checks:
            check.cache_clear()
