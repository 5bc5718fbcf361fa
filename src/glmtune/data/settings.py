"""The settings that builders pass down in place of a command's options."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from glmtune.core.chat.columns import TrainedColumns


@dataclass(frozen=True)
class ReadSettings:
    """How files are read into records. Its `repr` is part of the token store's key."""

    is_sft: bool
    encoding: str | None
    sheet: str | None
    text_column: str | None
    text_unit: str
    converter: str | None
    skip_bad_records: bool = field(repr=False)
    requires_reasoning_column: bool = field(repr=False)
    data_workers: int | None = field(default=None, repr=False)
    prompt_column: Sequence[str] = ()
    response_column: str | None = None
    history_column: str | None = None
    reasoning_column: str | None = None
    trained: TrainedColumns | None = None
    """The columns of the result in use. They are tried first, where the options above do not replace them."""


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
