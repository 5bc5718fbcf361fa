"""The run folder."""

from glmtune.core.config.options.fields import Count, Index, Options, PathText, Text, option


class RunOptions(Options):
    """run"""

    output: PathText | None = option(None, "the run folder; the same command on the same folder resumes")
    overwrite: bool = option(False, "start again, removing only what glmtune wrote")
    recompute: bool | None = option(None, "recompute every layer in the backward pass, or none (default: planned)")
    share_starts: bool = option(True, "compute once the tokens that a step's examples begin with in common")
    compile: bool = option(False, "pass each layer through torch.compile; the start is slower, and the gain unmeasured")
    save_steps: Count | None = option(None, "steps between checkpoints (default: a tenth of the run, 10 to 500)")
    keep_checkpoints: Index = option(2, "how many of the latest checkpoints to keep; 0 for all")
    keep_best: bool | None = option(
        None, "keep the weights with the lowest evaluation loss in best/ (default: of an adapter)"
    )
    patience: Count | None = option(None, "stop after this many evaluations without a lower loss; implies --keep-best")
    sample_replies: Index = option(3, "replies before and after training to show in report.html; 0 for none")
    sample_tokens: Count | None = option(None, "most tokens in one of those (default: one for each step, 16 to 256)")
    tensorboard: bool = option(False, "also log the metrics for TensorBoard, in the run folder")
    wandb: Text | None = option(None, "also send the metrics and the options to this Weights & Biases project")
