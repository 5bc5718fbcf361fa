"""Find the parallel layouts that the options allow."""

from collections.abc import Iterator

from glmtune.core.config.options import EngineOptions, Options, TrainOptions
from glmtune.core.errors import InputError
from glmtune.core.parallel_layout import ParallelLayout


def layouts_for(options: Options, quantization: str | None, on_gpu: bool) -> list[ParallelLayout]:
    """The allowed layouts, fastest first."""
    if not isinstance(options, EngineOptions):
        return [ParallelLayout()]
    _check_something_is_frozen(options)
    wanted = list(_wanted(options, on_gpu))
    obstacles = [_obstacle(layout, quantization, options) for layout in wanted]
    if all(obstacles):
        raise InputError(f"{wanted[0].summary()}: {obstacles[0]}")
    return [layout for layout, obstacle in zip(wanted, obstacles, strict=True) if not obstacle]


def check_engine_options(options: EngineOptions, quantization: str | None) -> None:
    """Refuse an impossible layout before any rank starts."""
    layouts_for(options, quantization, on_gpu=False)


def check_tensor_parallel_divides(options: EngineOptions) -> None:
    if options.nproc and options.nproc % options.tensor_parallel:
        raise InputError(
            f"--tensor-parallel {options.tensor_parallel} does not divide the {options.nproc} processes.",
            "Give a multiple of it as --nproc.",
        )


def _check_something_is_frozen(options: Options) -> None:
    if not (isinstance(options, TrainOptions) and options.stream_weights) or options.teacher:
        return
    if options.method == "full" or (options.method == "freeze" and options.freeze_layers == 0):
        given = "--method full" if options.method == "full" else "--freeze-layers 0"
        raise InputError(
            f"--stream-weights: only frozen layers can be streamed, and {given} trains them all.",
            "Leave it out, or use --method lora. Beside a GPU, --offload keeps trained weights in host memory.",
        )


def _wanted(options: EngineOptions, on_gpu: bool) -> Iterator[ParallelLayout]:
    processes, ways, engine = options.nproc or 1, options.tensor_parallel, options.engine
    if options.zero_stage is not None and engine in ("ddp", "fsdp"):
        raise InputError(f"--zero-stage is for DeepSpeed, and the engine is {engine}.", "Give one of them.")
    stage = 2 if options.zero_stage is None else options.zero_stage
    if engine == "deepspeed" or options.zero_stage is not None:
        # Without an optimizer, the stages differ only in whether the weights are sharded.
        engine = "deepspeed" if isinstance(options, TrainOptions) else "fsdp" if stage == 3 else "ddp"
    # On a CPU, host memory is the only memory.
    offloads = [False, True][: 1 + on_gpu] if options.offload is None else [options.offload]
    if engine == "deepspeed":
        yield from (ParallelLayout(processes, "deepspeed", ways, stage, offload) for offload in offloads)
    if engine == "ddp" or (engine == "auto" and not options.offload):
        yield ParallelLayout(processes, "ddp", ways, offload=bool(options.offload))
    for offload in offloads if engine in ("auto", "fsdp") else ():
        if engine == "fsdp" or offload or processes > ways:
            yield ParallelLayout(processes, "fsdp", ways, offload=offload)


def _obstacle(layout: ParallelLayout, quantization: str | None, options: EngineOptions) -> str | None:
    if layout.engine == "deepspeed" and layout.tensor_parallel > 1:
        return "the two cannot be combined.\nUse --engine fsdp with --tensor-parallel."
    if layout.offload and layout.engine != "fsdp" and not layout.zero_stage:
        return "it shards nothing, so it cannot offload.\nUse --engine fsdp, or DeepSpeed from stage 1."
    if getattr(options, "stream_weights", None) and layout.in_lockstep:
        return (
            "--stream-weights needs each process to run whole layers at its own pace.\n"
            "Leave it out, or use --engine ddp without --tensor-parallel and --offload."
        )
    if quantization and not layout.holds_whole_layers:
        remedy = "Use --engine ddp or ZeRO up to 2, or full precision, which glmtune export writes from a release."
        return f"weights in {quantization} cannot be sharded.\n{remedy}"
    if getattr(options, "optimizer", None) == "adamw-8bit" and layout.in_lockstep:
        return "--optimizer adamw-8bit cannot be sharded.\nUse --engine ddp without --tensor-parallel, or adamw."
    if getattr(options, "compile", False) and (layout.engine == "deepspeed" or layout.tensor_parallel > 1):
        return "it cannot be compiled.\nUse --engine ddp or fsdp without --tensor-parallel, or leave out --compile."
    return None
