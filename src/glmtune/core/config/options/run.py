"""Options for the run folder, checkpoints and logging, and those of `compare`."""

from typing import Literal, Self

from pydantic import model_validator

from glmtune.core.config.options.base import OUTPUT, PLAN, Options, option
from glmtune.core.config.options.fields import Count, Index, Paths, PathText, Text


class RunOptions(Options):
    """run"""

    output: PathText | None = option(OUTPUT, None, "run folder; repeating the command resumes the run")
    overwrite: bool = option(OUTPUT, False, "start again, removing only what glmtune wrote")
    recompute: bool | None = option(
        PLAN, None, "gradient checkpointing of all layers, or none (default: planned)", alias="gradient_checkpointing"
    )
    share_starts: bool = option(PLAN, True, "compute a batch's shared prefixes once", alias="share_prefixes")
    compile: bool = option(PLAN, False, "torch.compile each layer; the start is slower, and the gain unmeasured")
    save_steps: Count | None = option(
        OUTPUT, None, "steps between checkpoints (default: a tenth of the run, 10 to 500)", all_ranks=True
    )
    keep_checkpoints: Index = option(OUTPUT, 2, "latest checkpoints to keep; 0 for all", alias="save_total_limit")
    keep_best: bool | None = option(
        OUTPUT,
        None,
        "save the weights with the lowest evaluation loss in best/ (default: for adapters)",
        all_ranks=True,
    )
    patience: Count | None = option(
        OUTPUT, None, "stop early after this many evaluations without a lower loss; implies --keep-best", all_ranks=True
    )
    sample_replies: Index = option(
        OUTPUT, 3, "replies before and after training in report.html; skipped where slow or sharded"
    )
    sample_tokens: Count | None = option(OUTPUT, None, "maximum tokens per sample (default: one per step, 16 to 256)")
    tensorboard: bool = option(OUTPUT, False, "log metrics for TensorBoard in the run folder")
    wandb: Text | None = option(OUTPUT, None, "log metrics and options to this Weights & Biases project")
    swanlab: Text | None = option(OUTPUT, None, "log metrics and options to this SwanLab project, or WORKSPACE/PROJECT")
    swanlab_mode: Literal["cloud", "local", "offline", "disabled"] | None = option(
        OUTPUT, None, "where SwanLab keeps them (default: $SWANLAB_MODE, or cloud)"
    )

    @model_validator(mode="after")
    def _swanlab_has_a_project(self) -> Self:
        if self.swanlab_mode and not self.swanlab:
            raise ValueError("--swanlab-mode needs --swanlab: name a project")
        return self


class CompareOptions(Options):
    """Show how runs' options and results differ."""

    runs: Paths = option(OUTPUT, ..., "run folder or training file; the flag is optional; repeatable", min_length=1)
    output: PathText | None = option(OUTPUT, None, "also write this .html page, with the runs' curves together")
    overwrite: bool = option(OUTPUT, False, "replace an --output that is not an earlier comparison")
