"""`glmtune train`: read the data, plan the memory, load or resume the model, and run the training loop."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

from glmtune.builders.callbacks import check_callbacks, make_callback
from glmtune.builders.data.datasets import load_training_data, training_manifest
from glmtune.builders.engine_settings import zero_tuning
from glmtune.builders.hardware import managing_memory, release_earlier_models
from glmtune.builders.launch import launch_job
from glmtune.builders.pinned_settings import hub_versions, keep_hub, keep_release_1_settings, pinned_commits
from glmtune.builders.planner import fit
from glmtune.builders.preflight import check_run_folder
from glmtune.builders.recipe import resolve_recipe
from glmtune.builders.setup import ModelSetup, Setup
from glmtune.builders.tasks.base import RunStart
from glmtune.builders.tasks.registry import make_task
from glmtune.builders.trainable_tokens import resolve_trainable_tokens
from glmtune.core.config.options import TrainOptions
from glmtune.core.errors import InputError, RunError, Stopped, first_line
from glmtune.core.expert_load import ExpertLoad
from glmtune.core.plan import Plan
from glmtune.core.system.launcher_environment import rank_info
from glmtune.devices import allocator, memory
from glmtune.distributed.context import DistributedContext
from glmtune.engines.registry import make_engine, make_placement
from glmtune.methods.adapter import read_adapter
from glmtune.methods.registry import make_method
from glmtune.methods.tuned import TunedModel
from glmtune.models.registry import open_family
from glmtune.planning.budget import MemoryBudget
from glmtune.planning.disk import check_disk
from glmtune.planning.estimator.phases import MemoryEstimate
from glmtune.training.checkpoint.record import check_ranks_match, check_same_recipe, make_record
from glmtune.training.checkpoint.run_folder import RunFolder
from glmtune.training.checkpoint.shared_folder import check_all_can_read, rank_folder
from glmtune.training.loop import TrainerState, TrainingLoop
from glmtune.training.schedule import Schedule
from glmtune.training.user_callbacks import Listener, Notifier, UserCallbacks
from glmtune.weights.files import find_weight_files

log = logging.getLogger(__name__)

_LESS_MEMORY = (
    "Something else may be using it. Free that, or give a lower --memory-limit to be told what would fit. "
    "The same --output resumes."
)
# On a CPU the trial costs as much as part of a step, which is wasted where the limit is far away.
_SHARE_WORTH_A_TRIAL = 1 / 3


def run_with_callbacks(options: TrainOptions, given: Any) -> dict[str, Any]:
    """Train, and call the user's callbacks in this process. Under another launcher, only rank 0 calls them."""
    callbacks = UserCallbacks(given)
    try:
        summary = run(options, callbacks or None)
    except Stopped:
        if not callbacks.error:
            raise
    if error := callbacks.error:
        error.add_note(
            f"A callback raised this. Every finished step is saved in {options.output}; the same call resumes."
        )
        raise error
    if not (place := rank_info()) or place.rank == 0:
        assert options.output
        callbacks.end(summary, RunFolder(Path(options.output)).final)
    return summary


def run(options: TrainOptions, listener: Listener | None = None) -> dict[str, Any]:
    check_run_folder(options)
    return launch_job("train", options, partial(_run_rank, listener=listener), listener)


def _run_rank(options: TrainOptions, world: DistributedContext, listener: Listener | None) -> dict[str, Any]:
    assert options.output
    release_earlier_models()
    memory.forget_earlier_peaks()
    with rank_folder(RunFolder(Path(options.output)), world) as folder, managing_memory(options, _LESS_MEMORY):
        return _train(options, folder, world, listener)


def _train(
    options: TrainOptions, folder: RunFolder, world: DistributedContext, listener: Listener | None
) -> dict[str, Any]:
    """Train on this rank. Everything that can be refused comes before the first change to the run folder."""
    world.begin("reading the data")
    stored = None if options.overwrite else world.from_main("for the run's record", folder.read_record)
    started = stored["started"] if stored and isinstance(stored.get("started"), date) else date.today()
    started = world.from_main("for the date", lambda: started)
    options = keep_hub(keep_release_1_settings(options, stored), stored)
    setup = Setup(options, started, ModelSetup(options, *pinned_commits(options, stored)))
    options = options.model_copy(update={"hub": setup.family.folder.hub})
    if stored and not stored.get("thinking") and options.thinking == "auto":
        setup.thinking = None  # A run that began before there was a choice goes on with the template's default.
    data, held_out = load_training_data(options, setup)
    options = resolve_recipe(options, setup)
    if options.eval_steps and not held_out:
        log.warning("--eval-steps has no effect without --eval-data or --eval-fraction.")
    check_callbacks(options, held_out)
    schedule, task = Schedule(options, len(data.groups)), make_task(options, setup, world)
    task.resume(stored or {})
    job = partial(setup.job, **task.training_work(schedule, data, held_out))
    if not world.from_main("whether the weights are here", lambda: setup.family.folder.has_weights_here):
        fit(job(training=options), options, options.dtype, world)  # What cannot fit is refused before the download.
    options = resolve_trainable_tokens(options, setup, data, stored)
    fitted = fit(job(training=options), options, options.dtype, world)
    plan, estimate = fitted.plan, fitted.estimate
    fingerprints = {
        "model": setup.family.folder.fingerprint,
        "adapter": setup.adapter.fingerprint if setup.adapter else None,
        "data": data.fingerprint(),
    }
    record = make_record(options, fingerprints, schedule.total, started) | _as_options(plan, schedule)
    record["thinking"] = setup.thinking
    record["revision"] = setup.family.folder.revision
    record["versions"] |= hub_versions(options, setup.family.folder, stored)
    task.add_to_record(record)
    check_ranks_match(record, held_out.fingerprint() if held_out and world.size > 1 else None, world)

    checkpoint = None
    if stored:
        check_same_recipe(stored, record)
        world.from_main("whether the record is whole", partial(folder.check_record_is_as_written, stored))
        world.from_main("whether the best weights are whole", folder.warn_if_best_is_damaged)
        summary = world.from_main("for the summary", folder.read_summary)
        if summary and world.from_main(
            "whether it has finished", partial(folder.has_finished, summary, stored, record)
        ):
            return summary
        find = partial(_checkpoint_to_resume, folder, stored, record, finished=summary is not None)
        if checkpoint := world.from_main("for the checkpoint", find):
            check_all_can_read(checkpoint, world)

    if estimate:
        world.from_main("for disk space", partial(check_disk, estimate, schedule, folder.path))
    state, load = TrainerState.read(checkpoint), partial(_load, options, setup, plan, world)
    start = RunStart(schedule, data, held_out, fitted, folder, record, state, checkpoint, load)
    model = task.load(start)
    if options.compile:
        from glmtune.methods.compiling import check_compiled  # It imports the compiler.

        check_compiled(model, data.examples[0])
    engine = make_engine(model, task.objective(model), options, world, zero_tuning(options), data.examples[0])
    if estimate and estimate.worst_batch and schedule.total > 1 and _is_worth_a_trial(estimate, fitted.room):
        log.info("Trying the largest micro-batch first: %d tokens.", estimate.worst_batch.tokens)
        engine.trial_step(estimate.worst_batch.blank_examples(), estimate.worst_batch.follows_another)
    if checkpoint:
        world.begin("loading")
        with _reading(checkpoint):
            engine.load_state(checkpoint)
    origins = {"start_adapter": record["adapter"], "reference": record["reference"]}
    manifest = training_manifest(options, setup, data).model_copy(update=origins)
    world.step, batches = state.step, task.batches(model, start)
    loop = TrainingLoop(
        engine,
        schedule,
        batches,
        held_out.examples if held_out else [],
        lambda poll: task.evaluate(model, held_out, poll) if held_out else {},
        folder,
        manifest,
        partial(setup.save, model),
        state,
        estimate.peak_bytes if estimate else None,
        make_callback(setup, model, schedule, data, held_out, folder, estimate, batches, is_main=world.is_main),
        ExpertLoad.read(checkpoint),
        Notifier(listener, world),
    )
    weights = sum(math.prod(model.placement.whole_shape(weight)) for weight in model.trainable.values())
    log.info("Training %s weights (%s) on %s in %s.", f"{weights:,}", options.method, plan.device, record["dtype"])
    try:
        folder.begin(record, state.step, data.report.lines() + (held_out.report.lines() if held_out else []))
        with fitted.fastest_allocator():
            summary = loop.run()
    except OSError as error:
        raise RunError(
            f"Could not write to {folder.path} after step {state.step}: {first_line(error)}",
            "Earlier checkpoints are whole. Free some disk space, then run the same command to resume.",
        ) from error
    log.info("Saved %s.", folder.final)
    return summary


def _is_worth_a_trial(estimate: MemoryEstimate, room: MemoryBudget) -> bool:
    if estimate.plan.device.type == "cuda":
        return True
    # With streaming it would read the whole model twice.
    return not estimate.plan.streaming and estimate.peak_bytes > _SHARE_WORTH_A_TRIAL * (room.limit or 0)


def _checkpoint_to_resume(
    folder: RunFolder, stored: dict[str, Any], record: dict[str, Any], finished: bool
) -> Path | None:
    checkpoint = folder.latest_checkpoint()
    with _reading(checkpoint):
        done, total = TrainerState.read(checkpoint).step, record["total_steps"]
    if checkpoint is None and finished:
        raise InputError(
            f"{folder.path} finished, but its checkpoints are gone or damaged, so it cannot go on.",
            f"Start a new run from {folder.final} if that is whole, or pass --overwrite to start again.",
        )
    if done > total:
        raise InputError(
            f"{folder.path} has already trained {done} steps, and --max-steps or --epochs now asks for {total}.",
            "A run can only be made longer. Choose another --output, or pass --overwrite to start again.",
        )
    log.info(f"Resuming after step {done}." if done else "There is no checkpoint yet, so the run starts from step 1.")
    if stored.get("total_steps") != total:
        log.info("The run now has %d steps, not %s; the learning rate follows that.", total, stored.get("total_steps"))
    if stored.get("dtype") != record["dtype"]:
        log.warning("The arithmetic was %s, and is now %s.", stored.get("dtype"), record["dtype"])
    return checkpoint


def _load(
    options: TrainOptions, setup: Setup, plan: Plan, world: DistributedContext, checkpoint: Path | None
) -> TunedModel:
    """Load the model to train. A checkpoint is an ordinary adapter or model, with the optimizer's state beside it."""
    world.begin("loading")
    family, start = setup.family, setup.adapter
    if start:
        start.warn_of_other_weights(family)
    with _reading(checkpoint):
        if checkpoint and options.method in ("full", "freeze"):
            family = open_family(str(checkpoint))
            family.save_like(setup.family)
            find_weight_files(checkpoint)  # Here, for the remedy that suits a checkpoint.
        elif checkpoint:
            start = read_adapter(checkpoint)
    method = make_method(options, family, start)
    placement = make_placement(plan, world)
    with allocator.reusing_small_blocks():
        model = TunedModel(family, method, plan, setup.quantization, options.model_dropout, placement, options.compile)
        model.load(seed=options.seed)
    for adapter in filter(None, (start, setup.adapter)):
        adapter.close_files()  # Either may be a checkpoint, which its run will remove.
    return model


@contextmanager
def _reading(checkpoint: Path | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(first_line(error), f"Delete {checkpoint} to resume from the checkpoint before it.") from error


def _as_options(plan: Plan, schedule: Schedule) -> dict[str, Any]:
    return {
        "device": plan.device.type,
        "dtype": str(plan.dtype).removeprefix("torch."),
        "micro_batch_tokens": plan.micro_batch_tokens,
        "loss_chunk_tokens": plan.loss_chunk_tokens,
        "plan": plan.as_json(),
        "save_steps": schedule.options.save_steps or schedule.default_interval,
    }
