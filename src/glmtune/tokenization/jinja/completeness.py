"""Find the parts of a record that a chat template left out."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from glmtune.core.chat.conversation import Call, Message
from glmtune.tokenization.jinja.tool_format import typed_tools

_SHOWN_CHARACTERS = 40


def has(written: str, text: str, times: int = 1) -> bool:
    """Whether `written` contains `text`, allowing for trimming, indenting and quoting."""
    if written.count(text) >= times:
        return True
    quoted = (json.dumps(text, ensure_ascii=False), json.dumps(text), repr(text))
    squeezed = _squeezed(written)
    return any(squeezed.count(_squeezed(form)) >= times for form in (text, *(each[1:-1] for each in quoted)))


def missing_call(written: str, calls: Iterable[Call], verbatim: bool) -> str | None:
    """Describe the first missing call name or argument. `verbatim` arguments are not parsed."""
    wanted: Counter[tuple[str, str]] = Counter()
    for call in calls:
        wanted["the name of its call of", call.name] += 1
        leaves = [call.arguments] if verbatim else _leaves(json.loads(call.arguments))
        wanted.update(("its call's argument", leaf) for leaf in leaves)
    lacking = (f"{what} {shown(text)}" for (what, text), times in wanted.items() if not has(written, text, times))
    return next(lacking, None)


def missing_tool(written: str, message: Message) -> str | None:
    for tool in typed_tools(message.tools) if message.tools else ():
        schema = tool["function"] if isinstance(tool.get("function"), dict) else {"name": tool["type"]}
        parameters = schema.get("parameters")
        properties = parameters.get("properties") if isinstance(parameters, dict) else None
        name = str(schema.get("name", ""))
        if not has(written, name):
            return f"its tool {shown(name)}"
        for text in (schema.get("description"), *(properties if isinstance(properties, dict) else ())):
            if isinstance(text, str) and not has(written, text):
                return f"{shown(text)} of its tool {shown(name)}"
    return None


def shown(text: str) -> str:
    return repr(text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "…")


def _leaves(value: Any) -> Iterator[str]:
    """Yield keys, strings and numbers. Templates spell true, false and null variously."""
    if isinstance(value, dict | list):
        for inner in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _leaves(inner)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _squeezed(text: str) -> str:
    return "".join(text.split())
