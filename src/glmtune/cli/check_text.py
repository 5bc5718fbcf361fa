"""The result of `check` as text."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from glmtune.core.system.messages import escape_line


def check_lines(result: dict[str, Any]) -> Iterator[str]:
    checks = result["checks"]
    width = max(len(each["name"]) for each in checks)
    for each in checks:
        status = "FAILED" if each["status"] == "failed" else each["status"]
        yield escape_line(f"{status:7}  {each['name']:{width}}  {each['detail']}")
        if each["remedy"]:
            yield f"{'':{width + 11}}{each['remedy']}"
    counts = Counter(each["status"] for each in checks)
    tally = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
    yield f"\n{tally}, in {sum(each['seconds'] for each in checks):.0f} s."
