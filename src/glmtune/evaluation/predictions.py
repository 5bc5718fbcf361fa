"""The `--predictions` table: each record's reply beside its reference."""

from collections.abc import Sequence
from pathlib import Path

from glmtune.core.chat.conversation import Conversation
from glmtune.core.chat.reasoning import split_reasoning
from glmtune.core.chat.template import Template
from glmtune.core.config.options import EvalOptions, RunEvalOptions
from glmtune.core.errors import InputError
from glmtune.core.storage.table_files import TableFile
from glmtune.evaluation.scoring import Outputs


def open_predictions(options: EvalOptions) -> TableFile | None:
    """Check the file now, so that a bad name does not cost a whole evaluation."""
    if not options.predictions:
        return None
    path = Path(options.predictions)
    data = [*options.data, *(options.eval_data if isinstance(options, RunEvalOptions) else ())]
    if path.resolve() in {Path(name).resolve() for name in data}:
        raise InputError(f"--predictions {path} would replace the data.", "Choose another name.")
    return TableFile(path, "--predictions")


def reference_answer(conversation: Conversation, template: Template) -> str:
    reply = conversation.messages[-1]
    return reply.text.lstrip() if reply.reasoning else split_reasoning(reply.text, template.markers).text


def prediction_rows(
    conversations: Sequence[Conversation], references: list[str], tuned: Outputs, base: Outputs | None
) -> list[dict[str, str]]:
    columns = {"prediction": [reply.text for reply in tuned.replies], "reference": references}
    columns["record"] = [conversation.origin for conversation in conversations]
    if base:
        columns["base_prediction"] = [reply.text for reply in base.replies]
    for name, outputs in (("reasoning", tuned), ("base_reasoning", base)):
        if outputs and any(reply.reasoning for reply in outputs.replies):
            columns[name] = [reply.reasoning for reply in outputs.replies]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
