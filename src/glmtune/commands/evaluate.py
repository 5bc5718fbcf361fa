"""`glmtune eval`: score a model's loss, and optionally its replies, on a data set."""

import copy
import gc
import logging
from collections.abc import Sequence
from datetime import date
from functools import partial
from typing import Any

from glmtune.builders.data.datasets import load_dataset
from glmtune.builders.data.held_out import load_held_out
from glmtune.builders.hardware import managing_memory, release_earlier_models
from glmtune.builders.launch import launch_job
from glmtune.builders.planner import fit
from glmtune.builders.setup import Setup
from glmtune.builders.tasks.registry import make_task
from glmtune.builders.tasks.trained_objective import with_trained_objective
from glmtune.core.config.options import EvalOptions, RunEvalOptions
from glmtune.core.errors import InputError, first_few
from glmtune.core.example import Example
from glmtune.data.dataset import Dataset
from glmtune.data.formats.paired_files import SCORING_SPLITS
from glmtune.distributed.context import DistributedContext
from glmtune.engines.registry import make_placement
from glmtune.evaluation.cases import Case, cases_of
from glmtune.evaluation.judging import judge
from glmtune.evaluation.predictions import open_predictions
from glmtune.evaluation.scoring import Outputs, score
from glmtune.evaluation.user_metrics import load_metrics
from glmtune.generation.sampling import warn_of_unused_options
from glmtune.methods.tuned import TunedModel
from glmtune.planning.job import Generation
from glmtune.planning.workload import ExampleSize

log = logging.getLogger(__name__)


def run(options: EvalOptions) -> dict[str, Any]:
    return launch_job("eval-run" if isinstance(options, RunEvalOptions) else "eval", options, _run_rank)


def _run_rank(options: EvalOptions, world: DistributedContext) -> dict[str, Any]:
    world.begin("reading the data")
    table = open_predictions(options) if world.is_main else None
    own_metrics = load_metrics(options.metric) if world.is_main else []
    with managing_memory(options, "Give a lower --memory-limit, or lower --batch-size or --max-length."):
        started = options.started if isinstance(options, RunEvalOptions) else None
        setup = Setup(options, date.fromisoformat(started) if started else None)
        options = with_trained_objective(options, setup)
        data, about_the_data = _load_data(options, setup)
        if table:
            table.check_holds(len(data.exemplary))
        cases, prompts, generation = [], [], None
        if options.generates:
            cases = cases_of(data.exemplary, setup.template, setup.labels)
            prompts = _prompts(cases, setup, options)
            longest, batch_size = ExampleSize.of(max(prompts, key=len)), min(options.batch_size, len(prompts))
            generation = Generation(longest, options.max_new_tokens, options.num_beams, batch_size)
        task = make_task(options, setup, world)
        job = setup.job(**{"generation": generation} | task.scoring_work(data))
        fitted = fit(job, options, options.dtype, world)

        def load(setup: Setup) -> TunedModel:
            world.begin("loading")
            release_earlier_models()
            return setup.load(fitted.plan, make_placement(fitted.plan, world))

        def evaluate(setup: Setup) -> Outputs:
            model = load(setup)
            scoring = task.scored_examples(data), partial(task.evaluate, model, data)
            with fitted.fastest_allocator():
                outputs = score(model, world, *scoring, prompts, setup.template, options, setup.position_limit)
            del model, scoring
            if prompts:
                gc.collect()  # The layers have reference cycles, and the metrics need the memory.
            return outputs

        about_the_data |= task.before_eval(data, load)
        tuned, base = evaluate(setup), None
        if options.compare_base:
            log.info("Now the base model, without the adapter.")
            base_setup = copy.copy(setup)  # Same template, system prompt and quantization.
            base_setup.adapter = None
            base = evaluate(base_setup)

    scores: list[dict[str, Any]] = [{"metrics": {}}] * 2
    if cases:
        replies = [each.replies for each in (tuned, base) if each]
        scores = judge(cases, prompts, replies, setup.template, setup.labels, own_metrics, table, options.worst_replies)
    return {
        **about_the_data,
        **tuned.figures,
        "target_tokens": data.target_tokens,
        "examples": len(data.groups),
        "skipped": data.report.skipped_count,
        "truncated": len(data.report.truncated),
        **scores[0],
        **({"base": {**base.figures, **scores[1]}} if base else {}),
    }


def _load_data(options: EvalOptions, setup: Setup) -> tuple[Dataset, dict[str, Any]]:
    """Return the data, and the result keys that describe it if it is a run's held-out set."""
    if isinstance(options, RunEvalOptions) and options.finds_held_out:
        found = load_held_out(options, setup)
        data, about = found.data, found.as_json()
    else:
        data, about = load_dataset(options.data, SCORING_SPLITS, options, setup), {}
    if not data.conversations and options.generates:
        raise InputError(
            f"{options.data[0]} is plain text, with no reply to generate.",
            "Leave out --generate, --predictions and --metric.",
        )
    if not data.exemplary and options.generates:
        raise InputError(
            f"{options.data[0]} has no desirable reply to compare a generated one with.",
            "Leave out --generate, --predictions and --metric, or answer its prompts with glmtune predict.",
        )
    return data, about


def _prompts(cases: Sequence[Case], setup: Setup, options: EvalOptions) -> list[Example]:
    """Make the prompts. They are truncated without the reference reply, so its length cannot leak."""
    warn_of_unused_options(options)
    fitted = [setup.prompt(case.asked, options.max_new_tokens) for case in cases]
    if shortened := [example.origin for example, was_long in fitted if was_long]:
        log.warning("%d prompts are shortened for generation: %s.", len(shortened), first_few(shortened))
    return [example for example, _ in fitted]
