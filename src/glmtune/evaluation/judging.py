"""From generated ids to `eval`'s result: parse the replies, save them, and score them."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

from glmtune.core.chat.parsing.reply import ParsedReply
from glmtune.core.chat.template import Template
from glmtune.core.example import Example
from glmtune.core.storage.table_files import TableFile
from glmtune.evaluation.cases import Case
from glmtune.evaluation.predictions import prediction_rows, rescue
from glmtune.evaluation.summary import Summary
from glmtune.evaluation.user_metrics import MetricError, UserMetric
from glmtune.generation.continuation import Reply
from glmtune.tokenization.replies import parse_reply

log = logging.getLogger(__name__)


def judge(
    cases: Sequence[Case],
    prompts: Sequence[Example],
    generated: Sequence[Sequence[Reply]],
    template: Template,
    trained_labels: Collection[str],
    own_metrics: Sequence[UserMetric],
    table: TableFile | None,
    worst: int,
) -> list[dict[str, Any]]:
    """Return the result keys for each model's replies: the tuned model's, then any base model's."""
    parsed = [
        [
            parse_reply(template, prompt, reply.ids, reply.stopped, case.tools)
            for case, prompt, reply in zip(cases, prompts, replies, strict=True)
        ]
        for replies in generated
    ]
    stopped = [[reply.stopped for reply in replies] for replies in generated]
    _warn_of_missing_answers(parsed[0], stopped[0])
    records = sum(case.is_last for case in cases)
    rows = prediction_rows(cases[:records], *(replies[:records] for replies in parsed))
    if table:  # Before any of the user's code runs.
        table.write(rows)

    summaries = [Summary(cases, *own, template, trained_labels) for own in zip(parsed, stopped, strict=True)]
    results = [summary.as_json() for summary in summaries]
    results[0]["worst"] = summaries[0].worst(worst)
    for result, replies, whose in zip(results, parsed, ("", " for the base model"), strict=False):
        for metric in own_metrics:
            try:
                result["metrics"] |= metric(cases[:records], [reply.shown for reply in replies[:records]])
            except MetricError as error:
                log.warning("--metric %s failed%s, so it has no score: %s.", metric.reference, whose, error)
                result["metrics"][metric.name] = None
    if not table and any(None in result["metrics"].values() for result in results):
        log.warning("The replies are saved in %s.", rescue(rows))
    return results


def _warn_of_missing_answers(replies: Sequence[ParsedReply], stopped: Sequence[bool]) -> None:
    if cut := sum(not (reply.shown or ended) for reply, ended in zip(replies, stopped, strict=True) if reply.reasoning):
        log.warning("%d replies were cut off while reasoning, so they have no answer. Raise --max-new-tokens.", cut)
