"""Turn a chat request into the conversation that training would have made of the same record."""

import json
from dataclasses import replace
from typing import Any

from glmtune.core.chat.conversation import Conversation, Message
from glmtune.core.chat.template import Template
from glmtune.core.chat.usage import ToolForm
from glmtune.core.errors import first_few
from glmtune.data.schemas.messages.calls import tool_list
from glmtune.data.schemas.messages.reader import MessageReader
from glmtune.data.schemas.messages.reasoning import REASONING_FIELDS
from glmtune.serving.bodies import Turn
from glmtune.serving.errors import ApiError, invalid, unsupported
from glmtune.serving.requests import ChatRequest

ORIGIN = "The request"
_OWNERS = {
    "tool_calls": "assistant",
    "reasoning_content": "assistant",
    "reasoning": "assistant",
    "tool_call_id": "tool",
}


def read_conversation(request: ChatRequest, template: Template, tool_form: ToolForm) -> Conversation:
    """Raises `ApiError`, or the data readers' `BadRecord`."""
    _check_turns(request.messages)
    entries = [turn.model_dump(exclude_none=True) | {"content": turn.text} for turn in request.messages]
    messages = [replace(each, trained=False) for each in MessageReader("messages", REASONING_FIELDS, {}).read(entries)]
    if request.tools and request.choice != "none":
        sent = [tool.as_sent["function"] if tool_form == "bare" else tool.as_sent for tool in request.tools]
        system = messages.pop(0) if messages[0].role == "system" else Message("system", "")
        messages.insert(0, replace(system, tools=tool_list(sent)))
    kwargs = _template_kwargs(request, template)
    return Conversation(tuple(messages), ORIGIN, json.dumps(kwargs, ensure_ascii=False) if kwargs else "")


def _check_turns(turns: list[Turn]) -> None:
    open_calls: list[str | None] = []
    for index, turn in enumerate(turns):
        place = f"messages.{index}"
        # A reply that a client sends back has empty fields, such as `refusal`.
        if extra := [name[:64] for name, value in (turn.model_extra or {}).items() if value]:
            raise unsupported(f"{place}.{extra[0]}")
        for name, owner in _OWNERS.items():
            if getattr(turn, name) and turn.role != owner:
                raise invalid(f"{place}.{name}", f"only a message with the role {owner} may have it.")
        if turn.content is None and turn.role != "assistant":
            raise invalid(f"{place}.content", "only the assistant's may be null.")
        if turn.role != "tool":
            open_calls = [call.id for call in turn.tool_calls or ()]
        elif not open_calls:
            raise invalid(place, "a tool's message must follow the assistant's tool_calls.")
        elif turn.tool_call_id and all(open_calls) and turn.tool_call_id not in open_calls:
            raise invalid(f"{place}.tool_call_id", "it is the id of none of the calls before it.")
    if turns[-1].role != "tool" and not (turns[-1].role == "user" and turns[-1].text.strip()):
        raise ApiError(
            400, "The last message must be a tool's, or the user's and have text.", "invalid_value", "messages"
        )


def _template_kwargs(request: ChatRequest, template: Template) -> dict[str, Any]:
    kwargs = dict(request.chat_template_kwargs or {})
    if effort := request.reasoning_effort:
        kwargs = ({"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}) | kwargs
    if not template.markers and kwargs.get("enable_thinking") is False and template.unused_kwargs(kwargs):
        del kwargs["enable_thinking"]  # It is off already.
    if unused := template.unused_kwargs(kwargs):
        place = "chat_template_kwargs" if unused[0] in (request.chat_template_kwargs or {}) else "reasoning_effort"
        names = first_few([name[:64] for name in unused])
        raise ApiError(
            400, f"{place}: the chat template does not read {names}. Leave it out.", "unsupported_parameter", place
        )
    return kwargs
