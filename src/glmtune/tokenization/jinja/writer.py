"""Render a generation prompt, and the reply that must follow it.

Templates often drop reasoning from a finished chat. So a reply is the template's text only if that extends the prompt
and is complete. Otherwise it is assembled from the template's pieces.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property
from typing import Any

from glmtune.core.chat.conversation import Call, Conversation, Message
from glmtune.core.chat.reasoning import with_reasoning_apart
from glmtune.core.errors import BadRecord
from glmtune.tokenization.jinja import completeness
from glmtune.tokenization.jinja.encoder import ChatEncoder
from glmtune.tokenization.jinja.endings import Endings
from glmtune.tokenization.jinja.renderer import NEXT_QUESTION, QUESTION, REPLY, Entry, Renderer
from glmtune.tokenization.jinja.thinking import SWITCHES, ReasoningFormat, find_switch, thinking_asked
from glmtune.tokenization.jinja.tool_format import ASKED, CALL, OFFER, RESULT, ToolFormat, typed_tools

_PLACEHOLDER = "Sample text of a message"
_KINDS = {"system": "system prompt", "user": "question", "assistant": "earlier reply", "observation": "tool result"}


class Writer:
    def __init__(self, tokenizer: Any, declared_stops: set[int], today: date) -> None:
        """Detect the template's conventions. Raises `BadRecord` if it cannot render a simple chat."""
        self.renderer = renderer = Renderer(tokenizer, today)
        history = renderer.render([QUESTION, REPLY, NEXT_QUESTION], False)
        if REPLY["content"] not in history:
            raise BadRecord("the chat template leaves out replies")
        self.encoder = ChatEncoder(
            tokenizer.backend_tokenizer, _control_ids(tokenizer, history), tokenizer.unk_token_id
        )
        self.tools = ToolFormat.of(renderer)
        self.switch = find_switch(renderer)
        self.notation = ReasoningFormat.of(renderer, self.switch, self.tools)
        self.endings = Endings(renderer, self.encoder, self.tools, tokenizer, declared_stops)
        # What the model writes before a reply's text, such as GLM-4's line feed.
        head = renderer.render([QUESTION, REPLY], False).rpartition(REPLY["content"])[0]
        prompt = renderer.render([QUESTION], True)
        self._header = head.removeprefix(prompt) if head.startswith(prompt) else ""

    @cached_property
    def keeps_system(self) -> bool:
        return _PLACEHOLDER in self.renderer.attempt([{"role": "system", "content": _PLACEHOLDER}, QUESTION], True)

    @cached_property
    def has_control_markers(self) -> bool:
        """Whether reasoning is marked by control tokens, which a text cannot hold and decoding does not show."""
        return bool(self.notation and self.encoder.control_pattern.search(self.notation.markers.closing))

    @cached_property
    def ends_turn_at_text_beside_a_call(self) -> bool:
        """Whether text beside a call makes the template close the turn and open no other."""
        chats = ([*[OFFER] * bool(self.tools.tools), ASKED, replace(CALL, content=text), RESULT] for text in ("", "A"))
        prompts = (self.renderer.attempt(entries, True, tools) for entries, tools in map(self.arguments, chats))
        return [prompt.rstrip().endswith(self.endings.of_answer) for prompt in prompts] == [False, True]

    def prepared(self, conversation: Conversation) -> Conversation:
        """Hide control token names and complete the kwargs. Call it before rendering."""
        if self.notation:
            conversation = with_reasoning_apart(conversation, self.notation.markers)
        messages = conversation.messages
        if not self.keeps_system and any(each.role == "system" and each.content for each in messages):
            self.renderer.render([{"role": "system", "content": "?"}, QUESTION], True)  # Its own refusal, if any.
            raise BadRecord("the chat template would leave out its system prompt")
        self.tools.check(messages, self.renderer.source)
        kwargs = self.encoder.hide(json.dumps(self.kwargs(conversation), ensure_ascii=False))
        return replace(conversation, messages=tuple(map(self._hidden, messages)), template_kwargs=kwargs)

    def kwargs(self, conversation: Conversation) -> dict[str, Any]:
        """Return the record's kwargs, with the thinking switch set."""
        own = json.loads(conversation.template_kwargs or "{}")
        if reserved := own.keys() & self.renderer.reserved:
            raise BadRecord(f"its chat_template_kwargs set {min(reserved)}, which is not a record's to set")
        if odd := [each.name for each in SWITCHES if not isinstance(own.get(each.name, 0), int)]:
            raise BadRecord(
                f"its chat_template_kwargs give {odd[0]} as {own[odd[0]]!r}, not as true, false or a number"
            )
        thinks = conversation.thinks if (asked := thinking_asked(own)) is None else asked
        if self.switch is None or thinks is None:
            return own
        return {self.switch.name: self.switch.on if thinks else self.switch.off} | own

    def arguments(self, messages: Sequence[Message]) -> tuple[list[Entry], list[Any] | None]:
        entries, tools = self.tools.entries([self._inlined(message) for message in messages])
        return list(map(self.notation.carried, entries)) if self.notation else entries, tools

    def prompt(self, chat: Conversation) -> str:
        return self._render(chat, prompt=True)

    def check_prompt(self, chat: Conversation, prompt: str) -> None:
        """Refuse a prompt that lacks part of the chat. Earlier reasoning may go, as it does in generation."""
        for index, message in enumerate(chat.messages):
            lacking = completeness.missing_tool(prompt, message) or self._missing_call(prompt, message)
            if not lacking and not completeness.has(prompt, message.content) and self._is_lost(chat, index):
                lacking = f"its {_KINDS[message.role]} {completeness.shown(message.content)}"
            if lacking:
                raise BadRecord(f"the chat template would leave out {self.encoder.unhide(lacking)}")

    def reply(self, chat: Conversation, prompt: str, following: Message | None = None) -> str:
        """Render the last message as it follows `prompt`, including its terminator."""
        reply, notation = chat.messages[-1], self.notation
        if notation and reply.reasoning and notation.state_after(prompt) == "closed":
            raise BadRecord("has reasoning, and the chat template's prompt leaves no room for it")
        lacking = None
        for written, ending in self._ways_to_write(chat, prompt):
            if not (lacking := self._missing(written, reply, prompt)):
                return written + (ending or self.endings.after(reply, following))
        raise BadRecord(
            f"the chat template cannot write {self.encoder.unhide(lacking or 'its tool call')}{_advice(chat)}"
        )

    def _ways_to_write(self, chat: Conversation, prompt: str) -> Iterator[tuple[str, str]]:
        """Yield candidate (reply, terminator) pairs, the template's own first."""
        reply, notation = chat.messages[-1], self.notation
        whole = self._render(chat, prompt=False)
        if whole.startswith(prompt):
            yield self._split(whole[len(prompt) :])
        text = reply.content.lstrip() if reply.inline else reply.content
        bodies = [self._body(chat, replace(reply, content=text, reasoning="", inline=False))]
        if not reply.calls:  # Where the template would alter the text, it is used as it is.
            bodies.append((text if self._header.strip() else self._header + text, ""))
        for body, ending in filter(None, bodies):
            yield notation.in_front_of(body, reply, prompt) if notation else body, ending

    def _body(self, chat: Conversation, reply: Message) -> tuple[str, str] | None:
        """Render a reply's text and calls, without reasoning."""
        context = chat.messages[:-1]
        offers = [replace(each, content="") for each in context if each.tools]
        # Some templates rewrite the prompt once it has a reply, so try simpler prompts too.
        for asked in (context, (*offers, *(each for each in context if each.role != "system")), (*offers, ASKED)):
            prompt = self._render(replace(chat, messages=tuple(asked)), prompt=True)
            whole = self._render(replace(chat, messages=(*asked, reply)), prompt=False)
            for stem in self.notation.stems(prompt) if self.notation else [prompt]:
                if whole.startswith(stem):
                    body, ending = self._split(whole[len(stem) :])
                    return self.notation.without_empty_block(body) if self.notation else body, ending
        return None

    def _split(self, written: str) -> tuple[str, str]:
        return self.endings.split(written, len(self._header) if written.startswith(self._header) else 0)

    def _missing(self, written: str, reply: Message, prompt: str) -> str | None:
        if self.notation and reply.reasoning:
            block, _, rest = written.partition(reply.reasoning.strip())
            if self.notation.markers.closing in block or self.notation.markers.closing not in rest:
                return "its reasoning"
        # A template takes a text apart at any closing marker, and may change only white space in doing so.
        mentions_marker = self.notation and self.notation.markers.closing in reply.content
        if not (reply.content.strip() in written if mentions_marker else completeness.has(written, reply.content)):
            return "its text beside a tool call" if reply.calls else "its reply"
        if self.notation and not self.notation.is_balanced(written, reply, prompt):
            return "its reply with one closed block of reasoning"
        return self._missing_call(written, reply)

    def _missing_call(self, written: str, message: Message) -> str | None:
        if message.metadata and not completeness.has(written, message.metadata):
            return f"its metadata {completeness.shown(message.metadata)}"
        return completeness.missing_call(written, message.calls, verbatim=self.tools.calls == "metadata")

    def _is_lost(self, chat: Conversation, index: int) -> bool:
        """Whether a text that is not in the prompt as it stands was left out, rather than only reworded."""
        message, messages = chat.messages[index], list(chat.messages)
        # Some templates drop the text beside an earlier call, or give the system prompt only with a question.
        if message.calls or (message.role == "system" and index == 0 and messages[-1].role != "user"):
            return False
        is_cut = message.role == "user" and self.notation and self.notation.markers.closing in message.content
        messages[index] = replace(message, content=_PLACEHOLDER)
        return (
            bool(is_cut)
            or message.role == "observation"
            or _PLACEHOLDER not in self.prompt(replace(chat, messages=tuple(messages)))
        )

    def _render(self, chat: Conversation, prompt: bool) -> str:
        entries, tools = self.arguments(chat.messages)
        try:
            return self.renderer.render(entries, prompt, tools, json.loads(chat.template_kwargs or "{}"))
        except BadRecord as error:
            raise BadRecord(f"{error}{_advice(chat)}") from error

    def _hidden(self, message: Message) -> Message:
        if self.encoder.reads_control_names and message.role != "assistant":
            return message  # The template may look for one, as GLM-4.6's does for /nothink.
        hide, hide_in_json = self.encoder.hide, self.encoder.hide_in_json
        stays_inline = message.inline and self.notation and self.notation.reads_inline and not self.has_control_markers
        if not stays_inline:
            content = message.content.lstrip() if message.inline else message.content
            message = replace(message, content=content, reasoning=message.reasoning.strip(), inline=False)
        return replace(
            message,
            content=hide(message.content),
            reasoning=hide(message.reasoning),
            metadata=hide(message.metadata),
            tools=hide_in_json(message.tools),
            calls=tuple(Call(hide(call.name), hide_in_json(call.arguments)) for call in message.calls),
        )

    def _inlined(self, message: Message) -> Message:
        if not (message.inline and self.notation):
            return message
        markers = self.notation.markers
        content = markers.opening + message.reasoning + markers.closing + message.content
        return replace(message, content=content, reasoning="")


def _advice(chat: Conversation) -> str:
    """Suggest a remedy for a template's own error."""
    for tool in (tool for message in chat.messages if message.tools for tool in typed_tools(message.tools)):
        schema = tool.get("function")
        if isinstance(schema, dict) and (lacking := {"description", "parameters"} - schema.keys()):
            return f"; it may need the tool {schema.get('name')!r} to have {' and '.join(sorted(lacking))}"
    if any(len(message.calls) > 1 for message in chat.messages):
        return "; it may need each call to have its result before the next call"
    return ""


def _control_ids(tokenizer: Any, sample_chat: str) -> list[int]:
    """List special tokens and unflagged role markers, but not reasoning tags."""
    return [
        token
        for token, added in tokenizer.backend_tokenizer.get_added_tokens_decoder().items()
        if added.special
        or (
            added.content in sample_chat
            and re.fullmatch(r"[<\[].+[>\]]", added.content)
            and "think" not in added.content
        )
    ]
