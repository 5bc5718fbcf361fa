"""The grammar of one tool's arguments, in each notation that models write them in."""

import json
from collections.abc import Mapping
from typing import Any

from glmtune.core.chat.parsing.notation import Literals, Tags
from glmtune.core.errors import InputError
from glmtune.generation.constraints import lark
from glmtune.generation.constraints.matcher import check_schema
from glmtune.generation.vocabulary import Vocabulary

Schema = Mapping[str, Any]

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_CONSTANTS = ("boolean", "null")
_DEFINITIONS = ("$defs", "definitions")
_OF_STRINGS = {"pattern", "format", "minLength", "maxLength"}
_OF_OTHERS = {"allOf", "prefixItems", "patternProperties", "minProperties", "maxProperties"}
_MAX_DEPTH, _MAX_VISITS = 32, 5000
_PYTHON_STRING = r"""/'([^'\\\x00-\x1f]|\\['"\\nrt]|\\x[0-9a-f]{2})*'/"""
_BARE_KEY = "/[A-Za-z_][A-Za-z0-9_]*/"
_PYTHON = Literals("python")
_MAYBE_SPACE = '" "?'


def parameters_of(function: Mapping[str, Any]) -> Schema:
    """Return the schema that a function's arguments are held to.

    Where the function is not `strict`, a schema that llguidance does not support stands for any object.
    """
    schema = {"properties": {}} if function.get("parameters") is None else function["parameters"]
    # A function takes no arguments but those that it lists.
    schema = {"additionalProperties": "properties" not in schema} | schema | {"type": "object"}
    try:
        check_schema(schema)
    except InputError as error:
        if function.get("strict"):
            raise InputError(f"{function['name']}: {error}") from error
        return {"type": "object"}
    return schema


class Arguments:
    """Adds one function's rules to a grammar. llguidance writes those for JSON; the others are built here."""

    def __init__(self, function: Mapping[str, Any], rules: lark.Rules, vocabulary: Vocabulary) -> None:
        self._function, self._root = function, parameters_of(function)
        self._rules, self._vocabulary = rules, vocabulary
        self._visits = 0

    def written_as(self, notation: Literals | Tags) -> str:
        if isinstance(notation, Tags):
            return self._tags(notation)
        if notation.dialect == "json":
            return self._rules.add(lark.json_value(self._root))
        pairs = self._pairs(self._root, notation, is_nested=False)
        return f"{self._literal(notation.opening)} {pairs} {self._literal(notation.closing)}"

    def _tags(self, tags: Tags) -> str:
        self._check(self._root, _OF_OTHERS | {"anyOf", "oneOf", "$ref"})
        raw_text = self._rules.text_until(self._vocabulary.spell(tags.after_value))
        before_key, before_string, before_value, after = map(
            self._literal, (tags.before_key, tags.before_string, tags.before_value, tags.after_value)
        )

        is_strict = self._function.get("strict")

        def value(schema: Any) -> str:
            words, others = self._words_and_others(schema)
            ways = [f"{before_string} {self._rules.one_of(words)} {after}"] if words else []
            for each in others:
                if each.get("type") == "string" and "const" not in each:
                    self._check(each, _OF_STRINGS | _OF_OTHERS)
                    return f"{before_string} {raw_text}"  # It can spell the other alternatives too.
                # Some templates print a value as Python does.
                is_python = each.get("type") in (_CONSTANTS if is_strict else (*_CONSTANTS, "array", "object"))
                spellings = [self._json(each), *([self._one_kind(each, _PYTHON)] if is_python else [])]
                ways.append(f"{before_value} {lark.either(spellings)} {after}")
            return lark.either(ways)

        if "properties" not in self._root:
            return f"({before_key} {_BARE_KEY} {value({})})*"
        required = self._root.get("required", ())
        return " ".join(
            f"({before_key} {lark.plain(key)} {value(schema)}){'' if key in required else '?'}"
            for key, schema in self._root["properties"].items()
            if schema is not False
        )

    def _pairs(self, schema: Schema, notation: Literals, is_nested: bool) -> str:
        """Match an object's members, in a fixed order."""
        self._check(schema, _OF_OTHERS | {"anyOf", "oneOf", "$ref"})
        is_quoted = is_nested and notation.dialect == "python"
        assign = f'":" {_MAYBE_SPACE}' if is_quoted else self._literal(":" if is_nested else notation.assign)
        comma = f'"," {_MAYBE_SPACE}'
        if "properties" not in schema:
            key = _PYTHON_STRING if is_quoted else _BARE_KEY
            extra = schema.get("additionalProperties", {})
            pair = extra is not False and self._rules.add(f"{key} {assign} {self._value(extra, notation)}")
            return f"({pair} ({comma} {pair})*)?" if pair else '""'
        # What is left to write from each member on, if no member came before it and if one did.
        first = later = '""'
        members = list(schema["properties"].items())
        if notation.dialect == "bare":  # Gemma's template sorts them.
            members.sort(key=lambda member: member[0].lower())
        for key, inner in reversed(members):
            if inner is False:
                continue
            pair = self._rules.add(
                f"{lark.plain(repr(key) if is_quoted else key)} {assign} {self._value(inner, notation)}"
            )
            is_optional = key not in schema.get("required", ())
            first = self._rules.add(f"{pair} {later}" + f" | {first}" * is_optional)
            later = self._rules.add(f"({comma} {pair}){'?' * is_optional} {later}")
        return first

    def _value(self, schema: Any, notation: Literals) -> str:
        """Match a value in Python's notation or in Gemma's."""

        def ways() -> str:
            words, others = self._words_and_others(schema)
            kinds = [self._one_kind(each, notation) for each in others]
            if words and notation.dialect == "python":
                kinds.append(self._rules.one_of(map(repr, words)))
            elif words:
                kinds.append(
                    f"{self._literal(notation.quote)} {self._rules.one_of(words)} {self._literal(notation.quote)}"
                )
            return lark.either(kinds)

        return self._rules.recursive(json.dumps([self._function["name"], schema]), ways)

    def _one_kind(self, schema: Schema, notation: Literals) -> str:
        is_python, kind, quote = notation.dialect == "python", schema.get("type"), self._literal(notation.quote)
        if "const" in schema:
            return self._constant(schema["const"], notation)
        if kind == "string" and is_python:
            return self._json(schema) if schema.keys() & _OF_STRINGS else f"{_PYTHON_STRING} | {self._json(schema)}"
        if kind == "string":
            self._check(schema, _OF_STRINGS)
            return f"{quote} {self._rules.text_until(self._vocabulary.spell(notation.quote))}"
        if kind in _CONSTANTS:
            return lark.either(self._constant(each, notation) for each in ([None] if kind == "null" else [True, False]))
        if kind == "object":
            return f'"{{" {self._pairs(schema, notation, is_nested=True)} "}}"'
        if kind != "array":
            return self._json(schema)
        self._check(schema, _OF_OTHERS)
        item = self._value(schema.get("items", {}), notation)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        repeats = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f'{item} ("," {_MAYBE_SPACE} {item}){repeats}'
        return '"[" "]"' if most == 0 else f'"[" ({items}){"" if least else "?"} "]"'

    def _constant(self, value: Any, notation: Literals) -> str:
        if notation.dialect == "python":
            return lark.plain(repr(value))
        if isinstance(value, str):
            return f"{self._literal(notation.quote)} {lark.plain(value)} {self._literal(notation.quote)}"
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(self._constant(each, notation) for each in value) + ' "]"'
        if isinstance(value, dict):
            pairs = (f'{lark.plain(key)} ":" {self._constant(each, notation)}' for key, each in value.items())
            return '"{" ' + ' "," '.join(pairs) + ' "}"'
        return lark.plain(json.dumps(value))

    def _words_and_others(self, schema: Any) -> tuple[list[str], list[Schema]]:
        """Split a schema's alternatives into its fixed strings and the rest."""
        alternatives = self._alternatives(schema)
        words = [each["const"] for each in alternatives if isinstance(each.get("const"), str)]
        return words, [each for each in alternatives if not isinstance(each.get("const"), str)]

    def _alternatives(self, schema: Any, depth: int = 0) -> list[Schema]:
        """Split a schema into some that each have one `const` or one `type`."""
        self._visits += 1
        if self._visits > _MAX_VISITS:  # References can double the alternatives at each level.
            raise lark.too_large()
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            schema = {}
        for key in ("$ref", "anyOf", "oneOf"):
            if key in schema:
                rest = {name: value for name, value in schema.items() if name != key}
                parts = [self._referred(schema[key])] if key == "$ref" else schema[key]
                merged = (rest | part if isinstance(part, dict) else rest for part in parts if part is not False)
                return [each for part in merged for each in self._alternatives(part, depth + 1)]
        if "const" in schema or "enum" in schema:
            return [{"const": value} for value in ([schema["const"]] if "const" in schema else schema["enum"])]
        kinds = schema.get("type", _TYPES)
        return [schema | {"type": kind} for kind in ([kinds] if isinstance(kinds, str) else kinds)]

    def _referred(self, pointer: str) -> Any:
        found: Any = self._root
        for step in pointer.split("/")[1:]:
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
        return found

    def _json(self, schema: Schema) -> str:
        definitions = {name: self._root[name] for name in _DEFINITIONS if name in self._root}
        return self._rules.add(lark.json_value({**schema, **(definitions if "$ref" in json.dumps(schema) else {})}))

    def _literal(self, notation: str) -> str:
        return lark.literal(self._vocabulary.spell(notation))

    def _check(self, schema: Schema, unenforced: set[str]) -> None:
        if self._function.get("strict") and (found := schema.keys() & unenforced):
            raise InputError(
                f"{self._function['name']}: {min(found)} cannot be enforced in this model's notation for calls.",
                "Leave it out, or leave out strict.",
            )
