"""The columns and first rows of a data file, read by training's own readers, before any model is chosen."""

from collections.abc import Mapping
from contextlib import closing
from itertools import islice
from typing import Any

from glmtune.builders.data.settings import read_settings
from glmtune.core.config.options import DataOptions
from glmtune.core.config.resolve import resolve
from glmtune.core.storage.cells import cell_text
from glmtune.data.dataset_info.entries import find_entry
from glmtune.data.formats.paired_files import TRAINING_SPLITS
from glmtune.data.formats.readers import read_records
from glmtune.data.formats.records import Notes, ReadContext, Unusable
from glmtune.data.hub_datasets import HUB_DATASET
from glmtune.data.schemas.columns import LayoutDetector
from glmtune.data.schemas.conversations import task_layouts
from glmtune.data.schemas.unknown_layouts import unknown_layout
from glmtune.data.sources import find_source
from glmtune.web.jobs.confinement import confine
from glmtune.web.workspace import Workspace

_MAX_COLUMNS, _MAX_CELL_CHARACTERS = 200, 300
_RECORDS_SEARCHED, _ROWS_SHOWN = 50, 6


def first_rows(given: Mapping[str, Any], workspace: Workspace) -> dict[str, Any]:
    """Show the first `data` of the options `given`. `known` lists the columns that are used without being named."""
    confine(DataOptions, given, workspace)
    options = resolve(DataOptions, None, given)
    confine(DataOptions, options.model_dump(), workspace)
    name = options.data[0]
    # Only a job downloads. A tokenized corpus has no files of records.
    is_on_a_hub = listed[1].hub_name(False) if (listed := find_entry(name)) else HUB_DATASET.fullmatch(name)
    if is_on_a_hub or not (files := find_source(name, TRAINING_SPLITS).files):
        return {"columns": [], "more_columns": 0, "rows": [], "known": [], "notes": []}
    settings, notes = read_settings(options), Notes()
    detector = LayoutDetector(task_layouts(settings), files[0].name)
    reader: Any = read_records(ReadContext.of(files[0], settings, detector.is_header, notes))
    with closing(reader):
        records = list(islice(reader, _RECORDS_SEARCHED))
    columns = list(dict.fromkeys(name for record in records for name in record.fields))
    if not columns:
        raise unknown_layout(files[0].name, records, settings)
    match, shown = detector.by_names(tuple(columns)), columns[:_MAX_COLUMNS]
    readable = [record.fields for record in records if record.fields][:_ROWS_SHOWN]
    return {
        "columns": shown,
        "more_columns": len(columns) - len(shown),
        "rows": [[_shown(fields.get(name)) for name in shown] for fields in readable],
        "known": list(match.columns.values()) if match else [],
        "notes": [text for _, text in notes.lines()],
    }


def _shown(value: Any) -> str:
    text = (value.shown or value.what) if isinstance(value, Unusable) else cell_text(value)
    return text[:_MAX_CELL_CHARACTERS] + "…" * (len(text) > _MAX_CELL_CHARACTERS)
