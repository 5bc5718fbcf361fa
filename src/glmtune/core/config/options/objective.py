"""Options for the losses of preferences, rewards and distillation."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from glmtune.core.config.options.base import PLAN, RECIPE, Options, flag, option
from glmtune.core.config.options.fields import Count, Fraction, Index, NonNegative, PathText, Positive, split_commas
from glmtune.core.reward_names import REWARD_CHOICES, parse_reward
from glmtune.core.tasks import PREFERENCE_TASKS

SAMPLING_DEFAULTS: dict[str, Any] = {"max_new_tokens": 256, "temperature": 1.0, "top_p": 1.0, "top_k": 0}
"""GRPO's values of the options that training shares with decoding. Under any other task they stay unset."""

_GRPO = ("grpo",)
_DEFAULT_BETAS = {"simpo": 2.0, "grpo": 0.0}


class ObjectiveOptions(Options):
    """preferences and rewards"""

    beta: NonNegative | None = option(
        RECIPE,
        None,
        "β of the loss (default: 0.1; 2 for simpo; 0 for grpo, where it weighs the KL term)",
        tasks=(*PREFERENCE_TASKS, "grpo"),
    )
    reference: PathText | None = option(
        RECIPE,
        None,
        "reference model or adapter (default: as in training, which takes its starting weights)",
        indirect=True,
        tasks=("dpo", "kto"),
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


def _rewards(value: Any) -> Any:
    values = value if isinstance(value, list | tuple) else [value]
    if any(map(callable, values)):
        raise ValueError("should name the function as FILE.py:NAME, so that other processes and later runs find it")
    return values


def _checked(text: str) -> str:
    return text if parse_reward(text).is_built_in else str(Path(text).expanduser()) if text[0] == "~" else text


def _weights(value: Any) -> Any:
    return split_commas([value] if isinstance(value, int | float) else value)


class RewardOptions(Options):
    """rewards"""

    reward: Annotated[list[Annotated[str, AfterValidator(_checked)]], BeforeValidator(_rewards)] = option(
        RECIPE, [], f"{REWARD_CHOICES}; repeatable, and summed", indirect=True, tasks=_GRPO
    )
    reward_weights: Annotated[list[float], BeforeValidator(_weights)] = option(
        RECIPE, [], "weight of each --reward, comma-separated (default: 1)", tasks=_GRPO
    )

    @model_validator(mode="after")
    def _a_weight_for_each(self) -> Self:
        weights, rewards = len(self.reward_weights), len(self.reward)
        if weights and weights != rewards:
            raise ValueError(f"--reward-weights has {weights} weights for {rewards} --reward: give one each")
        if weights and not any(self.reward_weights):
            raise ValueError("--reward-weights are all 0, so every reward would be: change one")
        if vars(self)["task"] == "grpo" and vars(self).get("metric"):
            raise ValueError("--metric does not go with --task grpo: give the function as a --reward")
        return self


class SamplingOptions(Options):
    """sampling for GRPO"""

    group_size: Count = option(RECIPE, 8, "replies sampled for each prompt", tasks=_GRPO)
    max_new_tokens: Count | None = option(RECIPE, None, "maximum tokens per reply (default: 256)", tasks=_GRPO)
    temperature: NonNegative | None = option(
        RECIPE, None, "temperature of sampling and of the loss (default: 1)", tasks=_GRPO
    )
    top_p: NonNegative | None = option(
        RECIPE, None, "probability mass for nucleus sampling (default: 1)", le=1, tasks=_GRPO
    )
    top_k: Index | None = option(RECIPE, None, "sample from the k likeliest tokens (default: 0, all)", tasks=_GRPO)

    @model_validator(mode="after")
    def _replies_can_differ(self) -> Self:
        if vars(self)["task"] != "grpo":
            return self
        if self.group_size < 2:
            raise ValueError("--group-size 1 leaves a reply nothing to be compared with: give 2 or more")
        for name, greedy in (("temperature", 0), ("top_p", 0), ("top_k", 1)):
            if getattr(self, name) == greedy:
                raise ValueError(f"{flag(name)} {greedy} makes all replies equal, so nothing is learnt: raise it")
        return self
