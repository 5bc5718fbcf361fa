"""The plans that a job's options allow: the fastest, the smallest, and the cheap savings between them."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from glmtune.core.config.options import PlanOptions
from glmtune.core.plan import Plan, Streaming, TeacherPlan, Tier
from glmtune.planning.job import Job
from glmtune.planning.layouts import layouts_for

# Largest first. Below the last, matmuls are too small to keep the device busy.
_MICRO_BATCH_TOKENS = {"cpu": (1024, 512, 256), "cuda": (8192, 4096, 2048, 1024, 512)}
# On a CPU, the most that fits in one of the heaps that glibc gives a second thread.
_LOGITS_IN_A_CHUNK = {"cpu": 15 * 2**20, "cuda": 2**26}
# Below the first, much of a chunk's time goes into reading the head, which a CPU may also have to upcast.
_EFFICIENT_CHUNK, _SMALL_CHUNK, _SMALLEST_CHUNK = {"cpu": 160, "cuda": 256}, 64, 16
_TILE_TOKENS = {"cpu": 512, "cuda": 2048}

ACTIVATION_FIELDS = ("checkpointed_layers", "offloaded_activations", "feed_forward_tokens")


def fastest_plans(job: Job, options: PlanOptions, device: torch.device, dtype: torch.dtype) -> list[Plan]:
    """One plan for each allowed layout, fastest first."""
    layouts = layouts_for(job.training or options, job.quantization, device.type == "cuda")
    return [replace(_fastest_plan(job, options, device, dtype), layout=layout) for layout in layouts]


def _fastest_plan(job: Job, options: PlanOptions, device: torch.device, dtype: torch.dtype) -> Plan:
    architecture = job.family.architecture
    chunk = max(_LOGITS_IN_A_CHUNK[device.type] // architecture.vocab_size, _SMALL_CHUNK)
    plan = Plan(
        device=device,
        dtype=dtype,
        micro_batch_tokens=options.micro_batch_tokens or _MICRO_BATCH_TOKENS[device.type][0],
        loss_chunk_tokens=options.loss_chunk_tokens or chunk,
        checkpointed_layers=architecture.layers if job.training and job.training.recompute else 0,
        # Whoever quantizes the layers does not want the embedding upcast.
        narrow_dtype=_narrow_dtype(job, dtype) if job.quantization or options.stream_weights else None,
        generation_batch_size=job.generation.replies if job.generation else 1,
        streaming=Streaming(job.frozen_layers) if options.stream_weights and job.frozen_layers else None,
    )
    return replace(plan, teacher=teacher_plans(job, options, dtype)[0]) if job.teacher else plan


def teacher_plans(job: Job, options: PlanOptions, dtype: torch.dtype) -> list[TeacherPlan]:
    """The ways to hold the teacher that the options allow, from the fastest to the smallest."""
    teacher, streams = job.teacher, streams_teacher(options)
    assert teacher
    narrow, layers = _narrow_dtype(teacher, dtype), teacher.frozen_layers
    resident = [*[TeacherPlan()] * (not teacher.quantization), TeacherPlan(narrow)]
    forms = Streaming(layers), Streaming(layers, embeddings=True), Streaming(layers, True, whole_layers=False)
    streamed = [TeacherPlan(narrow, form) for form in forms]
    return list(dict.fromkeys(resident * (not streams) + streamed * (streams is not False)))


def streams_teacher(options: PlanOptions) -> bool | None:
    """None leaves it to the planner."""
    own = getattr(options, "stream_teacher", None)
    return options.stream_weights if own is None else own


def cheap_savings(job: Job, options: PlanOptions, fastest: Plan) -> list[Plan]:
    """`fastest`, and then ever smaller plans that cost less time than gradient checkpointing."""

    def smaller(plan: Plan) -> Iterator[Plan]:
        # The longest example runs alone and sets the peak, unless each example also has its copy of a prefix.
        fewest = 0 if job.method().prefix_length else min(job.longest_tokens, plan.micro_batch_tokens)
        narrowest = min(plan.loss_chunk_tokens, _EFFICIENT_CHUNK[plan.device.type])
        for tokens in _MICRO_BATCH_TOKENS[plan.device.type][1:]:
            size = options.micro_batch_tokens or max(tokens, fewest)
            chunk = options.loss_chunk_tokens or max(plan.loss_chunk_tokens // 2, narrowest)
            yield (plan := replace(plan, micro_batch_tokens=size, loss_chunk_tokens=chunk))
        yield (plan := narrowed(job, plan))
        while plan.generation_batch_size > 1:
            yield (plan := replace(plan, generation_batch_size=plan.generation_batch_size // 2))

    return list(dict.fromkeys([fastest, *smaller(fastest)]))


def activation_savings(job: Job, options: PlanOptions, plan: Plan) -> list[Plan]:
    """The ways to keep `plan`'s activations, roughly from the fastest to the smallest."""
    recomputing = checkpointed(job, plan)
    in_tiles = tiled(job, recomputing)
    ways = [plan, *[offloaded(job, plan)] * (plan.device.type == "cpu"), recomputing, in_tiles]
    chunk = options.loss_chunk_tokens or min(plan.loss_chunk_tokens, _SMALL_CHUNK)
    ways += [replace(recomputing, loss_chunk_tokens=chunk), offloaded(job, recomputing), offloaded(job, in_tiles)]
    *others, last = [*ways, replace(ways[-1], loss_chunk_tokens=chunk)]
    return [*dict.fromkeys(way for way in others if way != last), last]


def narrowed(job: Job, plan: Plan) -> Plan:
    """With the frozen matrices in the files' half precision, where the method and the layout allow that."""
    return replace(plan, narrow_dtype=_narrow_dtype(job, plan.dtype) if plan.layout.holds_whole_layers else None)


def checkpointed(job: Job, plan: Plan) -> Plan:
    """With gradient checkpointing in every layer, if the job allows it."""
    may_recompute = job.training and job.training.recompute is not False
    return replace(plan, checkpointed_layers=job.family.architecture.layers if may_recompute else 0)


def tiled(job: Job, plan: Plan) -> Plan:
    """With feed-forward blocks tiled along the sequence, if an example is longer than a tile and the job allows it."""
    training, tokens = job.training, _TILE_TOKENS[plan.device.type]
    is_ruled_out = plan.layout.in_lockstep or (training and (training.compile or training.recompute is False))
    return plan if is_ruled_out or job.longest_tokens <= tokens else replace(plan, feed_forward_tokens=tokens)


def offloaded(job: Job, plan: Plan, tier: Tier = "disk") -> Plan:
    """With activations offloaded, if the job allows it."""
    is_allowed = job.training and job.training.offload is not False and not plan.layout.in_lockstep
    return replace(plan, offloaded_activations=tier) if is_allowed else plan


def smallest_batches(job: Job, options: PlanOptions, plan: Plan) -> Plan:
    """One example and one reply at a time, with the smallest chunk of logits and gradient checkpointing."""
    return replace(
        checkpointed(job, narrowed(job, plan)),
        micro_batch_tokens=options.micro_batch_tokens or 1,
        loss_chunk_tokens=options.loss_chunk_tokens or _SMALLEST_CHUNK,
        generation_batch_size=1,
    )


def may_stream(job: Job, options: PlanOptions, plan: Plan) -> bool:
    return options.stream_weights is not False and job.frozen_layers > 0 and not plan.layout.in_lockstep


def leanest_plan(job: Job, options: PlanOptions, fastest: Plan) -> Plan:
    """The plan with the least memory that the options allow."""
    if not job.teacher:
        return leanest_student(job, options, fastest)
    teacher = teacher_plans(job, options, fastest.dtype)[-1]
    return leanest_student(
        job, options, replace(fastest, teacher=teacher, pass_tokens=1 if teacher.streaming else None)
    )


def leanest_student(job: Job, options: PlanOptions, fastest: Plan) -> Plan:
    """Like `leanest_plan`, but any teacher is held as in `fastest`."""
    plan = offloaded(job, tiled(job, smallest_batches(job, options, fastest)))
    if not may_stream(job, options, plan):
        return plan
    return replace(plan, streaming=Streaming(job.frozen_layers, embeddings=True, whole_layers=False), pass_tokens=1)


def _narrow_dtype(job: Job, dtype: torch.dtype) -> torch.dtype | None:
    stored = job.family.matrix_dtype
    return (
        stored if stored and stored.itemsize < dtype.itemsize and job.method().allows_half_precision_weights else None
    )
