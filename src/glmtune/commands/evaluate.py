"""`glmtune eval`."""

import copy
import gc
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from glmtune.builders.data.datasets import load_dataset
from glmtune.builders.data.held_out import load_held_out
from glmtune.builders.hardware import managing_memory
from glmtune.builders.launch import launch_job
from glmtune.builders.planner import fit
from glmtune.builders.setup import Setup
from glmtune.core.chat.conversation import Conversation
from glmtune.core.chat.reasoning import THINK, Parts, split_reasoning
from glmtune.core.chat.template import Template
from glmtune.core.config.options import EvalOptions, RunEvalOptions
from glmtune.core.errors import InputError, RunError, some
from glmtune.core.example import Example
from glmtune.core.storage.table_files import TableFile
from glmtune.core.system.progress import Progress
from glmtune.data.batching.packing import micro_batches
from glmtune.data.dataset import Dataset
from glmtune.data.formats.paired_files import SCORING_SPLITS
from glmtune.distributed.context import DistributedContext
from glmtune.engines.eval_loss import shared_mean_loss
from glmtune.engines.registry import make_placement
from glmtune.evaluation.metrics import text_metrics
from glmtune.generation.continuation import Reply
from glmtune.generation.decoding import generate_in_batches
from glmtune.generation.sampling import warn_of_unused_options
from glmtune.methods.tuned import TunedModel
from glmtune.planning.job import Generation
from glmtune.planning.workload import Shape, steps_of_scoring

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Outputs:
    """Of one model."""

    loss: float
    replies: list[Parts]
    stopped: list[bool]


def run(options: EvalOptions) -> dict[str, Any]:
    return launch_job("eval-run" if isinstance(options, RunEvalOptions) else "eval", options, _run_as_one_of)


def _run_as_one_of(options: EvalOptions, world: DistributedContext) -> dict[str, Any]:
    world.begin("reading the data")
    table = _predictions_file(options) if world.is_main else None
    with managing_memory(options, "Give a lower --memory-limit, or lower --batch-size or --max-length."):
        started = options.started if isinstance(options, RunEvalOptions) else None
        setup = Setup(options, date.fromisoformat(started) if started else None)
        data, about_the_data = _load_data(options, setup)
        if table:
            table.check_holds(len(data.conversations))
        prompts = _prompts(data.conversations, setup, options) if options.generate or options.predictions else []
        job = setup.job(scoring=steps_of_scoring(data.examples), generation=_generation(prompts, options))
        fitted = fit(job, options, options.dtype, world)

        def outputs_of(setup: Setup) -> _Outputs:
            world.begin("loading")
            model = setup.load(fitted.plan, make_placement(fitted.plan, world))
            with fitted.fastest_allocator():
                loss = _loss(model, world, data.examples)
                replies = _replies(model, world, prompts, setup, options) if prompts else []
            del model
            if prompts or options.compare_base:
                gc.collect()  # Its layers refer to themselves, and the next model or the word lists need its memory.
            parts = [_parts(reply, prompt, setup.template) for reply, prompt in zip(replies, prompts, strict=True)]
            return _Outputs(loss, parts, [reply.stopped for reply in replies])

        tuned = outputs_of(setup)
        base = outputs_of(_without_adapter(setup)) if options.compare_base else None

    references = [_reference(conversation, setup.template) for conversation in data.conversations] if prompts else []
    if unfinished := sum(
        not (each.text or done) for each, done in zip(tuned.replies, tuned.stopped, strict=True) if each.reasoning
    ):
        log.warning(
            "%d replies were cut off while reasoning, so they have no answer. Raise --max-new-tokens.", unfinished
        )
    if table:
        table.write(_prediction_rows(data.conversations, references, tuned, base))

    def metrics(outputs: _Outputs) -> dict[str, float]:
        answers = [reply.text for reply in outputs.replies]
        return text_metrics(answers, references, outputs.stopped, setup.template) if prompts else {}

    return {
        **about_the_data,
        "loss": tuned.loss,
        "target_tokens": data.target_tokens,
        "examples": len(data.examples),
        "skipped": data.report.skipped_count,
        "truncated": len(data.report.truncated),
        "metrics": metrics(tuned),
        **({"base": {"loss": base.loss, "metrics": metrics(base)}} if base else {}),
    }


def _load_data(options: EvalOptions, setup: Setup) -> tuple[Dataset, dict[str, Any]]:
    """What to score, and the keys of the result that say what it is, where the user did not name it."""
    if isinstance(options, RunEvalOptions) and options.finds_held_out:
        found = load_held_out(options, setup)
        data, about = found.data, found.as_json()
    else:
        data, about = load_dataset(options.data, SCORING_SPLITS, options, setup), {}
    if not data.conversations and (options.generate or options.predictions):
        raise InputError(
            f"{options.data[0]} is plain text, with no reply to generate.", "Leave out --generate and --predictions."
        )
    return data, about


def _without_adapter(setup: Setup) -> Setup:
    """The template, the system prompt and the quantisation stay, so that the adapter is the only difference."""
    log.info("Now the base model, without the adapter.")
    base = copy.copy(setup)
    base.adapter = None
    return base


def _generation(prompts: list[Example], options: EvalOptions) -> Generation | None:
    if not prompts:
        return None
    longest, at_once = Shape.of(max(prompts, key=len)), min(options.batch_size, len(prompts))
    return Generation(longest, options.max_new_tokens, options.num_beams, at_once)


def _loss(model: TunedModel, world: DistributedContext, examples: Sequence[Example]) -> float:
    total = sum(1 for _ in micro_batches(examples, model.plan.micro_batch_tokens))
    with Progress("scoring", total) as progress:
        loss = shared_mean_loss(model, world, examples, progress.count if world.size == 1 else world.tick)
    if not math.isfinite(loss):
        raise RunError(f"The loss is {loss}.", "Try --dtype bfloat16 or float32, or an earlier checkpoint.")
    return loss


def _prompts(conversations: Sequence[Conversation], setup: Setup, options: EvalOptions) -> list[Example]:
    """Fitted without the reference reply, whose length must not reach the model."""
    warn_of_unused_options(options)
    fitted = [setup.prompt(each.before(-1), options.max_new_tokens) for each in conversations]
    if shortened := [example.origin for example, was_long in fitted if was_long]:
        log.warning("%d prompts are shortened for generation: %s.", len(shortened), some(shortened))
    return [example for example, _ in fitted]


def _replies(
    model: TunedModel, world: DistributedContext, prompts: list[Example], setup: Setup, options: EvalOptions
) -> list[Reply]:
    """Whole replicas divide the prompts. The parts of a sharded model must generate the same tokens together."""
    world.begin("generating")
    ways = 1 if model.plan.layout.in_lockstep else world.size
    first, last = (len(prompts) * (world.rank % ways + end) // ways for end in (0, 1))
    replies: list[Reply] = []
    with Progress("generating", last - first) as progress:
        for batch in generate_in_batches(
            model, setup.template, prompts[first:last], options, setup.position_limit, first
        ):
            replies += batch
            progress.update(len(replies))
    return [reply for each in world.gather("the replies", replies)[:ways] for reply in each]


def _parts(reply: Reply, prompt: Example, template: Template) -> Parts:
    text = template.reply_text(reply.ids, template.opens_reasoning(prompt))
    parts = split_reasoning(text, template.markers)
    never_closed = not parts.text and all(markers.closing not in text for markers in (template.markers or THINK, THINK))
    # A model that stops inside the block has given its answer there. Release 1 trained some to.
    return Parts("", parts.reasoning) if reply.stopped and never_closed else parts


def _reference(conversation: Conversation, template: Template) -> str:
    reply = conversation.messages[-1]
    return reply.text.lstrip() if reply.reasoning else split_reasoning(reply.text, template.markers).text


def _predictions_file(options: EvalOptions) -> TableFile | None:
    """Checked before the slow part, not after it."""
    if not options.predictions:
        return None
    path = Path(options.predictions)
    data = [*options.data, *(options.eval_data if isinstance(options, RunEvalOptions) else ())]
    if path.resolve() in {Path(name).resolve() for name in data}:
        raise InputError(f"--predictions {path} would replace the data.", "Choose another name.")
    return TableFile(path, "--predictions")


def _prediction_rows(
    conversations: Sequence[Conversation], references: list[str], tuned: _Outputs, base: _Outputs | None
) -> list[dict[str, str]]:
    columns = {"prediction": [reply.text for reply in tuned.replies], "reference": references}
    columns["record"] = [conversation.origin for conversation in conversations]
    if base:
        columns["base_prediction"] = [reply.text for reply in base.replies]
    for name, outputs in (("reasoning", tuned), ("base_reasoning", base)):
        if outputs and any(reply.reasoning for reply in outputs.replies):
            columns[name] = [reply.reasoning for reply in outputs.replies]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
