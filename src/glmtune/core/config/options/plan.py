"""How a job is computed."""

from typing import Literal

from glmtune.core.config.options.fields import Count, Index, Options, PathText, Positive, Size, option


class PlanOptions(Options):
    """plan (how it is computed; does not change what is learnt)"""

    device: Literal["auto", "cpu", "cuda"] = option("auto", "cuda if there is one")
    memory_limit: Size | None = option(None, "for each process, such as 24GiB (default: what is free)")
    micro_batch_tokens: Count | None = option(None, "tokens in one forward pass (default: planned)")
    loss_chunk_tokens: Count | None = option(None, "targets scored at once (default: planned)")


class EngineOptions(Options):
    """many devices (does not change what is learnt)"""

    nproc: Count | None = option(None, "processes to start (default: to train, one for each visible GPU)")
    engine: Literal["auto", "ddp", "fsdp", "deepspeed"] = option("auto", "ddp, or fsdp if that does not fit")
    tensor_parallel: Count = option(1, "split each layer over this many processes")
    offload: bool | None = option(None, "keep sharded weights and optimizer state in host memory (default: planned)")
    zero_stage: Index | None = option(None, "of --engine deepspeed (default: the file's, or 2)", le=3)
    deepspeed: PathText | None = option(None, "a DeepSpeed JSON file; options that are given hold over it")
    accelerate_config: PathText | None = option(None, "an accelerate YAML file; options that are given hold over it")
    stall_timeout: Positive = option(300.0, "seconds without progress after which all the processes are ended")
