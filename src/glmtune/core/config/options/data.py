"""Which records, how they are read, and in what order they are learnt."""

import codecs
import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from glmtune.core.config.options.fields import (
    Count,
    Index,
    Names,
    Options,
    Paths,
    PathText,
    Positive,
    Share,
    flag,
    option,
    split_commas,
)
from glmtune.core.config.options.model import ModelOptions
from glmtune.core.config.user_code import split_reference

_BLEND = re.compile(r"(?:(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?\s+\S+(?:\s+|$))+")
_TASKS_OF_OPTION = {
    "split": ("pretrain", "infill"),
    "consumed_samples": ("pretrain", "infill"),
    "order": ("pretrain",),
    "cross_document_attention": ("pretrain",),
    "boundary_loss": ("pretrain",),
    "prompt_column": ("sft",),
    "response_column": ("sft",),
    "history_column": ("sft",),
    "reasoning_column": ("sft",),
}


def split_shares(split: str) -> list[float]:
    """Of training, validation and test, read as Megatron reads them."""
    try:
        numbers = [float(number) for number in re.findall(r"[.0-9]+", split)]
    except ValueError:
        numbers = []
    if len(numbers) > 3 or not 0 < sum(numbers) < math.inf:
        raise ValueError("should be up to three shares, such as 98,2,0")
    return [number / sum(numbers) for number in [*numbers, 0.0, 0.0][:3]]


def _split(value: str) -> str:
    split_shares(value)
    return value


def _joined(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


def _encoding(value: str) -> str:
    try:
        "".encode(value)
    except (LookupError, ValueError) as error:
        raise ValueError("should be a text encoding, such as utf-8, gb18030, big5 or cp1252") from error
    return codecs.lookup(value).name


def _function(value: str) -> str:
    split_reference(value)
    return value


def _numbers(value: Any) -> Any:
    return split_commas([value] if isinstance(value, int | float) else value)


class FileOptions(Options):
    """data files"""

    data: Paths = Field(min_length=1, description="file, folder, glob, Megatron prefix or hf:NAME; repeatable")
    encoding: Annotated[str, AfterValidator(_encoding)] | None = option(
        None, "of text files with no byte order mark (default: UTF-8 or GB18030, detected)"
    )
    sheet: str | None = option(None, "of a workbook (default: the one with known columns)")
    text_column: str | None = option(None, "column of plain text (default: text)")
    text_unit: Literal["line", "paragraph", "file"] = option("line", "what one document is in a plain text file")
    converter: Annotated[PathText, AfterValidator(_function)] | None = option(
        None, "FILE.py:NAME, a function that turns each record into one of a known layout"
    )
    skip_bad_records: bool = option(False, "go on without records that cannot be read, and list them")

    @model_validator(mode="before")
    @classmethod
    def _unpack_blend(cls, values: Any) -> Any:
        """Megatron's `0.7 first 0.3 second`."""
        data = values.get("data") if isinstance(values, dict) else None
        blend = data[0] if isinstance(data, list) and len(data) == 1 else data
        if "data_weights" not in cls.model_fields or not isinstance(blend, str) or not _BLEND.fullmatch(blend):
            return values
        if len(blend) < 255 and Path(blend).exists():
            return values
        if values.get("data_weights"):
            raise ValueError("--data and --data-weights both give weights: give them once")
        return values | {"data": blend.split()[1::2], "data_weights": blend.split()[::2]}


class TaskOptions(Options):
    """what the data teaches"""

    task: Literal["sft", "pretrain", "infill"] = option("sft", "replies, the next token of text, or GLM's blanks")
    prompt_column: Names = option([], "column of the prompt; repeatable, joined by a line feed")
    response_column: str | None = option(None, "column of the reply")
    history_column: str | None = option(None, "column of earlier [prompt, reply] pairs")
    reasoning_column: str | None = option(
        None, "column of the last reply's reasoning; '' for none (default: reasoning_content, reasoning or thinking)"
    )
    overflow: Literal["truncate", "skip", "error"] = option("truncate", "what to do with an over-long example")
    data_workers: Count | None = option(None, "processes that tokenise (default: one a core, for large data)")
    split: Annotated[str, AfterValidator(_split), BeforeValidator(_joined)] | None = option(
        None, "shares of a corpus for training, validation and test, such as 98,2,0"
    )
    cross_document_attention: bool = option(False, "let the documents in a pre-training sample see each other")
    boundary_loss: bool | None = option(
        None, "train a document's end to predict the next one (default: if they see each other, or --order megatron)"
    )

    @model_validator(mode="after")
    def _options_suit_the_task(self) -> Self:
        for name, tasks in _TASKS_OF_OPTION.items():
            field = type(self).model_fields.get(name)
            if field and self.task not in tasks and getattr(self, name) != field.default:
                raise ValueError(f"{flag(name)} is for --task {' or '.join(tasks)}: change the task, or leave it out")
        return self


class DataOptions(TaskOptions, FileOptions):
    pass


class OrderOptions(Options):
    """mixing and order"""

    data_weights: Annotated[list[Positive], BeforeValidator(_numbers)] = option(
        [], "each --data's share of the examples, separated by commas (default: by size)"
    )
    order: Literal["shuffled", "megatron"] = option("shuffled", "of pre-training samples; the second is Megatron's")
    consumed_samples: Index = option(0, "pre-training samples to pass over, because another run has learnt them")

    @model_validator(mode="after")
    def _fits_the_data(self) -> Self:
        given = vars(self)
        if self.data_weights and len(self.data_weights) != len(given["data"]):
            raise ValueError(
                f"--data-weights has {len(self.data_weights)} weights for {len(given['data'])} --data: give one each"
            )
        if self.consumed_samples and not given["max_steps"]:
            raise ValueError("--consumed-samples needs --max-steps: give the steps that remain")
        if given["split"] and given["eval_fraction"]:
            raise ValueError("--split and --eval-fraction set the same thing: give one of them")
        return self


class HeldOutOptions(Options):
    """evaluation while training"""

    eval_data: Paths = option([], "file to evaluate on; repeatable")
    eval_fraction: Share | None = option(None, "share of the records of --data to hold out instead")
    eval_steps: Count | None = option(None, "steps between evaluations (default: a tenth of the run, 10 to 500)")


class PrepareOptions(FileOptions, ModelOptions):
    """Tokenise a corpus into Megatron's .bin and .idx files."""

    output: PathText = Field(description="the files' path, without .bin and .idx")
    overwrite: bool = option(False, "replace those files if they exist")
