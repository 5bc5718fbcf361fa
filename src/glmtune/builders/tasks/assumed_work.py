"""The worst work that a task can bring, for `plan` when there is no data to measure."""

from dataclasses import replace
from typing import Any

from glmtune.builders.setup import ModelSetup
from glmtune.builders.tasks.grpo import replies_at_once
from glmtune.builders.tasks.teacher import TeacherSetup
from glmtune.core.config.options import TrainOptions
from glmtune.core.tasks import PAIR_TASKS
from glmtune.planning.job import Generation
from glmtune.planning.workload import ExampleSize, assumed_steps


def assumed_work(options: TrainOptions, model: ModelSetup) -> tuple[dict[str, Any], str]:
    """The fields of the `Job`, and the assumption in words. `options` must be resolved."""
    if options.task == "grpo":
        return _sampled_groups(options, model)
    bidirectional, in_pairs = model.family.architecture.has_bidirectional_prompt, options.task in PAIR_TASKS
    steps = assumed_steps(model.max_length, options.batch_size, bidirectional, in_pairs)
    teacher = TeacherSetup(options).job if options.task == "distill" else None
    assumption = f"every example is assumed to have --max-length {model.max_length} tokens"
    return {"steps": steps, "scoring": [], "teacher": teacher}, assumption + ", and a pair to share none" * in_pairs


def _sampled_groups(options: TrainOptions, model: ModelSetup) -> tuple[dict[str, Any], str]:
    assert options.max_new_tokens
    asked, replied, limit = model.max_length, options.max_new_tokens, model.position_limit
    bidirectional = model.family.architecture.has_bidirectional_prompt
    if limit and not bidirectional:  # The reply counts on in the prompt's positions.
        asked = min(asked, limit - min(replied, limit // 2))
        replied = min(replied, limit - asked)
    prompt = ExampleSize(asked, 1, (asked - 1) * bidirectional)
    first = replace(prompt, tokens=asked + replied, targets=replied)
    group = [first, *[replace(first, shared=asked * options.shares_prefixes)] * (options.group_size - 1)]
    replies = replies_at_once(options, options.batch_size, options.nproc or 1)
    generation = Generation(prompt, replied, 1, replies, group_size=options.group_size)
    assumption = f"every prompt is assumed to have {asked} tokens, and every reply {replied}"
    return {"steps": [group * options.batch_size], "scoring": [], "generation": generation}, assumption
