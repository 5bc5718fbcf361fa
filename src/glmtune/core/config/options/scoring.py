"""Decoding, and the command that scores a model."""

from typing import Self

from pydantic import model_validator

from glmtune.core.config.options.data import DataOptions
from glmtune.core.config.options.fields import (
    Count,
    Index,
    NotNegative,
    Options,
    Paths,
    PathText,
    Positive,
    Seed,
    Share,
    option,
)
from glmtune.core.config.options.model import ModelOptions
from glmtune.core.config.options.plan import EngineOptions, PlanOptions
from glmtune.core.config.options.training import RecipeOptions


class DecodingOptions(Options):
    """decoding"""

    max_new_tokens: Count = option(256, "most tokens in a reply")
    temperature: NotNegative = option(0.0, "0 is greedy; above 0 samples")
    top_p: Positive = option(1.0, "sample from the likeliest tokens that make up this probability", le=1)
    top_k: Index = option(0, "sample from this many tokens; 0 for all")
    repetition_penalty: Positive = option(1.0, "above 1 discourages tokens that the reply already has")
    no_repeat_ngram_size: Index = option(0, "never repeat a run of this many tokens of the reply; 0 for no limit")
    min_new_tokens: Index = option(0, "fewest tokens in a reply")
    num_beams: Count = option(1, "above 1, beam search of this width")
    length_penalty: float = option(1.0, "a beam's score is divided by its length to this power", ge=-10, le=10)
    seed: Seed = option(42, "fixes the sampling")

    @model_validator(mode="after")
    def _beams_do_not_sample(self) -> Self:
        if self.num_beams > 1 and self.temperature:
            raise ValueError("--num-beams searches and --temperature samples: give one of them")
        return self


class EvalOptions(DecodingOptions, EngineOptions, PlanOptions, DataOptions, ModelOptions):
    """Measure the loss on a data set, and score generated replies."""

    generate: bool = option(False, "also generate each record's last reply and score it")
    predictions: PathText | None = option(
        None, "write the generated replies here: .jsonl, .json, .csv, .tsv, .xlsx or .parquet"
    )
    batch_size: Count = option(16, "replies generated at once")
    compare_base: bool = option(False, "also score the model without its --adapter")

    @model_validator(mode="after")
    def _there_is_a_base(self) -> Self:
        if self.compare_base and not self.adapter:
            raise ValueError("--compare-base needs an --adapter to leave out: give one, or run eval on each --model")
        return self


class RunEvalOptions(EvalOptions):
    """The options of `eval` with a training file. The added fields come from that file or its run, never from flags."""

    finds_held_out: bool = False
    """Whether `data` is the training data, and what the run held out is to be scored instead."""
    eval_data: Paths = option([], "as for train")
    eval_fraction: Share | None = None
    data_weights: list[Positive] = option([], "as for train")
    training_seed: Seed = RecipeOptions.model_fields["seed"].default
    training_fingerprint: str | None = None
    started: str | None = None
    """The run's date, which some chat templates put in the prompt."""
