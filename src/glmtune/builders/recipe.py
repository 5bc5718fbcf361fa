"""Resolve every training option that was left to a default, the model or the adapter."""

import json
import logging
from typing import Any

from glmtune.builders.chat_templates import default_system
from glmtune.builders.setup import ModelSetup, Setup
from glmtune.builders.trainable_tokens import given_tokens
from glmtune.core.config.options import TrainOptions, flag
from glmtune.core.config.options.objective import SAMPLING_DEFAULTS
from glmtune.core.errors import InputError, first_few
from glmtune.core.system.extras import bitsandbytes
from glmtune.core.tasks import PREFERENCE_TASKS
from glmtune.methods.adapter import Adapter
from glmtune.methods.registry import default_learning_rate
from glmtune.training.schedule import DEFAULT_WARMUP_RATIO, default_epochs

log = logging.getLogger(__name__)

_ROUTER_SETTINGS = ("router_aux_loss_coef", "output_router_logits")


def resolve_recipe(options: TrainOptions, setup: Setup) -> TrainOptions:
    framing = {
        "template": setup.template.name,
        "system": setup.system or ("" if default_system(setup.template.name) else None),  # None would be that default.
        "prompt_prefix": setup.prompt_prefix,
        "mask_token": setup.template.mask_token,
    }
    if options.optimizer == "adamw-8bit":
        bitsandbytes()  # Import early: it may be missing, and the plan must count its memory.
    return resolve_method(options, setup).model_copy(update=framing)


def resolve_method(options: TrainOptions, setup: ModelSetup) -> TrainOptions:
    """Resolve the options that need no tokenizer."""
    if setup.adapter:
        options = options.model_copy(update=_from_adapter(options, setup, setup.adapter))
    _warn_of_unused(options)
    if setup.quantization and options.method in ("full", "freeze"):
        is_stored = setup.family.architecture.stored_quantization
        plain = "model, which glmtune export can write from this one" if is_stored else "model without --quantize"
        raise InputError(
            f"--method {options.method} trains the model's weights, and these are quantized to {setup.quantization}.",
            f"Use --method lora or ptuning, or a full-precision {plain}.",
        )
    if options.method == "lora" and options.lora_experts:
        _check_can_adapt_experts(options, setup)
    _check_router_loss(options, setup)
    if setup.family.architecture.has_dropout and not options.model_dropout:
        log.info("The dropout in the model's config is off. --model-dropout turns it on.")
    settled: dict[str, Any] = {
        "model": setup.family.folder.name,
        "quantize": setup.quantization,
        "max_length": setup.max_length,
        "lora_targets": _network_names(options.lora_targets, setup),
        "modules_to_save": _network_names(options.modules_to_save, setup),
        "trainable_tokens": given_tokens(options, setup),
    }
    if options.learning_rate is None:
        settled["learning_rate"] = round(default_learning_rate(options) * _rate_factor(options), 12)
    if options.task in options.spec("beta").tasks:
        settled["beta"] = options.settled_beta
    if options.task == "grpo":
        settled |= {name: value for name, value in SAMPLING_DEFAULTS.items() if getattr(options, name) is None}
    if options.epochs is None and options.max_steps is None:
        settled["epochs"] = default_epochs(options)
    if options.warmup_ratio is None and options.warmup_steps is None:
        settled["warmup_ratio"] = DEFAULT_WARMUP_RATIO
    if options.method == "freeze" and not options.trainable_layers:
        settled["freeze_layers"] = _frozen_layers(options, setup.family.architecture.layers)
    return options.model_copy(update=settled)


def _rate_factor(options: TrainOptions) -> float:
    """Preferences and rewards need smaller steps than supervised training, which ORPO partly is."""
    if options.task == "orpo":
        return 0.25
    if options.task == "grpo":
        return 0.1 if options.method in ("full", "freeze") else 0.25
    if options.task in PREFERENCE_TASKS:
        return 0.05 if options.method in ("full", "freeze") else 0.1
    return 1.0


def _network_names(targets: list[str], setup: ModelSetup) -> list[str]:
    return sorted(
        {name for target in targets for name in setup.family.state_dict_adapter.lora_aliases.get(target, (target,))}
    )


def _from_adapter(options: TrainOptions, setup: ModelSetup, adapter: Adapter) -> dict[str, Any]:
    for name, stored in adapter.options.items():
        given = getattr(options, name)
        if (
            name in options.model_fields_set
            and (_network_names(given, setup) if isinstance(given, list) else given) != stored
        ):
            raise InputError(
                f"{flag(name)} is {given}, but the adapter {adapter.folder} has {stored}.",
                f"Leave {flag(name)} out to continue training it, or leave --adapter out to start a new one.",
            )
    wanted, paths = tuple(_network_names(options.modules_to_save, setup)), adapter.whole_modules
    is_missing = any(not any(path.endswith(name) for path in paths) for name in wanted)
    if wanted and (is_missing or not all(path.endswith(wanted) for path in paths)):
        own = first_few(paths) or "none"
        raise InputError(
            f"--modules-to-save is {','.join(wanted)}, but the adapter {adapter.folder} has {own}.",
            "Leave --modules-to-save out to continue training it, or leave --adapter out to start a new one.",
        )
    return adapter.options


def _check_can_adapt_experts(options: TrainOptions, setup: ModelSetup) -> None:
    if not setup.family.architecture.experts:
        raise InputError(f"--lora-experts: {setup.family.folder.name} has no routed experts.", "Leave it out.")
    for name in ("dora", "lora_dropout"):
        if getattr(options, name):
            raise InputError(
                f"{flag(name)} does not go with --lora-experts: peft could not load the adapter.", "Leave one out."
            )


def _check_router_loss(options: TrainOptions, setup: ModelSetup) -> None:
    folder = setup.family.folder
    if not setup.family.architecture.experts:
        if options.router_loss:
            raise InputError(f"--router-loss: {folder.name} has no routed experts.", "Leave it out.")
        return
    nested = folder.config.get("text_config")
    config = folder.config | (nested if isinstance(nested, dict) else {})
    if found := [f"{name} {json.dumps(config[name])}" for name in _ROUTER_SETTINGS if config.get(name)]:
        log.info(
            "The model's config has %s, which training does not apply. The balancing loss follows --router-loss, "
            "which is %g.",
            *(" and ".join(found), options.router_loss),
        )


def _frozen_layers(options: TrainOptions, layers: int) -> int:
    if (wanted := options.frozen_layers(layers)) >= layers:
        raise InputError(f"--freeze-layers {wanted} leaves none of the {layers} layers to train.", "Lower it.")
    return wanted


def _warn_of_unused(options: TrainOptions) -> None:
    for name, field in TrainOptions.model_fields.items():
        method = options.spec(name).method
        if method not in (None, options.method) and getattr(options, name) != field.default:
            log.warning("%s is for --method %s, so it has no effect on %s.", flag(name), method, options.method)
