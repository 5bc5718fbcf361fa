"""Find the option that an error is about, so that the page can show it beside that field."""

import re
from collections.abc import Mapping
from typing import Any

from glmtune.core.config.options import canonical_name

_FLAG = re.compile(r"(?<![\w-])--(?:no-(?!repeat))?([a-z][a-z0-9-]*)")
_LIST_OF_MISTAKES = re.compile(r"The options have [\d,]+ mistakes:\n")
_NAMED_BY_VALUE = ("data", "eval_data", "model", "adapter", "output")


def refusals_in(error: str, options: Mapping[str, Any]) -> list[dict[str, str | None]]:
    """Split an error into its mistakes, each with its `message`, and its `option` if one can be told."""
    heading = _LIST_OF_MISTAKES.match(error)
    messages = [line.strip() for line in error[heading.end() :].splitlines()] if heading else [error]
    return [{"option": _option_of(message, options), "message": message} for message in messages]


def _option_of(message: str, options: Mapping[str, Any]) -> str | None:
    """The cause comes first, so take the first flag, or the first file or model that the message names."""
    mentions = [(match.start(), canonical_name(match[1])) for match in _FLAG.finditer(message)]
    for name in _NAMED_BY_VALUE:
        values = options.get(name) or []
        for value in values if isinstance(values, list) else [values]:
            if match := re.search(rf"(?<!\S){re.escape(str(value))}(?![\w-])", message):
                mentions.append((match.start(), name))
    return min(mentions)[1] if mentions else None
