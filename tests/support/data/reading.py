"""Sample records, and helpers that write a data file and read it back."""

import csv
import io
import json
import logging

from glmtune.builders.data.datasets import load_training_data
from glmtune.builders.data.settings import read_settings
from glmtune.builders.setup import Setup
from glmtune.core.chat.conversation import Judged
from glmtune.core.config.options import DataOptions, TrainOptions
from glmtune.data.formats.paired_files import TRAINING_SPLITS
from glmtune.data.report import DataReport, Omission
from glmtune.data.schemas.conversations import Document, ItemReader
from glmtune.data.sources import find_source

ROWS = [["北京的天气，如何", 'It is "fine",\n很好'], ["a; b", "007"], ["NA", "1e5"]]
EXPECTED = [[f"u:{prompt}", f"a*{reply}"] for prompt, reply in ROWS]
RECORDS = [{"prompt": prompt, "response": reply} for prompt, reply in ROWS]
HEADER = ["prompt", "response"]


class Reader:
    """Reads a file: a conversation as `u:question` and `a*trained reply`, a document as its text."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, content, name="d.json", **options):
        content = "\n".join(map(json.dumps, content)) if isinstance(content, list) else content
        (self.folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return self.path(self.folder / name, **options)

    def path(self, path, **options):
        items = ItemReader(
            find_source(str(path), TRAINING_SPLITS).files, read_settings(DataOptions(data=path, **options))
        )
        every = list(items)
        self.notes = "\n".join(text for _, text in items.notes.lines())
        self.warnings = "\n".join(text for level, text in items.notes.lines() if level >= logging.WARNING)
        self.report = DataReport.of(item for item in every if isinstance(item, Omission))
        if not options.get("skip_bad_records"):
            self.report.refuse_bad_records()
        found = [item for item in every if not isinstance(item, Omission)]
        self.found = found
        self.lines = [each.origin.rpartition(":")[2] for each in found]
        return list(map(_shown, found))


def _shown(item):
    if isinstance(item, Judged):
        return [[*_shown(side), label] for side, label in zip(item.conversations, item.labels, strict=True)]
    if isinstance(item, Document):
        return item.text
    return [m.role[0] + ("*" if m.trained else ":") + m.text for m in item.messages]


def table(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def load(**given):
    options = TrainOptions(**given)
    return load_training_data(options, Setup(options))
