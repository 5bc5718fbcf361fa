"""`glmtune plan`: predict a training job's memory, disk space and time."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from glmtune.builders.data.datasets import load_training_data
from glmtune.builders.engine_settings import resolve_engine
from glmtune.builders.hardware import choose_device, choose_dtype, memory_budget, present_gpu, threads_within_the_quota
from glmtune.builders.preflight import named_gpu
from glmtune.builders.recipe import resolve_method, resolve_recipe
from glmtune.builders.setup import ModelSetup, Setup
from glmtune.builders.tasks.assumed_work import assumed_work
from glmtune.builders.tasks.registry import make_task
from glmtune.builders.trainable_tokens import resolve_trainable_tokens
from glmtune.core.config.options import DecodingOptions, PlanCommandOptions, TrainOptions
from glmtune.core.errors import GlmtuneError, InputError, first_line
from glmtune.core.plan import Plan
from glmtune.core.system.sizes import show_size
from glmtune.devices import allocator, cuda_checks
from glmtune.devices.gpus import Gpu
from glmtune.devices.rates import Rates, measured_rates, published_rates
from glmtune.ops.capability import AMPERE, planning_for
from glmtune.planning.advice import advise
from glmtune.planning.budget import MemoryBudget, explain_margin, usable_bytes
from glmtune.planning.costs import SOURCES, show_slowdown, slowdown, time_costs, without_offload
from glmtune.planning.disk import check_disk, disk_parts
from glmtune.planning.estimator.estimate import MemoryEstimator
from glmtune.planning.estimator.matrices import stored_bytes
from glmtune.planning.estimator.phases import MemoryEstimate
from glmtune.planning.forecast import forecast
from glmtune.planning.job import Generation, Job
from glmtune.planning.plans import fastest_plans
from glmtune.planning.search import choose
from glmtune.planning.timing import step_time
from glmtune.planning.workload import longest
from glmtune.training.schedule import Schedule

log = logging.getLogger(__name__)

_ASSUMED_STEPS = 1000


def run(options: PlanCommandOptions) -> dict[str, Any]:
    gpu, ambiguity = named_gpu(options)
    notes = list(filter(None, [ambiguity]))
    options = resolve_engine(options.model_copy(update={"device": "cuda"}) if gpu else options)
    with allocator.strict(), planning_for(gpu.capability if gpu else None):
        job, schedule, held_out = _job(options, notes)
        try:
            estimator = MemoryEstimator(job)
            answer, estimate = _answer(estimator, schedule, options, gpu, notes)
        except GlmtuneError:
            raise
        except Exception as error:  # A model's own code may need real values.
            raise InputError(
                f"{job.family.folder.name}: its memory cannot be predicted ({first_line(error)}).",
                "`glmtune train` gives it the smallest plan, if it can run the model at all.",
            ) from error
    # A CPU is measured last: that takes memory which the estimate must not see, and the strict allocator would slow it.
    return answer | _time(estimator, estimate, schedule, held_out, gpu or present_gpu(estimate.plan.device))


def _job(options: TrainOptions, notes: list[str]) -> tuple[Job, Schedule, int | None]:
    """Last comes the number of held-out examples, or None if the data is only assumed."""
    model, evaluated = ModelSetup(options), None
    if options.data and model.family.has_tokenizer:
        setup = Setup(options, model=model)
        data, held_out = load_training_data(options, setup)
        options = resolve_recipe(options, setup)
        if model.family.folder.has_weights_here:
            options = resolve_trainable_tokens(options, setup, data)
        schedule, evaluated = Schedule(options, len(data.groups)), len(held_out.examples) if held_out else 0
        work = make_task(options, setup).training_work(schedule, data, held_out)
    else:
        why = f"{model.family.tokenizer_path} is missing" if options.data else "There is no --data"
        options = resolve_method(options, model)
        schedule = Schedule(options, _ASSUMED_STEPS * options.batch_size)
        work, assumption = assumed_work(options, model)
        notes.append(f"{why}, so {assumption}.")
    work["scoring"] = work["scoring"] or work["steps"]
    return model.job(training=options, **work, local_processes=options.nproc), schedule, evaluated


def _answer(
    estimator: MemoryEstimator, schedule: Schedule, options: PlanCommandOptions, named: Gpu | None, notes: list[str]
) -> tuple[dict[str, Any], MemoryEstimate]:
    job, device = estimator.job, choose_device(options, may_be_absent=True)
    dtype = choose_dtype(options.dtype, device, job.family.architecture.stored_dtype, named)
    fastest = fastest_plans(job, options, device, dtype)
    if named and not options.memory_limit:
        room = MemoryBudget(named.memory_bytes, f"the {named.name}'s memory")
    else:
        room = memory_budget(options, device, job.local_processes, runs_here=False)
    estimate = choose(estimator, options, fastest, room)
    plan, fits = estimate.plan, room.holds(estimate)
    advice = None if fits else advise(estimator, estimate, options, room)
    on_device = without_offload(estimator, options, fastest, room) if fits and plan.layout.offload else []

    prompt = longest(job.steps)
    new_tokens = min(DecodingOptions().max_new_tokens, prompt.targets)
    reply = estimator.generating(plan, Generation(prompt.cut_to(max(prompt.tokens - new_tokens, 2)), new_tokens))
    phases = {name: phase for name, phase in estimate.phases.items() if name != "save"}
    phases |= {"generate": phases.get("generate", reply), "save": estimate.phases["save"]}
    disk = disk_parts(estimate, schedule)
    if options.output:
        try:
            check_disk(estimate, schedule, Path(options.output))
        except InputError as error:
            notes.append(f"On this machine `train` would refuse, because a disk is too full. {first_line(error)}")
    gpu = named or present_gpu(device)
    card_rates = published_rates(gpu, dtype) if gpu else None
    if named:
        notes += _about(named, options)
    if device.type == "cuda":
        notes.append("GPU figures are estimates: they have never been checked on a GPU.")
    if room.limit is None:
        notes.append(
            "There is no GPU here to tell the limit, so this is the fastest plan. Give --gpu or --memory-limit."
        )
    answer = {
        "fits": None if room.limit is None else fits,
        "peak_bytes": estimate.peak_bytes,
        "limit_bytes": room.limit,
        "usable_bytes": room.limit and usable_bytes(room.limit, device),
        "margin": explain_margin(room.limit, device) if room.limit else None,
        "phases": {name: phase.as_json() for name, phase in phases.items()},
        "host_bytes": estimate.host_bytes,
        "disk_bytes": sum(disk.values()),
        "disk": disk,
        "model_bytes": stored_bytes(estimator.dry_run(plan).model.network, job.family.architecture),
        "streaming": _streaming_ways(estimator, estimate, fastest[0], schedule, card_rates) if fits else [],
        "trainable_parameters": estimate.trainable_parameters,
        "plan": plan.as_json() | {"summary": plan.summary()},
        "estimate": device.type == "cuda",
        "cause": advice.cause if advice else None,
        "remedies": [asdict(remedy) for remedy in advice.remedies] if advice else [],
        "costs": time_costs(estimator, estimate, fastest[0], card_rates) if fits else [],
        "without_offload": [asdict(remedy) for remedy in on_device],
        "notes": notes,
        "gpu": gpu and _described(gpu),
    }
    return answer, estimate


def _time(
    estimator: MemoryEstimator, estimate: MemoryEstimate, schedule: Schedule, held_out: int | None, gpu: Gpu | None
) -> dict[str, Any]:
    plan, options = estimate.plan, schedule.options
    with threads_within_the_quota():
        rates = measured_rates(plan.dtype) if plan.device.type == "cpu" else published_rates(gpu, plan.dtype)
    found, basis = forecast(estimator, estimate, schedule, rates, held_out or 0), [rates.basis]
    if plan.layout.processes > 1 and plan.device.type == "cuda":
        link = "NVLink" if gpu and gpu.nvlink_gb_a_second else "PCIe"
        basis.append(
            f"The cards are assumed to be in one machine, and to reach {rates.link / 1e9:.0f} GB/s over {link}."
        )
    if held_out is None and not options.max_steps:
        basis.append(f"An epoch is assumed to have {_ASSUMED_STEPS} steps.")
    if options.task == "grpo":
        basis.append("It is an upper bound: every reply is taken to reach --max-new-tokens. Rewards are not timed.")
    return {
        "estimated_seconds": found.seconds,
        "estimated_step_seconds": found.step,
        "steps": schedule.total,
        "time_parts": found.parts,
        "time_basis": " ".join(basis),
    }


def _described(gpu: Gpu) -> dict[str, Any]:
    dtypes = ["float32", "float16", *["bfloat16"] * (gpu.capability >= AMPERE)]
    figures = {name: value for name, value in asdict(gpu).items() if name != "memory_mib"}
    return figures | {"capability": "{}.{}".format(*gpu.capability), "memory_bytes": gpu.memory_bytes, "dtypes": dtypes}


def _about(gpu: Gpu, options: PlanCommandOptions) -> list[str]:
    notes = []
    if gpu.capability < AMPERE:
        notes.append(f"The {gpu.name} has neither bfloat16 nor FlashAttention, so the plan does without them.")
    if build := cuda_checks.special_build(gpu.capability):
        notes.append(f"The {gpu.name} needs {build}.")
    if (options.memory_limit or 0) > gpu.memory_bytes:
        notes.append(f"The plan is for --memory-limit, which is more than the card's {show_size(gpu.memory_bytes)}.")
    return notes


def _streaming_ways(
    estimator: MemoryEstimator, chosen: MemoryEstimate, fastest: Plan, schedule: Schedule, rates: Rates | None
) -> list[dict[str, Any]]:
    """What each source of the streamed weights takes. Beside a GPU, `train` chooses by the host's free memory."""
    if not (streaming := chosen.plan.streaming):
        return []
    ways = []
    for source in SOURCES if chosen.plan.device.type == "cuda" else [streaming.source]:
        estimate = estimator(replace(chosen.plan, streaming=replace(streaming, source=source)))
        disk, times = sum(disk_parts(estimate, schedule).values()), slowdown(estimator, estimate, fastest, rates)
        needs = f"host memory {show_size(estimate.host_bytes)}, disk {show_size(disk)}"
        ways.append(
            {
                "source": source,
                "host_bytes": estimate.host_bytes,
                "disk_bytes": disk,
                "read_bytes": step_time(estimator, estimate).fetched_bytes,
                "slowdown": [round(each, 2) for each in times],
                "summary": f"from {SOURCES[source]}: {needs}; a step takes {show_slowdown(*times)}",
            }
        )
    return ways
