"""An entry of `dataset_info.json`: where a data set is, and what its columns and roles are called."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from glmtune.core.errors import InputError, first_few, nearest
from glmtune.core.storage.files import read_json_object

_REFERENCE = re.compile(r"((?:.*[/\\])?dataset_info\.json)(?::(.+))?")
_NOT_READ = {
    "om_hub_url": ("is only on the Modelers hub", "Download it, and give its file_name."),
    "script_url": ("is made by a script, and glmtune runs no code from a data folder", "Save its records to a file."),
    "cloud_file_name": ("is in cloud storage", "Download it, and give its file_name."),
}


class _Names(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")


class ColumnNames(_Names):
    """The column of each part of a record. A part that has none is not read."""

    prompt: str | None = None
    query: str | None = None
    response: str | None = None
    history: str | None = None
    messages: str = "conversations"
    system: str | None = None
    tools: str | None = None
    images: str | None = None
    videos: str | None = None
    audios: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    kto_tag: str | None = None


class Tags(_Names):
    """The two keys of a message, and the name of each role."""

    role_tag: str = "from"
    content_tag: str = "value"
    user_tag: str = "human"
    assistant_tag: str = "gpt"
    observation_tag: str | None = "observation"
    function_tag: str | None = "function_call"
    system_tag: str | None = "system"


ALPACA_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output"}


class DatasetEntry(_Names):
    file_name: str | None = None
    hf_hub_url: str | None = None
    ms_hub_url: str | None = None
    subset: str | None = None
    split: str = "train"
    folder: str | None = None
    num_samples: PositiveInt | None = None
    formatting: Literal["alpaca", "sharegpt", "openai"] = "alpaca"
    ranking: bool = False
    columns: ColumnNames = ColumnNames()
    tags: Tags = Tags()

    def unknown_keys(self) -> Iterator[tuple[str, str | None]]:
        """Yield each key that has no meaning, with the one that it may misspell."""
        for part in (self, self.columns, self.tags):
            for key in sorted((part.model_extra or {}).keys() - {*_NOT_READ, "file_sha1"}):
                yield key, nearest(key, type(part).model_fields)

    def is_header(self, names: Sequence[str]) -> bool:
        """Whether a row of a table holds the names of its columns."""
        columns = self.columns
        return ((columns.prompt or columns.query) if self.formatting == "alpaca" else columns.messages) in names

    def hub_name(self, prefers_modelscope: bool) -> str | None:
        """The `--data` value that downloads it. As in LLaMA-Factory, a hub comes before `file_name`."""
        if self.ms_hub_url and (prefers_modelscope or not self.hf_hub_url):
            repository = f"ms:{self.ms_hub_url}"
        elif self.hf_hub_url:
            repository = f"hf://datasets/{self.hf_hub_url}"
        else:
            return None
        folder, subset = f"/{self.folder}" if self.folder else "", f":{self.subset}" if self.subset else ""
        return f"{repository}{folder}{subset}@{self.split}"


def find_entry(name: str) -> tuple[Path, DatasetEntry] | None:
    """The folder and the entry that `FOLDER/dataset_info.json:NAME` stands for. None for any other name."""
    if not (match := _REFERENCE.fullmatch(name)):
        return None
    path, wanted = Path(match[1]), match[2]
    entries = read_json_object(path, by_hand=True)
    if not wanted:
        raise InputError(f"{path} lists data sets: {first_few(entries, 6)}.", f"Choose one, as in {path}:NAME.")
    if wanted not in entries:
        likely = nearest(wanted, entries)
        remedy = f"Did you mean {likely}?" if likely else f"It has {first_few(entries, 6) or 'none'}."
        raise InputError(f"{path} has no data set {wanted}.", remedy)
    return path.parent, _checked(entries[wanted], name)


def _checked(written: Any, place: str) -> DatasetEntry:
    if not isinstance(written, dict):
        raise InputError(f"{place} is not a JSON object.", 'Write it as {"file_name": "FILE"}.')
    try:
        entry = DatasetEntry.model_validate({key: value for key, value in written.items() if value is not None})
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise InputError(f"{place}: {'; '.join(problems)}.", "Correct that entry.") from error
    if not entry.hub_name(False):
        for key in filter(written.get, _NOT_READ):
            raise InputError(f"{place} {_NOT_READ[key][0]}.", _NOT_READ[key][1])
        if not entry.file_name:
            raise InputError(f"{place} does not say where the data is.", "Give file_name, hf_hub_url or ms_hub_url.")
    if not re.fullmatch(r"[\w.]+", entry.split) or (entry.split != "train" and not entry.hub_name(False)):
        raise InputError(
            f"{place}: split {entry.split} is not the name of a split on a hub.",
            "Leave it out. num_samples and --max-samples take part of a data set.",
        )
    columns = entry.columns
    defaults = {"chosen": "chosen", "rejected": "rejected"} if entry.ranking else {}
    if not (columns.prompt or columns.query):
        defaults |= ALPACA_COLUMNS
    missing = {part: column for part, column in defaults.items() if not getattr(columns, part)}
    return entry.model_copy(update={"columns": columns.model_copy(update=missing)})
