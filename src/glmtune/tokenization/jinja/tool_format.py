"""Detect how a chat template takes tools, calls and results."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from glmtune.core.chat.conversation import Call, Conversation, Message
from glmtune.core.chat.tools import as_calls, with_calls_joined
from glmtune.core.errors import BadRecord
from glmtune.tokenization.jinja.renderer import QUESTION, Entry, Renderer

_PARAMETERS = {"word": {"type": "string", "description": "A word"}}
_SCHEMA = {"type": "object", "properties": _PARAMETERS, "required": ["word"]}
_TOOL = {"name": "sample_tool", "description": "Sample use", "parameters": _SCHEMA}
OFFER = Message("system", "", tools=json.dumps([_TOOL]))
ASKED = Message("user", QUESTION["content"])
CALL = Message("assistant", "", True, calls=(Call("sample_tool", '{"word": "Sample argument"}'),))
RESULT = Message("observation", "Sample result")


@dataclass(frozen=True)
class ToolFormat:
    """A template's tool conventions. None marks what it leaves out."""

    tools: Literal["argument", "message"] | None = None
    """Where the list goes: in the `tools` argument, or on the system message."""
    calls: Literal["mapping", "string", "metadata"] | None = None
    """OpenAI's `tool_calls` with arguments of that type, or GLM's turn for each call, named by its `metadata`."""
    names_calls_by_id: bool = False
    """Whether it writes a call's id in place of its name, as Kimi's does."""
    result_role: str | None = None
    reads_metadata: bool = False
    exists: bool = False
    """Whether the model has a format of its own, even one that the template writes only in part."""

    @classmethod
    def of(cls, renderer: Renderer) -> "ToolFormat":
        """Try each convention, because templates silently drop what they do not know."""

        def written(form: ToolFormat, *messages: Message, prompt: bool = True) -> str:
            entries, tools = form.entries(messages)
            return renderer.attempt(entries, prompt, tools)

        places = (cls(tools="argument"), cls(tools="message"))
        form = next((each for each in places if "sample_tool" in written(each, OFFER, ASKED)), cls())
        offer = [OFFER] * bool(form.tools)
        ways = [replace(form, calls="mapping"), replace(form, calls="string"), replace(form, calls="metadata")]
        ways += [replace(way, names_calls_by_id=True) for way in ways[:2]]
        calls = {way: written(way, *offer, ASKED, CALL, prompt=False).partition(ASKED.content)[2] for way in ways}
        working = [way for way, text in calls.items() if "Sample argument" in text and "sample_tool" in text]
        # A template that expects a string prints a mapping in Python's notation.
        form = min(working, key=lambda way: "{'word'" in calls[way], default=form)
        form = replace(form, reads_metadata=ways[2] in working)
        for role in ("observation", "tool") if form.calls == "metadata" else ("tool", "observation"):
            if RESULT.content in written(replace(form, result_role=role), *offer, ASKED, CALL, RESULT):
                form = replace(form, result_role=role)
                break
        return replace(form, exists=bool(form.tools or form.calls or renderer.mentions("tool_calls")))

    def adapt(self, conversation: Conversation) -> Conversation:
        """Merge each reply and its calls into one message."""
        if self.calls == "metadata":
            return with_calls_joined(as_calls(conversation, verbatim=True))
        return with_calls_joined(conversation if self.reads_metadata else as_calls(conversation))

    def check(self, messages: Sequence[Message], source: str) -> None:
        """Refuse what the template would leave out."""
        for message in messages:
            if message.tools and not self.tools:
                raise BadRecord(
                    "the chat template would leave out its list of tools; "
                    "describe them in the system prompt, as the model's makers do, and remove the list"
                )
            if message.calls and not self.calls:
                raise BadRecord(
                    "the chat template would leave out its tool call; write the call as the reply's text, "
                    "in the model's own notation (see --allow-special-tokens)"
                )
            if message.role == "observation" and not self.result_role:
                raise BadRecord("the chat template would leave out its tool result; write that as the user's turn")
            if self.tools == "message":
                _check_for_glm4(message, source)

    def entries(self, messages: Sequence[Message]) -> tuple[list[Entry], list[Any] | None]:
        """Build the template's `messages` and `tools`, with reasoning as `reasoning_content`."""
        entries: list[Entry] = []
        tools: list[Any] = []
        called, unanswered = 0, iter(list[Entry]())
        for message in messages:
            entry: Entry = {"role": message.role, "content": message.content}
            entry |= {"reasoning_content": message.reasoning} if message.reasoning else {}
            entry |= {"metadata": message.metadata} if message.metadata else {}
            if message.tools and self.tools == "message":
                entry["tools"] = typed_tools(message.tools)
            elif message.tools:
                tools += typed_tools(message.tools)
                if not message.content:
                    continue
            if message.calls and self.calls == "metadata":
                entries += _turns(entry, message.calls)
                continue
            if message.calls:
                entry["tool_calls"] = [self._call(call, called + at) for at, call in enumerate(message.calls)]
                called, unanswered = called + len(message.calls), iter(entry["tool_calls"])
            elif message.role == "observation":
                entry |= {"role": self.result_role or "tool", "tool_call_id": _call_id(called)}
                if call := next(unanswered, None):
                    entry |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
            entries.append(entry)
        return entries, tools or None

    def _call(self, call: Call, number: int) -> Entry:
        arguments = call.arguments if self.calls == "string" else json.loads(call.arguments)
        known_as = f"functions.{call.name}:{number}" if self.names_calls_by_id else _call_id(number)
        return {"id": known_as, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def typed_tools(tools: str) -> list[dict[str, Any]]:
    """Parse a tool list into OpenAI's form, which templates expect."""

    def typed(tool: dict[str, Any]) -> dict[str, Any]:
        if "function" in tool:
            return {"type": "function"} | tool if "type" not in tool else tool
        if tool.get("type") == "function":  # OpenAI's newer API has the schema beside the type.
            return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
        return tool if "type" in tool else {"type": "function", "function": tool}

    return [typed(tool) for tool in json.loads(tools)]


def _turns(reply: Entry, calls: Sequence[Call]) -> Iterator[Entry]:
    if reply["content"].strip():
        yield reply
    for call in calls:
        yield {"role": "assistant", "content": call.arguments, "metadata": call.name}


def _check_for_glm4(message: Message, source: str) -> None:
    empty_call = any(not call.arguments for call in message.calls)
    if empty_call or (not message.content and (message.metadata or message.role == "observation")):
        raise BadRecord("the chat template would leave out a call or observation that has no content; write {}")
    for tool in typed_tools(message.tools) if message.tools else ():
        if f"'{tool['type']}'" not in source.replace('"', "'"):
            raise BadRecord(f"the chat template knows no tool of type {tool['type']!r}")


def _call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral insists on nine letters or digits.
