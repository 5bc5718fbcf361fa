"""Each option's one definition, behind its flag, YAML key and Python argument. Start with `base`."""

from pathlib import Path

from glmtune.core.config.options.base import ALTERNATIVES, OUTPUT, PLAN, RECIPE, Options, flag, option
from glmtune.core.config.options.data import DataOptions, HeldOutOptions, OrderOptions, PrepareOptions
from glmtune.core.config.options.deployment import ChatOptions, ExportOptions, ServeOptions, UiOptions
from glmtune.core.config.options.evaluation import DecodingOptions, EvalOptions, RunEvalOptions
from glmtune.core.config.options.fields import Count, Index, MethodName, Paths
from glmtune.core.config.options.model import ModelOptions
from glmtune.core.config.options.objective import DistillationOptions, ObjectiveOptions, RewardOptions, SamplingOptions
from glmtune.core.config.options.plan import CheckOptions, EngineOptions, PlanOptions
from glmtune.core.config.options.prediction import PredictOptions
from glmtune.core.config.options.run import CompareOptions, RunOptions
from glmtune.core.config.options.training import MethodOptions, RecipeOptions


class TrainOptions(
    RunOptions,
    EngineOptions,
    PlanOptions,
    RecipeOptions,
    SamplingOptions,
    RewardOptions,
    DistillationOptions,
    ObjectiveOptions,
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
            self.eval_data or self.held_out_amount or self.split or has_folder
        )

    @property
    def shares_prefixes(self) -> bool:
        """Whether shared prefixes are computed once. Dropout prevents it: each example has its own masks."""
        return self.share_starts and not self.model_dropout and not (self.method == "lora" and self.lora_dropout)

    @property
    def allows_concurrent_micro_batches(self) -> bool:
        """Whether micro-batches may run concurrently, which needs small gradients and no random numbers."""
        is_small = self.method == "lora" or (self.method == "ptuning" and not self.prefix_projection)
        return is_small and not (self.has_dropout or self.compile)

    @property
    def has_dropout(self) -> bool:
        own = {"lora": self.lora_dropout, "ptuning": self.prefix_dropout}.get(self.method)
        return bool(own or self.model_dropout)


class PlanCommandOptions(TrainOptions):
    """Say whether and how a training job fits and how long it takes, without loading weights."""

    data: Paths = option(RECIPE, [], "as for train (default: assume that every example has --max-length tokens)")
    gpu: str | None = option(PLAN, None, 'plan for this card, such as "RTX 4090" or "A100 80GB"; it need not be here')


class InspectOptions(TrainOptions):
    """Show what the model will see, with the targets highlighted."""

    limit: Index | None = option(OUTPUT, None, "examples to show (default: 5, or all those of --step)")
    step: Count | None = option(OUTPUT, None, "show the examples of this training step")


COMMANDS: dict[str, type[Options]] = {
    "train": TrainOptions,
    "plan": PlanCommandOptions,
    "eval": EvalOptions,
    "predict": PredictOptions,
    "inspect": InspectOptions,
    "compare": CompareOptions,
    "chat": ChatOptions,
    "prepare": PrepareOptions,
    "export": ExportOptions,
    "serve": ServeOptions,
    "check": CheckOptions,
    "ui": UiOptions,
}
_ALIASES = {kind.spec(name).alias: name for kind in COMMANDS.values() for name in kind.model_fields}


def canonical_name(typed: str) -> str:
    """The field's name for a flag or key, which may have hyphens or be an alias."""
    name = typed.replace("-", "_")
    return _ALIASES.get(name, name)
