"""Run a tokenizer's chat template as stock transformers does, but with a fixed date."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from jinja2 import TemplateError

from glmtune.core.errors import BadRecord, first_line

Entry = dict[str, Any]

QUESTION: Entry = {"role": "user", "content": "First question"}
REPLY: Entry = {"role": "assistant", "content": "Sample reply"}
NEXT_QUESTION: Entry = {"role": "user", "content": "Next question"}

_PLAIN = (
    "{% for message in messages %}"
    "{% if message.role == 'assistant' %}{{ 'Assistant:\\n' + message.content + eos_token + '\\n' }}"
    "{% else %}{{ message.role | capitalize }}{{ ':\\n' + message.content + '\\n\\n' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
# Shadows transformers' clock, because a run that is resumed tomorrow must see today's tokens.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in fixed_clock.items() %}{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}\n"
)


class Renderer:
    def __init__(self, tokenizer: Any, today: date) -> None:
        self._tokenizer = tokenizer
        self.source = source_of(tokenizer)
        self.clock = {}
        if "strftime_now" in self.source:
            self.source = _FIXED_CLOCK + self.source
            self.clock = {"fixed_clock": {f"%{code}": today.strftime(f"%{code}") for code in "aAbBdHIjmMpSyY"}}
        own = {*inspect.signature(tokenizer.apply_chat_template).parameters, *tokenizer.special_tokens_map}
        self.reserved = (own | {"messages", "conversations", "self", "fixed_clock"}) - {"documents"}
        """Names that a record must not set. One of them would replace the template with the record's own code."""
        self._words = set(re.findall(r"\w+", self.source))

    def mentions(self, name: str) -> bool:
        return name in self._words

    def render(
        self, entries: Sequence[Entry], prompt: bool, tools: list[Any] | None = None, kwargs: Mapping[str, Any] = {}
    ) -> str:
        """Apply the chat template. Its errors become `BadRecord`."""
        if not entries:
            raise BadRecord("nothing comes before the first reply")
        try:
            return self._tokenizer.apply_chat_template(
                list(entries),
                tools=tools,
                tokenize=False,
                add_generation_prompt=prompt,
                chat_template=self.source,
                **self.clock,
                **kwargs,
            )
        except (TemplateError, TypeError, ValueError, AttributeError, LookupError, ArithmeticError) as error:
            raise BadRecord(f"the chat template refuses it ({first_line(error)})") from error

    def attempt(
        self, entries: Sequence[Entry], prompt: bool, tools: list[Any] | None = None, kwargs: Mapping[str, Any] = {}
    ) -> str:
        """As `render`, but empty if the template refuses."""
        try:
            return self.render(entries, prompt, tools, kwargs)
        except BadRecord:
            return ""


def source_of(tokenizer: Any) -> str:
    """Return the template's source, merged with any second template for tools."""
    default, for_tools = tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[])
    if default == for_tools:
        return default
    # Jinja drops a template's last line feed, and the first after a tag.
    first, second = (source.removesuffix("\n") for source in (for_tools, default))
    return f"{{% if tools is not none %}}\n{first}{{%+ else %}}\n{second}{{%+ endif %}}"


def plain_template(tokenizer: Any) -> str:
    """Build a template for a model that has none."""
    opening = "".join(tokenizer.convert_ids_to_tokens(opening_ids(tokenizer)))
    return f"{{{{ {json.dumps(opening, ensure_ascii=False)} }}}}{_PLAIN}" if opening else _PLAIN


def opening_ids(tokenizer: Any) -> list[int]:
    """Return the ids that the tokenizer prepends to any text."""
    framed, bare = tokenizer("a").input_ids, tokenizer("a", add_special_tokens=False).input_ids
    return framed[: framed.index(bare[0])] if bare else []
