"""Adapt a record's reasoning, thinking mode and tools to a template."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from glmtune.core.chat.conversation import Conversation, Message
from glmtune.core.chat.reasoning import THINK, ThinkingMode, split_reasoning, with_reasoning_apart
from glmtune.core.chat.template import Template
from glmtune.core.chat.usage import PromptSettings, ToolForm
from glmtune.core.errors import BadRecord

_NO_REASONING = (
    "A reply has no reasoning where the model is asked for some, so its block of reasoning is trained empty, "
    "which teaches the model not to reason"
)
_LEFT_OPEN = "A reply opens its reasoning and never closes it, which teaches the model to stop without an answer"
_HERMES = "The chat template has no format for tools, so they are written as text, in Hermes's tags"


class Adapted(NamedTuple):
    conversation: Conversation
    usage: PromptSettings
    warnings: list[str]


def adapt(conversation: Conversation, template: Template, mode: ThinkingMode | None) -> Adapted:
    """Adapt a record. With no `mode`, use the template's default. Raises `BadRecord`."""
    warnings: list[str] = []
    kwargs = json.loads(conversation.template_kwargs or "{}")
    if unused := template.unused_kwargs(kwargs):
        warnings.append(
            f"The chat template does not read {', '.join(unused)} in chat_template_kwargs, so it has no effect"
        )
    asked = template.thinking_asked(kwargs)
    thinks = {"on": True, "off": False}.get(mode or "") if asked is None else asked

    replies = [message.content for message in conversation.messages if message.trained]
    if any(markers.left_open(text) for markers in (THINK, template.markers or THINK) for text in replies):
        warnings.append(_LEFT_OPEN)
    if template.markers:
        conversation = with_reasoning_apart(conversation, template.markers)
    reasons = any(_has_reasoning(message, template) for message in conversation.messages if message.trained)
    if reasons and asked is False:
        raise BadRecord("has reasoning, and its chat_template_kwargs turn thinking off; leave out one of the two")
    if thinks is False and asked is None:
        warnings += ["Reasoning is left out, because --thinking is off"] * reasons
        conversation, reasons = _without_reasoning(conversation, template), False
    elif not template.markers and any(message.reasoning for message in conversation.messages):
        conversation = _with_reasoning_as_text(conversation, is_wanted=bool(thinks), warnings=warnings)
    if thinks is None and mode == "auto" and (reasons or template.has_thinking_switch):
        thinks = reasons
    elif thinks is None and reasons and template.markers:  # The default may leave no room for it.
        thinks = True

    if template.expects_reasoning(thinks) and not all(_turns_with_reasoning(conversation, template)):
        warnings.append(_NO_REASONING)
    simple = {
        name: value
        for name, value in kwargs.items()
        if isinstance(value, str | int | float) and name not in unused and not _is_switch(name, value, template)
    }
    usage = PromptSettings(thinks=thinks, template_kwargs=simple, tools=_tool_form(conversation))
    if conversation.uses_tools:
        warnings += [_HERMES] * (not template.has_tool_format)
        conversation = template.with_tools(conversation)
        warnings += template.format_warnings(conversation)
    return Adapted(replace(conversation, thinks=thinks), usage, warnings)


def _has_reasoning(reply: Message, template: Template) -> bool:
    return bool(reply.reasoning.strip() or split_reasoning(reply.content, template.markers).reasoning)


def _turns_with_reasoning(conversation: Conversation, template: Template) -> Iterator[bool]:
    """Yield, for each trained turn, whether any of its replies has reasoning."""
    for _, turn in groupby(conversation.messages, lambda message: message.role == "user"):
        if replies := [message for message in turn if message.trained]:
            yield any(_has_reasoning(reply, template) for reply in replies)


def _is_switch(name: str, value: object, template: Template) -> bool:
    return isinstance(value, bool) and template.thinking_asked({name: value}) is not None


def _without_reasoning(conversation: Conversation, template: Template) -> Conversation:
    def plain(message: Message) -> Message:
        if message.role != "assistant" or message.metadata:
            return message
        text = message.content.lstrip() if message.inline else split_reasoning(message.content, template.markers).text
        if message.trained and not (text.strip() or message.calls) and not conversation.uses_tools:
            raise BadRecord("has a reply of nothing but reasoning, which --thinking off leaves out")
        return replace(message, content=text, reasoning="", inline=False)

    return replace(conversation, messages=tuple(map(plain, conversation.messages)))


def _with_reasoning_as_text(conversation: Conversation, is_wanted: bool, warnings: list[str]) -> Conversation:
    """Write reasoning in `<think>` tags if `is_wanted`, for a template without markers."""
    if is_wanted:
        warnings.append("The chat template has no notation for reasoning, so it is written within <think> and </think>")
    elif any(message.reasoning and message.trained for message in conversation.messages):
        raise BadRecord(
            "has reasoning, and the chat template has no notation for it; "
            "--thinking on writes it between <think> and </think>, and --thinking off leaves it out"
        )
    else:
        warnings.append("The chat template has no notation for reasoning, so that of untrained replies is left out")

    def written(message: Message) -> Message:
        block = f"{THINK.opening}\n{message.reasoning.strip()}\n{THINK.closing}\n\n"
        return replace(message, content=block * bool(is_wanted and message.reasoning) + message.content, reasoning="")

    return replace(conversation, messages=tuple(map(written, conversation.messages)))


def _tool_form(conversation: Conversation) -> ToolForm:
    if not conversation.uses_tools:
        return "none"
    typed = {"function" in tool for each in conversation.messages if each.tools for tool in json.loads(each.tools)}
    return "typed" if typed == {True} else "bare" if typed == {False} else "mixed" if typed else "unknown"
