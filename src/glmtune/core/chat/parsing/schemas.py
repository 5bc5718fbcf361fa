"""The tools on offer, and the types that their schemas give to arguments written as plain text."""

import json
import re
from contextlib import suppress
from typing import Any

from glmtune.core.chat.parsing.literals import PYTHON_CONSTANTS, python_literal, strict_json

_MAX_DEPTH = 8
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
            root = {each.get("name"): each for each in root if isinstance(each, dict)}
        properties = root.get("properties", root) if isinstance(root, dict) else {}
        self.parameters: dict[str, Any] = properties if isinstance(properties, dict) else {}

    def typed(self, key: str, text: str) -> Any:
        """Convert an argument's text to its declared type. With none, whatever reads as a JSON value is one."""
        types = self._types(self.parameters.get(key), 0)
        if types == {"string"}:
            return text
        value = untyped(text)
        return text if "string" in types and _JSON_TYPES[type(value)] not in types else value

    def _types(self, schema: Any, depth: int) -> set[str]:
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return set()
        values = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
        types = {_JSON_TYPES[type(value)] for value in values}
        for declared in _listed(schema.get("type")):
            word = re.match(r"(?:optional\[)?(\w*)", str(declared).lower())
            types |= {_TYPE_NAMES[word[1]]} if word and word[1] in _TYPE_NAMES else set()
        types |= {"null"} if schema.get("nullable") else set()
        parts = [part for name in ("anyOf", "oneOf", "allOf") for part in _listed(schema.get(name))]
        return types.union(*(self._types(part, depth + 1) for part in [*parts, self._referred(schema.get("$ref"))]))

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


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
