"""Normalize the role names in data files."""

from typing import Any

from glmtune.core.chat.conversation import Role

CALLING_ROLES = ("function_call", "tool_call")
"""Roles whose content is a call, as JSON."""
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", *CALLING_ROLES), "assistant"),
    **dict.fromkeys(("observation", "tool", "function", "tool_response", "ipython"), "observation"),
}
_BODIES = ("content", "value", "tool_calls", "function_call")


def role_spelling(entry: dict[str, Any]) -> str:
    named = entry.get("role") or entry.get("from")
    return named.strip().lower() if isinstance(named, str) else ""


def role_of(entry: dict[str, Any]) -> Role | None:
    return _ROLES.get(role_spelling(entry))


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and role_of(value) is not None and not value.keys().isdisjoint(_BODIES)


def is_message_list(value: Any) -> bool:
    """Whether any entry is a message. Faults in the rest are then reported."""
    return isinstance(value, list) and any(map(is_message, value))
