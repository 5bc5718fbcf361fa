"""Options for the losses of preferences, rewards and distillation."""

from glmtune.core.config.options.base import RECIPE, Options, option
from glmtune.core.config.options.fields import NonNegative, Positive
from glmtune.core.tasks import PREFERENCE_TASKS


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
