"""Compare the prompts that an export gives in another program with those of training."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from glmtune.core.chat.conversation import Call, Conversation, Message
from glmtune.core.chat.template import Template
from glmtune.core.chat.usage import PromptSettings
from glmtune.core.errors import BadRecord, first_line
from glmtune.exporting.chat_template import PromptDefaults
from glmtune.tokenization.jinja.renderer import Entry
from glmtune.tokenization.jinja.template import JinjaTemplate
from glmtune.tokenization.jinja.tool_format import ToolFormat

_PLACE = {"type": "object", "properties": {"city": {"type": "string", "description": "城市"}}, "required": ["city"]}
_TOOL = {"type": "function", "function": {"name": "weather", "description": "查天气", "parameters": _PLACE}}
SAMPLES = {
    "an English question": [Message("user", "What do people mean by philosophy?")],
    "a Chinese question": [Message("user", "你好，1+1等于几？🙂")],
    "a chat with history": [Message("user", "你好"), Message("assistant", "Hi!\n有事吗？"), Message("user", "Go on.")],
    "a system prompt": [Message("system", "Be brief."), Message("user", "Why?")],
    "white space": [Message("user", "\n if x:\r\n\t    y  = 1 ")],
}
_ASKED, _CALL = Message("user", "天气？"), Call("weather", '{"city": "北京", "days": 2}')
_RESULT = Message("observation", "21")
_AFTER_TOOLS = {
    "tools": [_ASKED],
    "tools and a system prompt": [Message("system", "Be brief."), _ASKED],
    "a call of a tool": [_ASKED, Message("assistant", "", calls=(_CALL,)), _RESULT],
    "text and two calls": [_ASKED, Message("assistant", "Wait.", calls=(_CALL, _CALL)), _RESULT, _RESULT],
}
_REASONED = [Message("user", "Why?"), Message("assistant", "So.", reasoning="Hmm."), Message("user", "Go on.")]
_IDS_SHOWN = 6
PromptIds = Callable[..., Any]
"""Takes OpenAI's messages and tools, and the template's arguments by name. Returns the prompt's token ids."""


def compare_prompts(folder: Path, template: Template, framing: PromptDefaults) -> tuple[bool, list[str]]:
    """Return whether stock `apply_chat_template` gives the token ids of training, and what differs."""
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    ids = partial(tokenizer.apply_chat_template, add_generation_prompt=True, return_dict=False)
    control = str(tokenizer.convert_ids_to_tokens(min(template.stop_ids)))
    return compare_ids("apply_chat_template", ids, control, template, framing)


def compare_ids(
    program: str, ids: PromptIds, control: str, template: Template, framing: PromptDefaults
) -> tuple[bool, list[str]]:
    """As `compare_prompts`, for any program's `ids`. `control` is the name of a control token."""
    chats = {name: Conversation(tuple(messages)) for name, messages in SAMPLES.items()}
    if template.has_tool_format or framing.usage.tools != "none":
        chats |= {name: _with_tools(messages, framing.usage) for name, messages in _AFTER_TOOLS.items()}
    if template.markers:
        chats["a chat with reasoning"] = Conversation(tuple(_REASONED))
    if isinstance(template, JinjaTemplate) and (switch := template.writer.switch):
        for word, value in (("on", switch.on), ("off", switch.off)):
            chats[f"thinking {word}"] = Conversation((_ASKED,), template_kwargs=json.dumps({switch.name: value}))
    compared = {name: _difference(ids, template, framing, chat) for name, chat in chats.items()}
    found = [f"For {name}, {program} {how}." for name, how in compared.items() if how]
    naming = Conversation((Message("user", f"What is {control} for?"),))
    if not found and not template.allows_special_tokens and _difference(ids, template, framing, naming):
        return True, [
            f"{program} turns a control token's name in a message, such as {control}, into that token. "
            "Training kept it as text."
        ]
    return not found, found


def _with_tools(messages: list[Message], usage: PromptSettings) -> Conversation:
    system, *rest = messages if messages[0].role == "system" else [Message("system", ""), *messages]
    tools = json.dumps([_TOOL["function"] if usage.tools == "bare" else _TOOL], ensure_ascii=False)
    return Conversation((replace(system, tools=tools), *rest))


def _openai_messages(chat: Conversation, template: Template) -> list[Entry]:
    if isinstance(template, JinjaTemplate) and template.writer.tools.calls in ("mapping", "string"):
        return template.writer.arguments(chat.messages)[0]
    return ToolFormat("argument", "mapping", result_role="tool").entries(chat.messages)[0]


def _difference(ids: PromptIds, template: Template, framing: PromptDefaults, chat: Conversation) -> str | None:
    try:
        framed = framing.usage.applied_to(chat.framed(framing.system, None))
        framed = template.with_tools(framed) if chat.uses_tools else framed
        trained = template.prompt(framed.framed(None, framing.prompt_prefix)).input_ids.tolist()
    except BadRecord:  # Training would refuse it too.
        return None
    entries, tools = _openai_messages(chat, template), json.loads(chat.messages[0].tools or "null")
    kwargs = json.loads(chat.template_kwargs or "{}")
    try:
        stock = ids(entries, tools, **kwargs)
    except Exception as error:  # Jinja and transformers have no common error type.
        return f"fails ({first_line(error)})"
    if stock == trained:
        return None
    start = _prefix_length(stock, trained)
    end = _prefix_length(stock[start:][::-1], trained[start:][::-1])

    def shown(whole: list[int]) -> str:
        part = whole[start : len(whole) - end]
        more = f" and {len(part) - _IDS_SHOWN} more" if len(part) > _IDS_SHOWN else ""
        return f"{part[:_IDS_SHOWN]}{more} ({template.decode(part, show_special=True)!r})"

    return f"gives {shown(stock)} from token {start}, where training has {shown(trained)}"


def _prefix_length(one: list[int], other: list[int]) -> int:
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
