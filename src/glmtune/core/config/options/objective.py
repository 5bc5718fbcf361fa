"""Options for the losses of preferences, rewards and distillation."""

from typing import Literal, Self

from pydantic import model_validator

from glmtune.core.config.options.base import PLAN, RECIPE, Options, option
from glmtune.core.config.options.fields import Fraction, NonNegative, PathText, Positive
from glmtune.core.tasks import PREFERENCE_TASKS

_DEFAULT_BETAS = {"simpo": 2.0, "grpo": 0.0}


class ObjectiveOptions(Options):
    """preferences and rewards"""

    beta: NonNegative | None = option(
        RECIPE,
        None,
        "β of the loss (default: 0.1; 2 for simpo; 0 for grpo, where it weighs the KL term)",
        tasks=(*PREFERENCE_TASKS, "grpo"),
    )
    simpo_gamma: NonNegative = option(RECIPE, 0.5, "SimPO's target margin γ", tasks=("simpo",))
    desirable_weight: Positive = option(RECIPE, 1.0, "KTO's weight of a desirable reply", tasks=("kto",))
    undesirable_weight: Positive = option(RECIPE, 1.0, "KTO's weight of an undesirable reply", tasks=("kto",))

    @property
    def settled_beta(self) -> float:
        return _DEFAULT_BETAS.get(vars(self)["task"], 0.1) if self.beta is None else self.beta

    @model_validator(mode="after")
    def _beta_lets_it_learn(self) -> Self:
        if self.beta == 0 and vars(self)["task"] in ("dpo", "simpo", "kto"):
            raise ValueError("--beta 0 makes the loss constant, so nothing would be learnt: raise it, or leave it out")
        return self


class DistillationOptions(Options):
    """distillation"""

    teacher: PathText | None = option(
        RECIPE, None, "hub name or folder of the teacher: a model or an adapter", indirect=True, tasks=("distill",)
    )
    teacher_quantize: Literal["int8", "int4", "nf4"] | None = option(
        RECIPE, None, "quantize the teacher's linear layers", tasks=("distill",)
    )
    stream_teacher: bool | None = option(
        PLAN, None, "fetch the teacher's layers as they are needed (default: as --stream-weights)", tasks=("distill",)
    )
    distill_temperature: Positive = option(
        RECIPE, 1.0, "divides both models' logits", tasks=("distill",), ge=0.01, le=100
    )
    cross_entropy_share: Fraction = option(
        RECIPE, 0.0, "share of the loss that is the cross-entropy of the data's own tokens", tasks=("distill",)
    )
