"""Tool lists and tool calls, in the shapes that data files give them."""

from typing import Any

from glmtune.core.chat.conversation import Call
from glmtune.core.errors import BadRecord
from glmtune.data.schemas.values import as_text, json_line, json_value, unpacked

_ARGUMENT_FIELDS = ("arguments", "parameters", "input", "args")


def tool_list(value: Any) -> str:
    """As JSON text, or empty for none."""
    name = "its list of tools"
    if not (tools := json_value(value, name) if value else None):
        return ""
    if isinstance(tools, list):
        tools = [json_value(tool, name) if isinstance(tool, str) and tool.startswith("{") else tool for tool in tools]
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadRecord("its tools are not a list of objects")
    return json_line([_with_parameters(tool) for tool in tools], name)


def call_entries(value: Any) -> list[Any]:
    """A message's `tool_calls` or `function_call` as a list, whether it holds one call or several, or their JSON."""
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
    """Anthropic calls them `input_schema`, where no chat template looks."""
    if "parameters" in tool:
        return tool
    return {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
