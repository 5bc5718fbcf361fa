"""Options for devices, memory and distributed training."""

from typing import Literal

from glmtune.core.config.options.base import OUTPUT, PLAN, Options, option
from glmtune.core.config.options.fields import Count, Index, PathText, Positive, Size


class PlanOptions(Options):
    """device and memory"""

    device: Literal["auto", "cpu", "cuda"] = option(PLAN, "auto", "device; auto prefers cuda")
    memory_limit: Size | None = option(PLAN, None, "memory per process, such as 24GiB (default: what is free)")
    micro_batch_tokens: Count | None = option(PLAN, None, "tokens per forward pass (default: planned)")
    loss_chunk_tokens: Count | None = option(PLAN, None, "tokens whose logits exist at once (default: planned)")
    stream_weights: bool | None = option(
        PLAN, None, "fetch frozen layers from the model's files as they are needed (default: planned)"
    )


class EngineOptions(Options):
    """distributed"""

    nproc: Count | None = option(PLAN, None, "processes to launch (default: one per visible GPU in training)")
    engine: Literal["auto", "ddp", "fsdp", "deepspeed"] = option(PLAN, "auto", "auto is ddp, or fsdp if needed")
    tensor_parallel: Count = option(PLAN, 1, "split each layer over this many processes")
    offload: bool | None = option(
        PLAN, None, "offload sharded weights and optimizer state to CPU; off also keeps activations (default: planned)"
    )
    zero_stage: Index | None = option(PLAN, None, "DeepSpeed's ZeRO stage (default: the file's, or 2)", le=3)
    deepspeed: PathText | None = option(PLAN, None, "DeepSpeed JSON file; explicit options override it")
    accelerate_config: PathText | None = option(PLAN, None, "accelerate YAML file; explicit options override it")
    stall_timeout: Positive = option(PLAN, 300.0, "seconds without progress before all processes are stopped")


class CheckOptions(Options):
    """Test this machine, and each fast path on it, with tiny models."""

    device: Literal["auto", "cpu", "cuda"] = option(PLAN, "auto", "device; auto prefers cuda")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option(
        PLAN, "auto", "compute dtype; auto is float32 on a CPU"
    )
    only: list[str] = option(OUTPUT, [], "run this check, beside those of the machine; repeatable (default: all)")
    time_limit: Positive = option(PLAN, 120.0, "seconds after which one check is ended, and has failed")
