"""When no plan fits, say what is too large and which changes would fit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec

import torch

from glmtune.core.config.options import PlanOptions, flag
from glmtune.core.errors import InputError
from glmtune.core.plan import Plan
from glmtune.core.system.sizes import MIB, show_size
from glmtune.planning.budget import MemoryBudget, explain_margin, limit_for
from glmtune.planning.estimator.estimate import MemoryEstimator
from glmtune.planning.estimator.phases import MemoryEstimate
from glmtune.planning.job import Job
from glmtune.planning.plans import fastest_plans, leanest_plan
from glmtune.planning.search import fits_on_device
from glmtune.planning.workload import Steps, longest

_SHORTEST_SUGGESTED = 64


@dataclass(frozen=True)
class Remedy:
    flags: str
    peak_bytes: int


@dataclass(frozen=True)
class Advice:
    cause: str
    remedies: list[Remedy]

    def remedy_text(self) -> str:
        lines = [f"  {remedy.flags}: {show_size(remedy.peak_bytes)}" for remedy in self.remedies]
        return "\n".join(["Each of these would fit, with this peak:", *lines])


def advise(estimator: MemoryEstimator, leanest: MemoryEstimate, options: PlanOptions, room: MemoryBudget) -> Advice:
    job, plan = estimator.job, leanest.plan
    remedies: list[Remedy] = []
    shorter = _shorter(estimator, plan, room)
    for flags, changed, dtype, unset in _changes(job, plan, options):
        if " --" in flags and any(remedy.flags in flags for remedy in remedies):
            continue  # One of the two is enough.
        other = estimator.on_other_data(changed) if unset else MemoryEstimator(changed)
        with suppress(InputError):  # This model cannot have that change.
            if fitting := _any_fit(other, options.model_copy(update=dict.fromkeys(unset)), plan.device, dtype, room):
                cost = ", with offloading, which is slow" * fitting.plan.layout.offload
                cost += ", with streamed weights" * bool(fitting.plan.streaming and not options.stream_weights)
                remedies.append(Remedy(flags + cost, fitting.peak_bytes))
    if shorter:
        remedies.insert(0, shorter)
    needed = -(-limit_for(leanest) // (16 * MIB)) * 16 + 16  # A margin, for a process that starts a little larger.
    if room.limit and limit_for(leanest) > room.limit:
        remedies.append(Remedy(f"--memory-limit {needed}MiB, where there is that much", leanest.peak_bytes))
    return Advice(_cause(job, leanest, room, blames_length=shorter is not None), remedies)


def _any_fit(
    estimator: MemoryEstimator, options: PlanOptions, device: torch.device, dtype: torch.dtype, room: MemoryBudget
) -> MemoryEstimate | None:
    """The smallest plan of the first layout that fits. It streams only if it has to."""

    def fits(plan: Plan) -> bool:
        return fits_on_device(estimator, plan, room) and room.holds(estimator(plan))

    job = estimator.job
    leanest = (leanest_plan(job, options, plan) for plan in fastest_plans(job, options, device, dtype))
    if not (plan := next(filter(fits, leanest), None)):
        return None
    resident = replace(plan, streaming=None, pass_tokens=1 if plan.teacher else None)
    return estimator(resident if not options.stream_weights and fits(resident) else plan)


def _cause(job: Job, estimate: MemoryEstimate, room: MemoryBudget, blames_length: bool) -> str:
    if room.limit is None or limit_for(estimate) <= room.limit:
        return f"It needs {show_size(estimate.host_bytes)} of host memory, and {show_size(room.host or 0)} is free."
    parts = asdict(estimate.phases[estimate.peak_phase])
    largest, *others = sorted((name for name in parts if parts[name] >= MIB), key=lambda name: -parts[name])
    listed = ", ".join(f"{name} {show_size(parts[name])}" for name in others)
    lines = [
        f"It does not fit in {show_size(room.limit)} ({room.source}). The smallest plan peaks at "
        f"{show_size(estimate.peak_bytes)}, in the {estimate.peak_phase} phase.",
        explain_margin(room.limit, estimate.plan.device),
        f"The largest part is {largest}, {show_size(parts[largest])}; then {listed}.",
    ]
    record = longest(job.steps + job.scoring) if job.steps or job.scoring else None
    if record and record.origin and blames_length:
        lines.append(f"The longest record sets the activations: {record.origin}, with {record.tokens} tokens.")
    return "\n".join(lines)


def _shorter(estimator: MemoryEstimator, plan: Plan, room: MemoryBudget) -> Remedy | None:
    """Suggest the largest --max-length that fits, among powers of two."""
    job = estimator.job
    length = 2 ** (job.longest_tokens - 1).bit_length() // 2

    def cut(steps: Steps, tokens: int) -> Steps:
        return [[shape.cut_to(tokens) for shape in step] for step in steps]

    def at(tokens: int) -> MemoryEstimate:
        generation = job.generation and replace(job.generation, prompt=job.generation.prompt.cut_to(tokens))
        shorter = replace(job, steps=cut(job.steps, tokens), scoring=cut(job.scoring, tokens), generation=generation)
        return estimator.on_other_data(shorter)(plan)

    if length < _SHORTEST_SUGGESTED or not room.holds(at(_SHORTEST_SUGGESTED)):
        return None
    while not room.holds(estimate := at(length)):
        length //= 2
    if job.training and job.training.task == "grpo":  # There --max-length is the prompt's limit alone.
        return Remedy(f"--max-length and --max-new-tokens that add up to {length}", estimate.peak_bytes)
    return Remedy(f"--max-length {length}", estimate.peak_bytes)


def _changes(job: Job, plan: Plan, options: PlanOptions) -> Iterator[tuple[str, Job, torch.dtype, list[str]]]:
    """Each change's flags, job and dtype, and the options that it leaves out."""
    training = job.training
    fixed = {name: flag(name) for name in ("micro_batch_tokens", "loss_chunk_tokens") if getattr(options, name)}
    if training and training.recompute is False:
        fixed["recompute"] = "--no-recompute"
    if options.stream_weights is False and (job.frozen_layers or job.teacher):
        fixed["stream_weights"] = "--no-stream-weights"
    if getattr(options, "stream_teacher", None) is False:
        fixed["stream_teacher"] = "--no-stream-teacher"
    if training and getattr(options, "offload", None) is False and plan.layout.processes == 1:
        fixed["offload"] = "--no-offload"
    if fixed:
        free = _with(job, **dict.fromkeys(fixed)) if training else job
        yield f"leaving out {', '.join(fixed.values())}", free, plan.dtype, list(fixed)
    for flags, changed, dtype in _other_changes(job, plan):
        yield flags, changed, dtype, []


def _other_changes(job: Job, plan: Plan) -> Iterator[tuple[str, Job, torch.dtype]]:
    training = job.training
    if plan.dtype == torch.float32 and (plan.device.type == "cuda" or not job.quantization):
        yield "--dtype bfloat16", job, torch.bfloat16
    prefix = ""
    if training and (training.engine != "auto" or training.offload is False) and plan.layout.processes > 1:
        free = _with(job, engine="auto", offload=None, zero_stage=None)
        yield "leaving out --engine, --zero-stage and --no-offload", free, plan.dtype
    if training and plan.device.type == "cuda":
        more = 2 * plan.layout.processes
        yield f"--nproc {more}", replace(_with(job, nproc=more), local_processes=more), plan.dtype
    if training and training.optimizer == "adamw" and training.method != "lora":
        yield "--optimizer adamw-8bit", _with(job, optimizer="adamw-8bit"), plan.dtype
    if training and training.prefix_projection and not job.adapter:
        yield "--no-prefix-projection", _with(job, prefix_projection=False), plan.dtype
    if training and training.model_dropout:
        yield "--no-model-dropout", _with(job, model_dropout=False), plan.dtype
    if teacher := job.teacher:
        for name in _smaller_quantizations(teacher):
            yield f"--teacher-quantize {name}", replace(job, teacher=replace(teacher, quantization=name)), plan.dtype
    if training and training.method in ("full", "freeze"):
        prefix, job = "--method lora ", _with(job, method="lora")
        yield prefix.strip(), job, plan.dtype
    for name in _smaller_quantizations(job):
        yield f"{prefix}--quantize {name}", replace(job, quantization=name), plan.dtype


def _smaller_quantizations(job: Job) -> list[str]:
    if job.family.architecture.stored_quantization:
        return []
    names = ["int8", *(["nf4"] if find_spec("bitsandbytes") else []), "int4"]
    return names[names.index(job.quantization) + 1 :] if job.quantization in names else names


def _with(job: Job, **changes: object) -> Job:
    assert job.training
    return replace(job, training=job.training.model_copy(update=changes))
