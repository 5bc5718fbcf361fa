"""GRPO's steps: sample a group of replies for each prompt, reward them, and make them the step's examples."""

import logging
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, mean, stdev
from typing import Any

from glmtune.core.errors import first_few
from glmtune.core.example import Example, Group, with_reply
from glmtune.distributed.context import Poll
from glmtune.objectives.grpo import advantages
from glmtune.rewards.records import Prompt
from glmtune.rewards.rollout import Policy, Rollout
from glmtune.training.batch_source import BatchSource
from glmtune.training.schedule import Schedule

log = logging.getLogger(__name__)

_GROUPS_WATCHED, _FEWEST_GROUPS = 64, 16


@dataclass(frozen=True)
class SampledStep:
    step: int
    prompts: list[Prompt]
    groups: list[list[Rollout]]


class SampledBatches(BatchSource):
    def __init__(self, policy: Policy, prompts: Sequence[Prompt], schedule: Schedule) -> None:
        self.policy, self._prompts, self._schedule = policy, prompts, schedule
        self.latest: SampledStep | None = None
        self._recent: deque[list[Rollout]] = deque(maxlen=_GROUPS_WATCHED)
        self._warned: set[str] = set()

    def groups(self, step: int, poll: Poll) -> list[Group]:
        prompts = [self._prompts[index] for index in self._schedule.indices(step)]
        groups = self.policy.roll_out(prompts, self._schedule.options.group_size, step, poll)
        self.latest = SampledStep(step, prompts, groups)
        self._watch(self.latest)
        return [
            tuple(
                reply_example(prompt.example, each.ids, self.policy.template.position_step, _reward(each))
                for each in group
            )
            for prompt, group in zip(prompts, groups, strict=True)
        ]

    def examples(self, step: int) -> list[Example]:
        prompts = (self._prompts[index].example for index in self._schedule.indices(step))
        return [reply_example(prompt, [0], self.policy.template.position_step) for prompt in prompts]

    def metrics(self) -> dict[str, float]:
        assert self.latest
        groups, pairs = self.latest.groups, zip(self.latest.prompts, self.latest.groups, strict=True)
        known = [[each.score.total for each in group if each.score.total is not None] for group in groups]
        return reward_metrics([each for group in groups for each in group], self.policy.rewards.names) | {
            "reward_std": _mean([stdev(rewards) if len(rewards) > 1 else 0.0 for rewards in known]),
            "equal_groups": fmean(map(is_equal, groups)),
            "tokens": sum(len(prompt.example) + len(each.ids) for prompt, group in pairs for each in group),
        }

    def samples(self, count: int) -> list[dict[str, Any]]:
        """Groups whose rewards differ come first, and within a group the best replies."""
        if not (latest := self.latest):
            return []
        shown = sorted(zip(latest.prompts, latest.groups, strict=True), key=lambda pair: is_equal(pair[1]))[:count]
        return [
            {
                "step": latest.step,
                "record": prompt.origin,
                "prompt": prompt.conversation.messages[-1].text,
                "replies": [
                    {
                        "text": self.policy.text(prompt, each.ids, each.stopped),
                        "reward": each.score.total,
                        "stopped": each.stopped,
                    }
                    for each in sorted(group, key=lambda each: -(each.score.total or 0))
                ],
            }
            for prompt, group in shown
        ]

    def _watch(self, sampled: SampledStep) -> None:
        """Warn, once for each cause, of a run that cannot learn as it should."""
        self._recent.extend(sampled.groups)
        pairs = zip(sampled.prompts, sampled.groups, strict=True)
        if unrewarded := [prompt.origin for prompt, group in pairs if any(each.score.total is None for each in group)]:
            self._warn("None", f"Every reward is None for replies to {first_few(unrewarded)}, so they teach nothing.")
        groups, replies = self._recent, [each for group in self._recent for each in group]
        if len(groups) < _FEWEST_GROUPS and sampled.step < self._schedule.total:
            return
        if 2 * (equal := sum(map(is_equal, groups))) > len(groups):
            self._warn(
                "equal",
                f"In {equal} of the last {len(groups)} groups all replies have equal rewards, so nothing is being "
                "learnt from them. Check the reward, and that the task is neither too hard nor solved. Partial "
                "rewards, a larger --group-size or a higher --temperature make replies differ.",
            )
        if 2 * (cut := sum(not each.stopped for each in replies)) > len(replies):
            limit = self.policy.decoding.max_new_tokens
            self._warn(
                "cut",
                f"{cut} of the last {len(replies)} replies were cut off at --max-new-tokens {limit}, and rewarded as "
                "they were. Raise it, unless the reward should teach the model to stop sooner.",
            )

    def _warn(self, cause: str, message: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            log.warning("%s", message)


def reply_example(prompt: Example, ids: Sequence[int], position_step: Sequence[int], reward: float = 0.0) -> Example:
    """A prompt with a reply to learn. The last token is only a target, so it does not go through the model."""
    whole = with_reply(prompt, ids, position_step)
    inputs, targets, positions = whole.input_ids[:-1], whole.target_ids[:-1], whole.positions[:, :-1]
    return replace(whole, input_ids=inputs, target_ids=targets, positions=positions, reward=reward)


def reward_metrics(rollouts: Sequence[Rollout], names: Sequence[str]) -> dict[str, float]:
    """The means over some replies. With several rewards, each also has its own, over the replies that it applies to."""
    totals = [each.score.total for each in rollouts if each.score.total is not None]
    metrics = {"reward": _mean(totals or [0.0])}
    for place, name in enumerate(names if len(names) > 1 else ()):
        if parts := [part for each in rollouts if (part := each.score.parts[place]) is not None]:
            metrics[f"rewards/{name}"] = _mean(parts)
    return metrics | {
        "reply_length": fmean(len(each.ids) for each in rollouts),
        "cut_replies": sum(not each.stopped for each in rollouts),
    }


def is_equal(group: Sequence[Rollout]) -> bool:
    """Whether no reply of a group is better than another."""
    return not advantages(list(map(_reward, group))).any()


def _reward(rollout: Rollout) -> float:
    return math.nan if rollout.score.total is None else rollout.score.total


def _mean(values: Sequence[float]) -> float:
    return float(mean(values))  # Exact, so that large rewards do not overflow.
