"""The columns that a result's training read, which `eval` and `predict` look for first."""

from pydantic import BaseModel, ConfigDict


class PromptColumns(BaseModel):
    """How the prompts of one layout were made."""

    model_config = ConfigDict(frozen=True)

    prompt: tuple[str, ...]
    response: str
    joined: tuple[str, ...] = ()
    """The optional columns that the data had, and that were joined to the prompt."""


class TrainedColumns(BaseModel):
    """Training's column options, and the layouts that it found."""

    model_config = ConfigDict(frozen=True)

    prompt_column: tuple[str, ...] = ()
    response_column: str | None = None
    chosen_column: str | None = None
    rejected_column: str | None = None
    label_column: str | None = None
    history_column: str | None = None
    reasoning_column: str | None = None
    text_column: str | None = None
    layouts: tuple[PromptColumns, ...] = ()
    converter: str | None = None
    """The converter's name, for messages only. It is never run from here."""

    @property
    def options(self) -> dict[str, str | tuple[str, ...]]:
        """The column options that training was given."""
        return self.model_dump(exclude={"layouts", "converter"}, exclude_defaults=True)
