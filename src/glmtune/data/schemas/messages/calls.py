"""Read tool lists and tool calls."""

from typing import Any

from glmtune.core.chat.conversation import Call
from glmtune.core.errors import BadRecord
from glmtune.data.schemas.values import as_text, json_line, json_value, unpacked

_ARGUMENT_FIELDS = ("arguments", "parameters", "input", "args")


def tool_list(value: Any) -> str:
    """Return a tool list as JSON, or "" for none."""
    name = "its list of tools"
    if not (tools := json_value(value, name) if value else None):
        return ""
    if isinstance(tools, list):
        tools = [json_value(tool, name) if isinstance(tool, str) and tool.startswith("{") else tool for tool in tools]
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadRecord("its tools are not a list of objects")
    return json_line([_with_parameters(tool) for tool in tools], name)


def call_entries(value: Any) -> list[Any]:
    """Normalize `tool_calls` or `function_call` to a list."""
    value = unpacked(value)
    return [unpacked(entry) for entry in value] if isinstance(value, list) else [value] if value else []


def read_call(entry: Any, place: str) -> Call:
    call = unpacked(entry.get("function") or entry) if isinstance(entry, dict) else None
    if not isinstance(call, dict) or not call.get("name"):
        raise BadRecord(f"{place} calls a tool without naming it")
    name = f"{place}'s list of arguments"
    arguments = json_value(next(filter(None, map(call.get, _ARGUMENT_FIELDS)), {}), name)
    if not isinstance(arguments, dict):
        raise BadRecord(f"{name} is not a JSON object")
    return Call(as_text(call["name"], f"{place}'s tool"), json_line(arguments, name))


def _with_parameters(tool: dict[str, Any]) -> dict[str, Any]:
    """Rename Anthropic's `input_schema` to `parameters`, which templates read."""
    if "parameters" in tool:
        return tool
    return {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
