"""The reward of a reply: the weighted sum of every `--reward` that applies to it."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from glmtune.core.reward_names import parse_reward
from glmtune.rewards.built_in import BuiltInReward, built_in_reward
from glmtune.rewards.records import Completion
from glmtune.rewards.user_reward import RewardError, UserReward


class Score(NamedTuple):
    total: float | None
    """None if no reward applies."""
    parts: tuple[float | None, ...]
    """Each reward's own value, before its weight."""


class Rewards:
    def __init__(self, given: Sequence[str], weights: Sequence[float]) -> None:
        """Load the rewards, which runs the user's files."""
        specs = list(map(parse_reward, given))
        plain = [spec.name for spec in specs]
        self.names = [
            name if plain.count(name) == 1 else f"{name}_{plain[: at + 1].count(name)}" for at, name in enumerate(plain)
        ]
        self._functions = [
            built_in_reward(spec.name, spec.argument) if spec.is_built_in else UserReward(text, spec.name)
            for spec, text in zip(specs, given, strict=True)
        ]
        self._weights = list(weights) or [1.0] * len(specs)

    @property
    def built_in(self) -> list[BuiltInReward]:
        return [each for each in self._functions if isinstance(each, BuiltInReward)]

    def use_columns(self, columns: Collection[str], data_name: str) -> None:
        """Note a data set's columns. It is refused if it lacks one that a function requires."""
        for function in self._functions:
            if isinstance(function, UserReward):
                function.use_columns(columns, data_name)

    def __call__(self, completions: Sequence[Completion]) -> list[Score]:
        """Raises `RewardError`."""
        if not completions:
            return []
        scores = []
        for each, *parts in zip(completions, *(function(completions) for function in self._functions), strict=True):
            terms = [weight * part for weight, part in zip(self._weights, parts, strict=True) if part is not None]
            if not math.isfinite(total := sum(terms)):
                raise RewardError(f"The rewards of {each.prompt.origin} add up to {total}. Make them smaller.")
            scores.append(Score(total if terms else None, tuple(parts)))
        return scores
