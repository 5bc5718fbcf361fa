"""Options for decoding and for `eval`."""

from typing import Self

from pydantic import model_validator

from glmtune.core.config.options.base import OUTPUT, PLAN, RECIPE, Options, option
from glmtune.core.config.options.data import DataOptions
from glmtune.core.config.options.fields import (
    Biases,
    Count,
    Fraction,
    Functions,
    Index,
    NonNegative,
    Paths,
    PathText,
    Penalty,
    Positive,
    Seed,
)
from glmtune.core.config.options.model import ModelOptions
from glmtune.core.config.options.objective import DistillationOptions, ObjectiveOptions, RewardOptions
from glmtune.core.config.options.plan import EngineOptions, PlanOptions
from glmtune.core.config.options.training import RecipeOptions


class DecodingOptions(Options):
    """decoding"""

    max_new_tokens: Count = option(RECIPE, 256, "maximum tokens per reply")
    temperature: NonNegative = option(RECIPE, 0.0, "sampling temperature; 0 is greedy")
    top_p: NonNegative = option(RECIPE, 1.0, "probability mass for nucleus sampling", le=1)
    top_k: Index = option(RECIPE, 0, "sample from the k likeliest tokens; 0 for all")
    repetition_penalty: Positive = option(RECIPE, 1.0, "above 1 penalises tokens already in the reply")
    presence_penalty: Penalty = option(RECIPE, 0.0, "subtracted from the logit of each token already in the reply")
    frequency_penalty: Penalty = option(RECIPE, 0.0, "subtracted from a token's logit for each time it is in the reply")
    logit_bias: Biases = option(RECIPE, [], "ID=BIAS: add BIAS, from -100 to 100, to that token's logit; repeatable")
    no_repeat_ngram_size: Index = option(RECIPE, 0, "never repeat an n-gram of this size in a reply; 0 for off")
    min_new_tokens: Index = option(RECIPE, 0, "minimum tokens per reply")
    num_beams: Count = option(RECIPE, 1, "beam search width; 1 for off")
    length_penalty: float = option(RECIPE, 1.0, "divide a beam's score by its length to this power", ge=-10, le=10)
    seed: Seed = option(RECIPE, 42, "random seed for sampling")

    @model_validator(mode="after")
    def _beams_do_not_sample(self) -> Self:
        if self.num_beams > 1 and self.temperature:
            raise ValueError("--num-beams searches and --temperature samples: give one of them")
        return self


class EvalOptions(
    DecodingOptions,
    EngineOptions,
    PlanOptions,
    DistillationOptions,
    RewardOptions,
    ObjectiveOptions,
    DataOptions,
    ModelOptions,
):
    """Measure the loss on a data set, and score generated replies."""

    generate: bool = option(OUTPUT, False, "also generate each record's last reply and score it")
    predictions: PathText | None = option(
        OUTPUT, None, "file for the replies: .jsonl, .json, .csv, .tsv, .xlsx or .parquet"
    )
    metric: Functions = option(OUTPUT, [], "FILE.py:NAME, a function that scores the replies; repeatable")
    worst_replies: Index = option(OUTPUT, 5, "wrong replies to list, the worst first")
    batch_size: Count = option(PLAN, 16, "replies generated at once")
    compare_base: bool = option(OUTPUT, False, "also score the model without its --adapter")

    @property
    def generates(self) -> bool:
        """Whether replies are compared with the records' own. Under GRPO they are rewarded instead."""
        return bool(self.generate or self.predictions or self.metric) and self.task != "grpo"

    @model_validator(mode="after")
    def _there_is_a_base(self) -> Self:
        if self.compare_base and not self.adapter:
            raise ValueError("--compare-base needs an --adapter to leave out: give one, or run eval on each --model")
        return self


class RunEvalOptions(EvalOptions):
    """The options of `eval` with a training file. The added fields come from that file or its run, never from flags."""

    finds_held_out: bool = option(RECIPE, False, "`data` is the training data: score what the run held out")
    eval_data: Paths = option(RECIPE, [], "as for train")
    eval_fraction: Fraction | None = option(RECIPE, None, "as for train")
    eval_size: Count | None = option(RECIPE, None, "as for train")
    data_weights: list[Positive] = option(RECIPE, [], "as for train")
    training_seed: Seed = option(RECIPE, RecipeOptions.model_fields["seed"].default, "train's --seed")
    training_fingerprint: str | None = option(RECIPE, None, "hash of the training tokens")
    started: str | None = option(RECIPE, None, "the run's date, which some chat templates use")

    @property
    def held_out_amount(self) -> float | None:
        """As for train."""
        return self.eval_size or self.eval_fraction
