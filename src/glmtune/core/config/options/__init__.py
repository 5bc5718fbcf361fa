"""The one typed definition of each option, behind the flags, the YAML keys and the Python arguments."""

from pathlib import Path

from glmtune.core.config.options.data import DataOptions, HeldOutOptions, OrderOptions, PrepareOptions
from glmtune.core.config.options.fields import (
    ALTERNATIVES,
    METHOD_OPTIONS,
    Count,
    Index,
    MethodName,
    Options,
    Paths,
    flag,
    option,
)
from glmtune.core.config.options.model import ModelOptions
from glmtune.core.config.options.plan import EngineOptions, PlanOptions
from glmtune.core.config.options.run import RunOptions
from glmtune.core.config.options.scoring import DecodingOptions, EvalOptions, RunEvalOptions
from glmtune.core.config.options.training import MethodOptions, RecipeOptions
from glmtune.core.config.options.using import ChatOptions, ExportOptions, ServeOptions


class TrainOptions(
    RunOptions,
    EngineOptions,
    PlanOptions,
    RecipeOptions,
    MethodOptions,
    HeldOutOptions,
    OrderOptions,
    DataOptions,
    ModelOptions,
):
    """Fine-tune a model into a run folder."""

    @property
    def keeps_best(self) -> bool:
        """Whether best/ is kept if there is evaluation data. By default only for an adapter, which is small."""
        if self.keep_best is not None or self.patience:
            return bool(self.keep_best or self.patience)
        has_folder = any(Path(name).is_dir() for name in self.data)  # It may have validation files.
        return self.method in ("lora", "ptuning") and bool(
            self.eval_data or self.eval_fraction or self.split or has_folder
        )

    @property
    def shares_prefixes(self) -> bool:
        """Not with dropout in the layers, where each example has masks of its own."""
        return self.share_starts and not self.model_dropout and not (self.method == "lora" and self.lora_dropout)

    @property
    def allows_lanes(self) -> bool:
        """Not where threads would share dropout's generator, or each lane's own gradients would be large."""
        is_small = self.method == "lora" or (self.method == "ptuning" and not self.prefix_projection)
        dropout = self.lora_dropout if self.method == "lora" else self.prefix_dropout
        return is_small and not (dropout or self.model_dropout or self.compile)


class PlanCommandOptions(TrainOptions):
    """Say whether and how a training job fits, without loading weights."""

    data: Paths = option([], "as for train (default: assume that every example has --max-length tokens)")


class InspectOptions(TrainOptions):
    """Show what the model will see, with the targets highlighted."""

    limit: Index | None = option(None, "rows to show (default: 5, or all those of --step)")
    step: Count | None = option(None, "show the rows of this training step")


COMMANDS: dict[str, type[Options]] = {
    "train": TrainOptions,
    "plan": PlanCommandOptions,
    "eval": EvalOptions,
    "inspect": InspectOptions,
    "chat": ChatOptions,
    "prepare": PrepareOptions,
    "export": ExportOptions,
    "serve": ServeOptions,
}
