"""Tell which task a record is for, when it is not for the one in use."""

from dataclasses import replace
from functools import lru_cache

from glmtune.core.errors import InputError
from glmtune.data.formats.records import Fields, Record
from glmtune.data.schemas.columns import LayoutDetector, Match
from glmtune.data.schemas.known_layouts import candidate_layouts
from glmtune.data.schemas.layouts import Columns, Text
from glmtune.data.schemas.preferences.known import holds_its_replies, preference_layouts
from glmtune.data.schemas.preferences.labels import as_label
from glmtune.data.schemas.preferences.layouts import Labelled, Pair
from glmtune.data.schemas.values import unpacked
from glmtune.data.settings import ReadSettings

FOR_PAIRS = "Use --task dpo, orpo or simpo."


class OtherTasks:
    """Recognizes records by the usual column names of each task."""

    def __init__(self, settings: ReadSettings) -> None:
        self._settings = settings
        usual = replace(settings.without_columns(), is_sft=True, text_column=None, prompt_column=settings.prompt_column)
        self._supervised, self._judged = _detectors(replace(usual, judged="labels", encoding=None, converter=None))

    def is_header(self, columns: tuple[str, ...]) -> bool:
        return bool(
            _by_names(self._judged, columns) or (self._settings.judged and _by_names(self._supervised, columns))
        )

    def refusal(self, record: Record, is_preference: bool = False) -> InputError | None:
        """The error for a record of another task. `is_preference` says that it is known to be preference data."""
        match, judged = self._preference(record.fields), self._settings.judged
        if match and isinstance(match.layout, Labelled) and judged != "labels":
            label = match.columns[match.layout.label]
            return InputError(
                f"{record.origin} is preference data, with one reply and a label in {label!r}.",
                "Use --task kto." + " For --task sft, keep only the desirable records, without it." * (not judged),
            )
        if match and isinstance(match.layout, Pair) and not judged:
            is_column = isinstance(match.layout.prompt, Columns) and len(match.layout.replies) > 1
            way = f"--response-column {match.columns[match.layout.replies[0]]!r}" if is_column else "a --converter"
            return InputError(
                f"{record.origin} is preference data, with a chosen and a rejected reply.",
                f"{FOR_PAIRS} To learn only the chosen replies with --task sft, give {way}.",
            )
        if is_preference:
            return InputError(f"{record.origin} is preference data.", f"{FOR_PAIRS} For labels, use --task kto.")
        supervised = judged and not match and _by_names(self._supervised, tuple(record.fields))
        if not supervised:
            return None
        if isinstance(supervised.layout, Text):
            return InputError(f"{record.origin} is plain text, with no replies to compare.", "Use --task pretrain.")
        if judged == "pairs" and "rejected" in record.fields:
            return InputError(f"{record.origin} has 'rejected', but no 'chosen'.", "Name that with --chosen-column.")
        lacks = "no rejected reply" if judged == "pairs" else "no label"
        options = "--chosen-column and --rejected-column" if judged == "pairs" else "--label-column"
        return InputError(
            f"{record.origin} is supervised data ({supervised.layout.name}), with {lacks}.",
            f"Use --task sft. If it is preference data with other column names, give {options}.",
        )

    def second_reply(self, fields: Fields) -> str | None:
        """The column of a supervised record that looks as if it held a rejected reply."""
        if not (match := self._preference(fields)) or not isinstance(match.layout, Pair):
            return None
        column = match.columns[match.layout.replies[-1]]
        return column if len(match.layout.replies) > 1 or len(unpacked(fields[column])) == 2 else None

    def negative_label(self, fields: Fields) -> str | None:
        """The column of a supervised record that looks as if it called the reply undesirable."""
        if not (match := self._preference(fields)) or not isinstance(match.layout, Labelled):
            return None
        return None if as_label(fields[column := match.columns[match.layout.label]]) else column

    def _preference(self, fields: Fields) -> Match | None:
        match = _by_names(self._judged, tuple(fields))
        if match and isinstance(match.layout, Labelled):
            return match if as_label(fields[match.columns[match.layout.label]]) is not None else None
        return match if match and holds_its_replies(match, fields) else None


@lru_cache(maxsize=4)
def _detectors(settings: ReadSettings) -> tuple[LayoutDetector, LayoutDetector]:
    return LayoutDetector(candidate_layouts(settings), ""), LayoutDetector(preference_layouts(settings), "")


def _by_names(detector: LayoutDetector, columns: tuple[str, ...]) -> Match | None:
    try:
        return detector.by_names(columns)
    except InputError:  # Two columns could be one that the task in use does not read.
        return None
