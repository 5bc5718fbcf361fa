"""Read message content: text, or typed parts as in OpenAI, Anthropic, Mistral and LLaMA-Factory."""

import re
from dataclasses import dataclass, field
from typing import Any

from glmtune.core.chat.conversation import Role
from glmtune.core.errors import BadRecord
from glmtune.data.formats.records import Fields
from glmtune.data.schemas.media import check_parts
from glmtune.data.schemas.messages.calls import call_entries
from glmtune.data.schemas.messages.loss_flags import loss_flag
from glmtune.data.schemas.values import as_text, as_written, json_line, json_value

_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("reasoning", "thinking", "think", "reasoning_text"), "reasoning"),
    **dict.fromkeys(("tool_call", "tool_calls", "tool_use", "function_call"), "call"),
    **dict.fromkeys(("tool_result", "tool_response", "function_call_output"), "result"),
    "tools": "tools",
}
_MEDIA = re.compile(r"(input_|output_)?(image|audio|video|file|document)(_url|_path|_file)?|redacted_thinking")
_PAYLOADS = ("text", "value", "content", "output")


@dataclass
class Content:
    text: str = ""
    reasoning: list[str] = field(default_factory=list)
    calls: list[Any] = field(default_factory=list)
    """Calls in the form of OpenAI's `tool_calls`."""
    results: list[tuple[Any, str]] = field(default_factory=list)
    """Pairs of a call's id and its result."""
    tools: Any = None
    trained: bool | None = None


def read_content(value: Any, role: Role, place: str) -> Content:
    name = place if place.endswith("'") else f"{place}'s content"  # Some places are a field's name already.
    parts = [value] if isinstance(value, dict) and role != "observation" and _kind(value) else value
    if _are_parts(parts, role):
        return _read_parts(parts, role, place)
    if role in ("user", "system"):
        check_parts(value, place)
    if role == "observation" and isinstance(value, dict | list):
        return Content(json_line(json_value(value, name), name))
    return Content(as_written(value, name))


def _kind(part: Fields) -> str | None:
    kind = str(part.get("type"))
    return "media" if _MEDIA.fullmatch(kind) else _KINDS.get(kind)


def _are_parts(value: Any, role: Role) -> bool:
    """Tell content parts from other objects with a `type`, such as named entities."""
    if not isinstance(value, list) or not all(isinstance(part, dict) and "type" in part for part in value):
        return False
    if role == "observation":
        embeds = ("source", "image_url", "input_audio", "data", "value")
        is_media = any(_kind(part) == "media" and not part.keys().isdisjoint(embeds) for part in value)
        return is_media or all(_kind(part) in ("text", "result") for part in value)
    return role != "assistant" or not value or any(map(_kind, value))


def _read_parts(parts: list[Fields], role: Role, place: str) -> Content:
    content = Content()
    for part in parts:
        kind, payload = _kind(part), _payload(part)
        if kind == "text":
            content.text += as_text(payload, f"{place}'s text")
        elif kind == "reasoning":
            content.reasoning.append(read_content(payload, "user", f"{place}'s reasoning").text)
        elif kind == "call":
            content.calls += [part] if "name" in part or "function" in part else call_entries(payload) or [None]
        elif kind == "result":
            call_id = part.get("tool_use_id") or part.get("tool_call_id") or part.get("call_id")
            result = read_content("" if payload is None else payload, "observation", place)
            content.results.append((call_id, result.text))
        elif kind == "tools":
            content.tools = payload
        else:
            known = "text only" if kind == "media" else "text, reasoning, tool calls and their results"
            raise BadRecord(f"{place} has a part of type {str(part['type'])[:30]!r}, and glmtune trains on {known}")
    if role == "assistant":
        flags = [loss_flag(part, place) for part in parts]
        if False in flags and set(flags) != {False}:
            raise BadRecord(f"{place} trains only some of its parts, but a reply is trained whole or not at all")
        content.trained = False if False in flags else None
    return content


def _payload(part: Fields) -> Any:
    """Return a part's value, stored under its type's name or a generic key."""
    return next((part[key] for key in (str(part["type"]), *_PAYLOADS) if part.get(key) is not None), None)
