"""Options of `predict`."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from glmtune.core.config.options.base import OUTPUT, PLAN, RECIPE, Options, option
from glmtune.core.config.options.data import FileOptions
from glmtune.core.config.options.evaluation import DecodingOptions
from glmtune.core.config.options.fields import Count, Names, PathText, Text
from glmtune.core.config.options.model import ModelOptions
from glmtune.core.config.options.plan import PlanOptions


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _schema(value: Any) -> Any:
    """Parse a schema that is given as text, and not as a file's name."""
    try:
        is_inline = isinstance(value, dict) or (isinstance(value, str) and value.lstrip().startswith("{"))
        return json.loads(value if isinstance(value, str) else json.dumps(value)) if is_inline else value
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON ({error}); save it to a file, and name that") from error


class PromptOptions(Options):
    """prompts"""

    prompt_column: Names = option(RECIPE, [], "column of the prompt; repeatable (default: as in training)")
    response_column: str | None = option(RECIPE, None, "column of existing replies, which the model never sees")
    history_column: str | None = option(
        RECIPE, None, "column of earlier [prompt, reply] pairs (default: as in training)"
    )
    overflow: Literal["truncate", "skip", "error"] = option(
        RECIPE, "skip", "what to do with a prompt past --max-length; a skipped one keeps its row"
    )


class ConstraintOptions(Options):
    """bound answers"""

    trained_labels: bool = option(RECIPE, False, "answer only with one of the labels seen in training")
    label: Annotated[list[Text], BeforeValidator(_listed)] = option(
        RECIPE, [], "answer only with one of these labels; repeatable"
    )
    json_schema: Annotated[PathText | dict[str, Any], BeforeValidator(_schema)] | None = option(
        RECIPE, None, "answer only with JSON that fits this schema: a file, or the schema itself", indirect=True
    )

    @model_validator(mode="after")
    def _one_constraint(self) -> Self:
        given = self.trained_labels + bool(self.label) + (self.json_schema is not None)
        if given > 1:
            raise ValueError("--trained-labels, --label and --json-schema each bind the answer: give one of them")
        if given and getattr(self, "num_beams", 1) > 1:
            raise ValueError("--num-beams cannot search among bound answers: leave it out")
        if not all(label.strip() for label in self.label):
            raise ValueError("a --label is empty: leave it out")
        return self


class PredictOptions(ConstraintOptions, DecodingOptions, PlanOptions, PromptOptions, FileOptions, ModelOptions):
    """Answer each record of a file, and write a copy with the predictions."""

    output: PathText | None = option(OUTPUT, None, "file to write: .csv, .xlsx, .jsonl, .parquet, .tsv or .json")
    overwrite: bool = option(OUTPUT, False, "replace --output, unless it is this job's and unfinished")
    batch_size: Count = option(PLAN, 64, "replies generated at once")
    skip_bad_records: bool = option(OUTPUT, True, "keep an unreadable record's row, with the reason, and go on")


class LoadOptions(DecodingOptions, PlanOptions, ModelOptions):
    """The options of `glmtune.load`. Its decoding options are the defaults of each call."""

    batch_size: Count = option(PLAN, 32, "replies generated at once")
