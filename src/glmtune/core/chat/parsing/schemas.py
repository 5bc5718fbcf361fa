"""The tools on offer, and the types that their schemas give to arguments written as plain text."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from glmtune.core.chat.parsing.literals import PYTHON_CONSTANTS, python_literal, strict_json

_JSON_TYPES = {
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}
# Public data sets also give Python's names, as in "List[int]" or "str, optional".
_TYPE_NAMES = {name: name for name in _JSON_TYPES.values()} | {"integer": "number", "tuple": "array"}
_TYPE_NAMES |= {kind.__name__: name for kind, name in _JSON_TYPES.items()}


class Tool:
    """One tool's parameters, in JSON Schema or in the looser layouts of public data sets."""

    def __init__(self, description: dict[str, Any]) -> None:
        self._root = root = description.get("parameters") or description.get("params") or {}
        if isinstance(root, list):
            root = {str(each.get("name")): each for each in root if isinstance(each, dict)}
        properties = root.get("properties", root) if isinstance(root, dict) else {}
        self.parameters: dict[str, Any] = properties if isinstance(properties, dict) else {}

    def typed(self, key: str, text: str) -> Any:
        """Convert an argument's text to its declared type. With none, whatever reads as a JSON value is one."""
        types = {kind for schema in self._alternatives(self.parameters.get(key)) for kind in _own_types(schema)}
        if types == {"string"}:
            return text
        value = untyped(text)
        return text if "string" in types and _JSON_TYPES[type(value)] not in types else value

    def _alternatives(self, schema: Any) -> Iterator[dict[str, Any]]:
        """Yield a schema and all that it is made of, each once, since references may form a cycle."""
        waiting, seen = [schema], set()
        while waiting:
            if isinstance(schema := waiting.pop(), dict) and id(schema) not in seen:
                seen.add(id(schema))
                yield schema
                waiting += [part for name in ("anyOf", "oneOf", "allOf") for part in _listed(schema.get(name))]
                waiting.append(self._referred(schema.get("$ref")))

    def _referred(self, pointer: object) -> Any:
        if not isinstance(pointer, str):
            return None
        found = self._root
        for step in pointer.split("/")[1:]:
            found = found.get(step) if isinstance(found, dict) else None
        return found


def offered_tools(tools: str) -> dict[str, Tool]:
    """Index a JSON list of tools by name."""
    listed = (each.get("function", each) for each in json.loads(tools) if isinstance(each, dict))
    return {each["name"]: Tool(each) for each in listed if isinstance(each, dict) and isinstance(each.get("name"), str)}


def untyped(text: str) -> Any:
    """Read a text as the number, constant, list or mapping that it spells, in JSON or in Python; or else keep it."""
    word = text.strip()
    if word in PYTHON_CONSTANTS:
        return PYTHON_CONSTANTS[word]
    with suppress(ValueError):
        return text if word.startswith('"') else strict_json(word)
    with suppress(ValueError):
        return python_literal(word) if word.startswith(("[", "{")) else text
    return text


def _own_types(schema: dict[str, Any]) -> Iterator[str]:
    values = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
    yield from (_JSON_TYPES[type(value)] for value in values)
    for declared in _listed(schema.get("type")):
        words = re.findall(r"\w+", str(declared).lower())
        yield from [_TYPE_NAMES[word] for word in words if word in _TYPE_NAMES][:1]
    if schema.get("nullable"):
        yield "null"


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
