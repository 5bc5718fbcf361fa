"""Choose the method that the options ask for."""

from glmtune.core.config.options import MethodOptions
from glmtune.core.errors import InputError
from glmtune.methods.adapter import Adapter
from glmtune.methods.base import Method
from glmtune.methods.base_weights import Freeze, Full
from glmtune.methods.lora.method import Lora
from glmtune.methods.ptuning import PTuning
from glmtune.models.family import Family


def make_method(options: MethodOptions, family: Family, start: Adapter | None) -> Method:
    """`start` is a stored adapter to continue from, which must agree with `options`."""
    match options.method:
        case "lora":
            return Lora(options, family, start)
        case "ptuning":
            if obstacle := family.architecture.prefix_obstacle:
                raise InputError(
                    f"--method ptuning cannot tune this {family.architecture.name} model: {obstacle}.",
                    "Use --method lora.",
                )
            return PTuning(options, family.architecture.hidden_size, start)
        case "freeze":
            return Freeze(options.frozen_layers(family.architecture.layers), bool(options.trainable_layers))
        case "full":
            return Full()


def default_learning_rate(options: MethodOptions) -> float:
    if options.method == "ptuning" and options.prefix_projection:
        return 1e-3
    return {"lora": 2e-4, "ptuning": 2e-2, "freeze": 5e-5, "full": 2e-5}[options.method]
