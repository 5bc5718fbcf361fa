"""The `--predictions` table: each record's reply beside its reference."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from glmtune.core.chat.parsing.reply import ParsedReply
from glmtune.core.config.options import EvalOptions, RunEvalOptions
from glmtune.core.errors import InputError
from glmtune.core.storage.table_files import TableFile
from glmtune.evaluation.cases import Case


def open_predictions(options: EvalOptions) -> TableFile | None:
    """Check the file now, so that a bad name does not cost a whole evaluation."""
    if not options.predictions:
        return None
    path = Path(options.predictions)
    data = [*options.data, *(options.eval_data if isinstance(options, RunEvalOptions) else ())]
    if path.resolve() in {Path(name).resolve() for name in data}:
        raise InputError(f"--predictions {path} would replace the data.", "Choose another name.")
    return TableFile(path, "--predictions")


def prediction_rows(
    cases: Sequence[Case], tuned: Sequence[ParsedReply], base: Sequence[ParsedReply] = ()
) -> list[dict[str, str]]:
    columns = {"prediction": [reply.shown for reply in tuned], "reference": [case.reference.shown for case in cases]}
    columns["record"] = [case.asked.origin for case in cases]
    if base:
        columns["base_prediction"] = [reply.shown for reply in base]
    for name, replies in (("reasoning", tuned), ("base_reasoning", base)):
        if any(reply.reasoning for reply in replies):
            columns[name] = [reply.reasoning for reply in replies]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def rescue(rows: list[dict[str, str]]) -> Path:
    """Write replies that would otherwise be lost to a new temporary folder."""
    path = Path(tempfile.mkdtemp(prefix="glmtune-")) / "predictions.jsonl"
    TableFile(path, "--predictions").write(rows)
    return path
