"""Detect a chat template's thinking switch and its notation for reasoning."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from glmtune.core.chat.conversation import Message
from glmtune.core.chat.reasoning import THINK, Markers
from glmtune.tokenization.jinja.renderer import NEXT_QUESTION, QUESTION, REPLY, Entry, Renderer
from glmtune.tokenization.jinja.tool_format import ASKED, CALL, OFFER, ToolFormat

_REASONING = "Sample reasoning"
_TAG = re.compile(r"<[^\s<>]+>|\[[^\s\[\]]+\]")
_BLOCK_AT_THE_END = re.compile(r"(?P<lead>\s*)<(?P<name>[\w:]+)>(?P<inner>\s*)(?:</(?P=name)>(?P<gap>\s*))?\Z")
_PROMPT_TAIL = 400
"""More characters than any prompt's own block of reasoning has."""


class Switch(NamedTuple):
    """An argument of the template, with its values for thinking on and off."""

    name: str
    on: bool | int = True
    off: bool | int = False

    @property
    def is_budget(self) -> bool:
        """Whether it is a token budget, which is set to 0 only on request."""
        return not isinstance(self.on, bool)


SWITCHES = (Switch("enable_thinking"), Switch("thinking"), Switch("reasoning"), Switch("thinking_budget", -1, 0))


def find_switch(renderer: Renderer) -> Switch | None:
    """Find the first known argument that changes the prompt."""
    for switch in (each for each in SWITCHES if renderer.mentions(each.name)):
        on, off = (renderer.attempt([QUESTION], True, kwargs={switch.name: value}) for value in switch[1:])
        if on and off and on != off:
            return switch
    return None


def thinking_asked(kwargs: Mapping[str, Any]) -> bool | None:
    """Whether `chat_template_kwargs` turn thinking on or off, under any known name."""
    return next((bool(kwargs[each.name]) for each in SWITCHES if isinstance(kwargs.get(each.name), int)), None)


@dataclass(frozen=True)
class ReasoningFormat:
    markers: Markers
    before: str
    """What precedes reasoning when the prompt has not opened the block: the opening marker, with its white space."""
    after: str
    """What stands between reasoning and the rest of the reply, as the template writes that alone."""
    carrier: Literal["field", "parts"] | None = None
    """How a message hands its reasoning to the template. None if the template never writes any."""
    reads_inline: bool = False
    """Whether the template copes with reasoning that is left in a message's content."""

    @classmethod
    def of(cls, renderer: Renderer, switch: Switch | None, tools: ToolFormat) -> "ReasoningFormat | None":
        on, off = ({switch.name: value} for value in switch[1:]) if switch else ({}, {})
        found = _as_written(renderer, on, tools) or _as_prompted(renderer, on, off)
        opening, closing = (found.markers.opening, found.markers.closing) if found else (THINK.opening, THINK.closing)
        inline = REPLY | {"content": f"{opening}{_REASONING}{closing}{REPLY['content']}"}
        last, history = (
            renderer.attempt([QUESTION, inline, *more], False, kwargs=on).partition(QUESTION["content"])[2]
            for more in ([], [NEXT_QUESTION])
        )
        if not found and REPLY["content"] in history and _REASONING not in history:
            found = cls(THINK, f"{THINK.opening}\n", f"\n{THINK.closing}\n\n")
        reads_inline = REPLY["content"] in last and max(last.count(closing), history.count(closing)) <= 1
        return found and replace(found, reads_inline=reads_inline)

    def carried(self, entry: Entry) -> Entry:
        """Move `reasoning_content` to where the template reads it."""
        if "reasoning_content" not in entry:
            return entry
        reasoning = entry["reasoning_content"]
        if self.carrier == "field":  # transformers has not always copied one name to the others.
            return entry | {"thinking": reasoning, "reasoning": reasoning}
        entry = {key: value for key, value in entry.items() if key != "reasoning_content"}
        if self.carrier == "parts":
            entry["content"] = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": entry["content"]}]
        return entry

    def state_after(self, prompt: str) -> Literal["open", "closed"] | None:
        """Whether a prompt ends inside the block of reasoning, after it, or before it."""
        end = prompt[-_PROMPT_TAIL:].rstrip()
        return (
            "open" if end.endswith(self.markers.opening) else "closed" if end.endswith(self.markers.closing) else None
        )

    def stems(self, prompt: str) -> list[str]:
        """List a prompt and its variants without the trailing reasoning block."""
        if not self.state_after(prompt):
            return [prompt]
        start = max(len(prompt) - _PROMPT_TAIL, 0)
        cuts = sorted(
            (prompt.rfind(each, start) for each in (self.markers.opening, self.markers.closing)), reverse=True
        )
        return [prompt, *(stem for cut in cuts if cut >= 0 for stem in (prompt[:cut], prompt[:cut].rstrip()))]

    def without_empty_block(self, written: str) -> str:
        opening, closing = re.escape(self.markers.opening), re.escape(self.markers.closing)
        return re.sub(rf"\A\s*(?:{opening}\s*)?{closing}\s*", "", written)

    def in_front_of(self, body: str, reply: Message, prompt: str) -> str:
        """Prepend the reply's reasoning and markers to `body`, omitting whatever the prompt has already written."""
        state = self.state_after(prompt)
        if state == "closed" or not (state or reply.reasoning):
            return body
        if reply.inline:
            start = reply.reasoning.lstrip() if state else self.before.rstrip() + reply.reasoning
            gap = reply.content[: len(reply.content) - len(reply.content.lstrip())]
            return start + self.markers.closing + gap + body.lstrip()
        ends_in_space = self.after != self.after.rstrip()
        return (
            ("" if state else self.before) + reply.reasoning + self.after + (body.lstrip() if ends_in_space else body)
        )

    def is_balanced(self, written: str, reply: Message, prompt: str) -> bool:
        """Whether there is one block at most, and it is closed. Markers within the record's own texts do not count."""
        texts = [reply.content, reply.reasoning, *(call.arguments for call in reply.calls)]
        opened, closed = (
            written.count(marker) - sum(text.count(marker) for text in texts)
            for marker in (self.markers.opening, self.markers.closing)
        )
        state = self.state_after(prompt)
        blocks_allowed = 0 if state == "closed" else 1
        return closed == opened + (state == "open") and closed <= blocks_allowed


def _as_written(renderer: Renderer, on: Mapping[str, Any], tools: ToolFormat) -> ReasoningFormat | None:
    """Detect the notation of a template that writes reasoning."""
    answer = Message("assistant", REPLY["content"])
    chats = [[ASKED, answer], *([[*[OFFER] * bool(tools.tools), ASKED, CALL]] if tools.calls else [])]
    for *asked, reply in chats:
        (*context, entry), offered = tools.entries([*asked, replace(reply, reasoning=_REASONING)])
        prompt = renderer.attempt(context, True, offered, on)
        for probe in (ReasoningFormat(THINK, "", "", "field"), ReasoningFormat(THINK, "", "", "parts")):
            whole = renderer.attempt([*context, probe.carried(entry)], False, offered, on)
            head, found, tail = whole.partition(_REASONING)
            after = tail.partition(reply.content or reply.calls[0].name)[0]
            closing, tags = _TAG.search(after), list(_TAG.finditer(head))
            # One that does not know typed parts prints them in Python's notation.
            if not (found and closing and tags) or "'type': 'thinking'" in whole:
                continue
            before = head.removeprefix(prompt) if head.startswith(prompt) else ""
            before = before if before.strip() else head[tags[-1].start() :]
            header = after[closing.end() :] if reply.content else ""
            markers = Markers(before.strip(), closing[0], header if header.strip() else "")
            if markers.answer_header:  # A reply without reasoning starts with the end of it too.
                plain = renderer.attempt([*context, REPLY], False, offered, on).removeprefix(prompt)
                after = after.removesuffix(plain.partition(reply.content)[0])
            return ReasoningFormat(markers, before, after if reply.content else after[: closing.end()], probe.carrier)
    return None


def _as_prompted(renderer: Renderer, on: Mapping[str, Any], off: Mapping[str, Any]) -> ReasoningFormat | None:
    """Detect the notation of a template that only opens a block, or writes an empty one."""
    head = renderer.attempt([QUESTION, REPLY], False, kwargs=on).rpartition(REPLY["content"])[0]
    opened, closed = (renderer.attempt([QUESTION], True, kwargs=kwargs) for kwargs in (on, off))
    for text in (head, closed):
        if (block := _BLOCK_AT_THE_END.search(text)) and block["gap"] is not None:
            inner, half = block["inner"], len(block["inner"]) // 2
            markers = Markers(f"<{block['name']}>", f"</{block['name']}>")
            return ReasoningFormat(
                markers, markers.opening + inner[:half], inner[half:] + markers.closing + block["gap"]
            )
    block = _BLOCK_AT_THE_END.search(opened)
    # A tag that a finished answer follows too is the role's.
    if not block or head.rstrip().endswith(f"<{block['name']}>"):
        return None
    markers, inner = Markers(f"<{block['name']}>", f"</{block['name']}>"), block["inner"]
    return ReasoningFormat(markers, markers.opening + inner, inner + markers.closing + (2 * inner or block["lead"]))
