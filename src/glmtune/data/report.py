"""Report every record that was skipped or truncated."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from glmtune.core.errors import InputError, first_few
from glmtune.core.system.messages import escape_line

log = logging.getLogger(__name__)

_SHOWN_PROBLEMS = 5
_MANY_CUT_REPLIES = 0.05


class Omission(NamedTuple):
    origin: str
    cause: str
    is_bad: bool = False
    """Whether it is an error without `--skip-bad-records`."""


@dataclass
class DataReport:
    bad: list[str] = field(default_factory=list)
    """`file:line: cause` for each record that could not be read."""
    skipped: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """Each record's `file:line`, by reason."""
    truncated: Sequence[str] = field(default_factory=list)
    cut_replies: int = 0
    altered_replies: int = 0
    """Replies that change when encoded and decoded."""
    _alteration: str = ""

    @classmethod
    def of(cls, omissions: Iterable[Omission]) -> "DataReport":
        report = cls()
        for origin, cause, is_bad in omissions:
            if is_bad:
                report.bad.append(f"{origin}: {cause}")
            else:
                report.skipped[cause].append(origin)
        return report

    def show_alteration(self, origin: str, reply: str, decoded: str) -> None:
        pairs = enumerate(zip(reply, decoded, strict=False))
        first = next((at for at, pair in pairs if pair[0] != pair[1]), len(decoded))
        around = slice(max(first - 10, 0), first + 15)
        self._alteration = f"At {origin}, {reply[around]!r} becomes {decoded[around]!r}."

    @property
    def skipped_count(self) -> int:
        return len(self.bad) + sum(map(len, self.skipped.values()))

    def refuse_bad_records(self) -> None:
        if self.bad:
            count = f"{len(self.bad)} records" if len(self.bad) > 1 else "1 record"
            raise InputError(
                "\n".join([f"{count} cannot be used:", *(f"  {problem}" for problem in self.bad[:_SHOWN_PROBLEMS])]),
                "Fix them, or pass --skip-bad-records to go on without them.",
            )

    def lines(self) -> list[str]:
        skipped = [f"{place}: {reason}" for reason, places in self.skipped.items() for place in places]
        lines = [f"skipped {line}" for line in self.bad + skipped] + [f"cut {place}" for place in self.truncated]
        return list(map(escape_line, lines))

    def skip_summaries(self) -> list[str]:
        summaries = [
            f"Skipped {len(places)} ({reason}): {first_few(places)}." for reason, places in self.skipped.items()
        ]
        if self.bad:
            summaries.append(f"Skipped {len(self.bad)} (bad records): {first_few(self.bad, _SHOWN_PROBLEMS)}.")
        return summaries

    def log_summary(self, examples: int, max_length: int) -> None:
        for summary in self.skip_summaries():
            log.warning("%s", summary)
        if self.altered_replies:
            count = f"{self.altered_replies} replies" if self.altered_replies > 1 else "1 reply"
            log.warning("The tokenizer alters %s, and the model learns the altered text. %s", count, self._alteration)
        if self.truncated:
            log.info("Cut %d to --max-length %d: %s.", len(self.truncated), max_length, first_few(self.truncated))
        if self.cut_replies and self.cut_replies >= _MANY_CUT_REPLIES * examples:
            log.warning(
                "%d of %d replies lose their end, which teaches the model to stop in mid-sentence. "
                "Raise --max-length, or use --overflow skip.",
                self.cut_replies,
                examples,
            )
