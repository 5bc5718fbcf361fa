"""The settings that builders pass down in place of a command's options."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from glmtune.core.chat.columns import TrainedColumns


@dataclass(frozen=True)
class ReadSettings:
    """How files are read into records. Its `repr` is part of the token store's key."""

    is_sft: bool
    """Whether records have prompts, as opposed to a corpus's documents."""
    encoding: str | None
    sheet: str | None
    text_column: str | None
    text_unit: str
    converter: str | None
    skip_bad_records: bool = field(repr=False)
    requires_reasoning_column: bool = field(repr=False)
    data_workers: int | None = field(default=None, repr=False)
    prompt_column: tuple[str, ...] = ()
    response_column: str | None = None
    chosen_column: str | None = None
    rejected_column: str | None = None
    label_column: str | None = None
    history_column: str | None = None
    reasoning_column: str | None = None
    trained: TrainedColumns | None = None
    """The columns of the result in use. They are tried first, where the options above do not replace them."""
    judged: Literal["pairs", "labels"] | None = None
    """The kind of preference data to read, if any. With "labels", a pair is read as two labelled replies."""
    max_samples: int | None = None
    mask_history: bool = False

    def without_columns(self) -> "ReadSettings":
        """The settings for a file whose columns `dataset_info.json` names."""
        named = [each for each in fields(self) if each.name.endswith("_column") and each.name != "text_column"]
        defaults: dict[str, Any] = {each.name: each.default for each in named}
        return replace(self, trained=None, **defaults)


@dataclass(frozen=True)
class OrderSettings:
    """How pre-training samples are blended and ordered."""

    seed: int
    data_weights: Sequence[float]
    epochs: float | None
    max_steps: int | None
    batch_size: int
    consumed_samples: int
    host_memory_limit: int | None
    mix_epoch: str = "first"
