"""Options for data files, the task, mixing and validation data."""

import codecs
import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from glmtune.core.config.options.base import OUTPUT, PLAN, RECIPE, Options, flag, option
from glmtune.core.config.options.fields import (
    Count,
    Fraction,
    Function,
    Index,
    Names,
    Paths,
    PathText,
    Positive,
    split_commas,
)
from glmtune.core.config.options.model import ModelOptions
from glmtune.core.tasks import CORPUS_TASKS, PAIR_TASKS, PREFERENCE_TASKS, PROMPT_TASKS, TaskName

_BLEND = re.compile(r"(?:(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?\s+\S+(?:\s+|$))+")


def split_shares(split: str) -> list[float]:
    """Parse train, validation and test proportions as Megatron does."""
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


def _numbers(value: Any) -> Any:
    return split_commas([value] if isinstance(value, int | float) else value)


class FileOptions(Options):
    """data files"""

    data: Paths = option(
        RECIPE,
        ...,
        "file, folder, glob, Megatron prefix, hf:NAME, ms:NAME or dataset_info.json:NAME; repeatable",
        indirect=True,
        min_length=1,
    )
    encoding: Annotated[str, AfterValidator(_encoding)] | None = option(
        RECIPE, None, "encoding of text files without a byte order mark (default: detected)", indirect=True
    )
    sheet: str | None = option(RECIPE, None, "workbook sheet (default: the one with known columns)", indirect=True)
    text_column: str | None = option(RECIPE, None, "column of plain text (default: text)")
    text_unit: Literal["line", "paragraph", "file"] = option(RECIPE, "line", "what one document is in a text file")
    converter: Function | None = option(
        RECIPE, None, "FILE.py:NAME, a function that maps each record to a known schema", indirect=True
    )
    skip_bad_records: bool = option(RECIPE, False, "skip unreadable records, and list them", indirect=True)

    @model_validator(mode="before")
    @classmethod
    def _unpack_blend(cls, values: Any) -> Any:
        """Unpack Megatron's `0.7 first 0.3 second`."""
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
    """task"""

    task: TaskName = option(
        RECIPE,
        "sft",
        "supervised fine-tuning, next-token pre-training, GLM's blank infilling, preferences, rewards or distillation",
    )
    prompt_column: Names = option(
        RECIPE, [], "column of the prompt; repeatable, joined by a newline", tasks=PROMPT_TASKS
    )
    response_column: str | None = option(RECIPE, None, "column of the reply", tasks=("sft", "kto", "grpo", "distill"))
    chosen_column: str | None = option(RECIPE, None, "column of a pair's better reply", tasks=PAIR_TASKS)
    rejected_column: str | None = option(RECIPE, None, "column of a pair's worse reply", tasks=PAIR_TASKS)
    label_column: str | None = option(RECIPE, None, "column that says whether a reply is desirable", tasks=("kto",))
    history_column: str | None = option(RECIPE, None, "column of earlier [prompt, reply] pairs", tasks=PROMPT_TASKS)
    reasoning_column: str | None = option(
        RECIPE,
        None,
        "column of reasoning; '' for none (default: reasoning_content, reasoning or thinking)",
        tasks=PROMPT_TASKS,
    )
    max_samples: Count | None = option(
        RECIPE, None, "read only this many records of each --data and --eval-data", indirect=True
    )
    mask_history: bool = option(RECIPE, False, "learn only the last reply of a dialogue", tasks=("sft", "distill"))
    train_on_prompt: bool = option(RECIPE, False, "learn the prompt's tokens too", tasks=("sft", "distill"))
    train_on_turn_end: bool = option(
        RECIPE,
        False,
        "learn the line break after a reply's stop token too, as LLaMA-Factory does",
        tasks=("sft", *PREFERENCE_TASKS, "distill"),
    )
    overflow: Literal["truncate", "skip", "error"] = option(RECIPE, "truncate", "what to do past --max-length")
    data_workers: Count | None = option(PLAN, None, "tokenizer processes (default: one per core, for large data)")
    split: Annotated[str, AfterValidator(_split), BeforeValidator(_joined)] | None = option(
        RECIPE, None, "train, validation and test proportions of a corpus, such as 98,2,0", tasks=CORPUS_TASKS
    )
    cross_document_attention: bool = option(
        RECIPE, False, "let packed documents attend to each other", tasks=("pretrain",)
    )
    boundary_loss: bool | None = option(
        RECIPE,
        None,
        "predict across document ends (default: with cross-document attention or --order megatron)",
        tasks=("pretrain",),
    )

    @model_validator(mode="after")
    def _options_suit_the_task(self) -> Self:
        for name, field in type(self).model_fields.items():
            tasks = self.spec(name).tasks
            if tasks and self.task not in tasks and getattr(self, name) != field.default:
                raise ValueError(f"{flag(name)} is for --task {' or '.join(tasks)}: change the task, or leave it out")
        return self


class DataOptions(TaskOptions, FileOptions):
    pass


class OrderOptions(Options):
    """mixing and order"""

    data_weights: Annotated[list[Positive], BeforeValidator(_numbers)] = option(
        RECIPE, [], "mixing weight of each --data, comma-separated (default: by size)"
    )
    mix_epoch: Literal["first", "any", "all"] = option(
        RECIPE, "first", "an epoch of a mix ends when the first --data is used up, or any, or all", indirect=True
    )
    shuffle: bool = option(RECIPE, True, "shuffle the data in each epoch; off keeps the files' order")
    pack_examples: bool = option(
        RECIPE, False, "--batch-size counts packs of examples, each of up to --max-length tokens", tasks=("sft",)
    )
    order: Literal["shuffled", "megatron"] = option(
        RECIPE, "shuffled", "order of pre-training samples", tasks=("pretrain",)
    )
    consumed_samples: Index = option(
        RECIPE, 0, "pre-training samples to skip, which an earlier run trained on", tasks=CORPUS_TASKS
    )

    @model_validator(mode="after")
    def _fits_the_data(self) -> Self:
        given = vars(self)
        if self.data_weights and len(self.data_weights) != len(given["data"]):
            raise ValueError(
                f"--data-weights has {len(self.data_weights)} weights for {len(given['data'])} --data: give one each"
            )
        if self.consumed_samples and not given["max_steps"]:
            raise ValueError("--consumed-samples needs --max-steps: give the steps that remain")
        if self.pack_examples and self.data_weights:
            raise ValueError("--pack-examples does not go with --data-weights: leave one out")
        if self.mix_epoch != "first" and not self.data_weights:
            raise ValueError("--mix-epoch is for a mix: give --data-weights, or leave it out")
        if not self.shuffle and (self.data_weights or self.consumed_samples or self.order == "megatron"):
            raise ValueError(
                "--no-shuffle does not go with --data-weights, --order or --consumed-samples: leave one out"
            )
        for name in ("eval_fraction", "eval_size"):
            if given["split"] and given[name]:
                raise ValueError(f"--split and {flag(name)} set the same thing: give one of them")
        return self


class HeldOutOptions(Options):
    """validation"""

    eval_data: Paths = option(OUTPUT, [], "validation file; repeatable")
    eval_fraction: Fraction | None = option(RECIPE, None, "fraction of --data to hold out instead")
    eval_size: Count | None = option(RECIPE, None, "number of records of --data to hold out instead")
    eval_steps: Count | None = option(
        OUTPUT, None, "steps between evaluations (default: a tenth of the run, 10 to 500)", all_ranks=True
    )

    @property
    def held_out_amount(self) -> float | None:
        """How much of the training data is held out: a fraction, or from 1 up a number of records."""
        return self.eval_size or self.eval_fraction


class PrepareOptions(FileOptions, ModelOptions):
    """Tokenize a corpus into Megatron's .bin and .idx files."""

    output: PathText = option(OUTPUT, ..., "path of the files, without .bin and .idx")
    overwrite: bool = option(OUTPUT, False, "replace those files if they exist")
