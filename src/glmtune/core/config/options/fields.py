"""The types of option values, with their conversions and limits."""

import os
import re
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from glmtune.core.config.user_code import split_reference
from glmtune.core.system.sizes import parse_size

NO_TOKENS = ["none"]


def _path_as_text(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):
        return value
    if any(len(os.fsencode(part)) > 255 for part in PurePath(value).parts):
        raise ValueError("is too long for a file's name")
    return os.path.expanduser(value)  # noqa: PTH111


def _encodable(value: str) -> str:
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError("is not valid text; set the terminal's encoding to UTF-8") from error
    return value


def _function(value: str) -> str:
    split_reference(value)
    return value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


def _as_names(value: Any) -> Any:
    return [value] if type(value) is int else _as_list(value)  # A frame's columns may be numbered.


def split_commas(value: Any) -> Any:
    values = _as_list(value)
    if not isinstance(values, list | tuple):
        return values
    return [name.strip() for item in values for name in str(item).split(",") if name.strip()]


def _tokens(value: Any) -> list[Any]:
    """Parse token names and ids. `auto` is the empty list."""
    items = split_commas(value if isinstance(value, list | tuple) else ["none" if value is False else value])
    if words := {item.lower() for item in items} & {"auto", "none"}:
        if len(items) > 1:
            raise ValueError(f"{min(words)} cannot go with other values")
        return [] if "auto" in words else list(NO_TOKENS)
    return [int(item) if re.fullmatch(r"-?[0-9]{1,18}", item) else _encodable(item) for item in items]


def _biases(value: Any) -> list[str]:
    """Normalize `ID=BIAS` pairs, or a mapping of them."""
    items = [f"{token}={bias}" for token, bias in value.items()] if isinstance(value, dict) else value
    pairs = {}
    for item in split_commas(items if isinstance(items, list | tuple) else [items]):
        match = re.fullmatch(r"([0-9]{1,9}) *= *([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?)", item)
        if not match or abs(float(match[2])) > 100:
            raise ValueError(f"should give a token's id and a bias from -100 to 100, not {item[:40]}")
        pairs[int(match[1])] = float(match[2])
    return [f"{token}={bias}" for token, bias in pairs.items()]


def _in_brackets(value: Any) -> Any:
    """Restore the brackets of [sMASK], which YAML reads as a list."""
    name = value[0] if isinstance(value, list) and len(value) == 1 else value
    return f"[{name.strip('[]')}]" if isinstance(name, str) else value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


PathText = Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)]
Text = Annotated[str, AfterValidator(_encodable)]
Paths = Annotated[list[PathText], BeforeValidator(_as_list)]
Function = Annotated[PathText, AfterValidator(_function)]
Functions = Annotated[list[Function], BeforeValidator(_as_list)]
Names = Annotated[list[str], BeforeValidator(_as_names)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_not_boolean)]
Index = Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_boolean)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_not_boolean)]
Fraction = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_not_boolean)]
Penalty = Annotated[float, Field(ge=-2, le=2), BeforeValidator(_not_boolean)]
Biases = Annotated[list[str], BeforeValidator(_biases)]
Seed = Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(_not_boolean)]
Size = Annotated[int, BeforeValidator(parse_size)]
MaskToken = Annotated[Literal["[MASK]", "[sMASK]", "[gMASK]"], BeforeValidator(_in_brackets)]
Tokens = Annotated[list[Any], BeforeValidator(_tokens)]
MethodName = Literal["lora", "ptuning", "freeze", "full"]
