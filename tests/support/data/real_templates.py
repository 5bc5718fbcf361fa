"""Tiny models that carry published chat templates, and records to try them with."""

import functools
import runpy

from tokenizers import Tokenizer


def tool(name, parameter, kind):
    properties = {parameter: {"type": kind, "description": f"Which {parameter}"}}
    schema = {"type": "object", "properties": properties, "required": [parameter]}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}", "parameters": schema}}


def call(number, name, **arguments):
    return {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}


def user(text):
    return {"role": "user", "content": text}


def reply(text="", *calls, reasoning=None):
    parts = {"tool_calls": list(calls), "reasoning_content": reasoning}
    return {"role": "assistant", "content": text} | {key: value for key, value in parts.items() if value}


def result(number, text):
    return {"role": "tool", "content": text, "tool_call_id": f"call{number:05}"}


TOOLS = [tool("next_ferry", "pier", "string"), tool("set_oven", "degrees", "integer")]
FERRY, OVEN = call(0, "next_ferry", pier="东码头"), call(1, "set_oven", degrees=187)


def builder(shared, folder_for):
    """Return a function from a template's name to its model's folder."""
    build = runpy.run_path(str(shared / "reference" / "current" / "template_models.py"))["build"]
    trained = build.__globals__["byte_level_tokenizer"]().to_str()
    build.__globals__["byte_level_tokenizer"] = lambda: Tokenizer.from_str(trained)  # Training it again is slow.
    return functools.cache(lambda name: build(name, folder_for(name)))
