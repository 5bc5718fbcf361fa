"""Convert tool calls between the forms that templates take."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from glmtune.core.chat.conversation import Call, Conversation, Message

HERMES_OFFER = (
    "You may call these tools:\n<tools>\n{}\n</tools>\n"
    'Write each call as <tool_call>\n{{"name": NAME, "arguments": OBJECT}}\n</tool_call>'
)


def as_metadata(conversation: Conversation, write: Callable[[Call], str]) -> Conversation:
    """Convert to GLM's form: one reply per call, headed by the tool's name."""
    messages = []
    for message in conversation.messages:
        if message.content.strip() or not message.calls:
            messages.append(replace(message, calls=()))
        messages += [Message("assistant", write(call), message.trained, call.name) for call in message.calls]
    return replace(conversation, messages=tuple(messages))


def as_calls(conversation: Conversation, verbatim: bool = False) -> Conversation:
    """Convert to OpenAI's form. `verbatim` keeps a GLM call's content even if it is not JSON."""

    def converted(message: Message) -> Message:
        if not message.metadata or message.role != "assistant":
            return message
        call = Call(message.metadata, message.content if verbatim else _arguments(message.content))
        return replace(message, content="", metadata="", calls=(call, *message.calls))

    return replace(conversation, messages=tuple(map(converted, conversation.messages)))


def with_calls_joined(conversation: Conversation) -> Conversation:
    """Merge one-call messages with the reply before them, as the model writes them."""
    messages: list[Message] = []
    for message in conversation.messages:
        before = messages[-1] if messages else None
        if not (before and _continues(before, message)):
            messages.append(message)
        else:
            messages[-1] = replace(
                before,
                content="\n".join(filter(None, (before.content, message.content))),
                reasoning="\n\n".join(filter(None, (before.reasoning, message.reasoning))),
                calls=before.calls + message.calls,
                trained=message.trained,
            )
    return replace(conversation, messages=tuple(messages))


def as_text(conversation: Conversation, offer_as_system: bool) -> Conversation:
    """Write tools in Hermes's tags, for a template with no tool format."""
    messages: list[Message] = []
    joins_next = False
    for message in with_calls_joined(as_calls(conversation)).messages:
        parts, role = [message.content], message.role
        if message.tools:
            parts.append(HERMES_OFFER.format("\n".join(_json(tool) for tool in json.loads(message.tools))))
            role = "system" if offer_as_system else "user"
        for call in message.calls:
            written = _json({"name": call.name, "arguments": json.loads(call.arguments)})
            parts.append(f"<tool_call>\n{written}\n</tool_call>")
        if role == "observation":
            parts, role = [f"<tool_response>\n{message.content}\n</tool_response>"], "user"
        uncut = bool(message.tools or message.calls)
        if joins_next and role == "user":  # Many templates insist that the roles alternate.
            before = messages.pop()
            parts, uncut = [before.content, *parts], before.uncut
        content = "\n".join(filter(None, parts))
        messages.append(replace(message, role=role, content=content, metadata="", tools="", calls=(), uncut=uncut))
        joins_next = role == "user" and message.role != "user"
    return replace(conversation, messages=tuple(messages))


def tools_in_text(message: Message) -> list[Any]:
    """Return the tools that `as_text` has listed in a message."""
    opening, closing = HERMES_OFFER.format("\0").split("\0")
    listed, found, _ = message.content.rpartition(opening)[2].partition(closing)
    try:
        return [json.loads(line) for line in listed.split("\n") if line] if found and message.uncut else []
    except ValueError:  # The user's own text has these words.
        return []


def is_question(message: Message) -> bool:
    """Whether the user speaks. In Hermes's tags a tool's result has the user's role too."""
    return message.role == "user" and not message.content.startswith("<tool_response>")


def _continues(before: Message, message: Message) -> bool:
    is_one_turn = bool(message.calls) and before.role == "assistant" and not before.metadata
    return is_one_turn and (before.trained == message.trained or not before.text.strip())


def _arguments(content: str) -> str:
    """Return a GLM call's content as a JSON object, wrapping it if it is code."""
    try:
        value = json.loads(content)
    except (ValueError, RecursionError):
        value = None
    return _json(value if isinstance(value, dict) else {"input": content})


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
