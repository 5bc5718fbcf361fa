"""Options for GRPO: its rewards, and how it samples."""

import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from glmtune.core.config.options.base import RECIPE, Options, flag, option
from glmtune.core.config.options.fields import Count, Index, NonNegative, split_commas
from glmtune.core.config.user_code import absolute_reference, split_reference
from glmtune.core.errors import nearest

BUILT_IN_REWARDS = ("exact_match", "number", "pattern", "json", "tool_call")
SAMPLING_DEFAULTS: dict[str, Any] = {"max_new_tokens": 256, "temperature": 1.0, "top_p": 1.0, "top_k": 0}
"""GRPO's values of the options that training shares with decoding. Under any other task they stay unset."""

_GRPO = ("grpo",)
REWARD_CHOICES = "FILE.py:NAME, exact_match, number, pattern=REGEX, json, json=SCHEMA.json or tool_call"


class RewardSpec(NamedTuple):
    name: str
    argument: str = ""
    """A built-in reward's pattern or schema file."""
    is_built_in: bool = True


def parse_reward(text: str) -> RewardSpec:
    """Parse one `--reward`. Raises `ValueError`, worded for an option's error."""
    word, _, argument = text.partition("=")
    if (name := word.replace("-", "_")) not in BUILT_IN_REWARDS:
        try:
            return RewardSpec(split_reference(text)[1], is_built_in=False)
        except ValueError:
            match = None if ".py" in text else nearest(name, BUILT_IN_REWARDS)
            raise ValueError(f"should be {REWARD_CHOICES}" + f"; {match} is the closest" * bool(match)) from None
    if argument and name not in ("pattern", "json"):
        raise ValueError(f"should be just {name}; --response-column names the column of the answers")
    if name == "pattern" and not argument:
        raise ValueError("should give its regular expression, as in pattern=^yes$")
    try:
        re.compile(argument if name == "pattern" else "")
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"has no valid regular expression ({error})") from None
    return RewardSpec(name, argument)


def absolute_reward(text: str) -> str:
    """The reward with any file that it names made absolute, for run.yaml."""
    spec = parse_reward(text)
    if not spec.is_built_in:
        return absolute_reference(text)
    return f"json={Path(spec.argument).absolute()}" if spec.name == "json" and spec.argument else text


def reward_identity(texts: list[str]) -> str | None:
    """What a resumed run must keep of its rewards. Their files may move, and may be mended."""
    specs = map(parse_reward, texts)
    return ", ".join(f"pattern={each.argument}" if each.name == "pattern" else each.name for each in specs) or None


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
