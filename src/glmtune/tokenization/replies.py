"""Turn the ids that a model generated into reasoning, text and tool calls, whole or while they come."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace

from glmtune.core.chat.conversation import Conversation
from glmtune.core.chat.parsing.parser import ReplyParser
from glmtune.core.chat.parsing.reply import ParsedReply
from glmtune.core.chat.reasoning import split_reasoning
from glmtune.core.chat.template import Template
from glmtune.core.chat.tools import tools_in_text
from glmtune.core.example import Example
from glmtune.tokenization.text_stream import TextStream


class ReplyStream:
    """Parses a reply from its ids. For `tools` and `inline`, see `ReplyParser`."""

    def __init__(self, template: Template, prompt: Example | bool, tools: str = "", inline: bool = False) -> None:
        """Of the `prompt`, it is enough to say whether it opened the reasoning."""
        self._form, self._stop_ids, self._text = template.reply_format, template.stop_ids, TextStream(template)
        opened = prompt if isinstance(prompt, bool) else template.opens_reasoning(prompt)
        self.parser = ReplyParser(self._form, opened, tools, inline)
        self._in_first_line = True
        self._deltas: list[ParsedReply] = []

    @property
    def reply(self) -> ParsedReply:
        """All the deltas so far, joined."""
        return ParsedReply.joined(self._deltas)

    def push(self, ids: Iterable[int]) -> ParsedReply:
        """Take new ids, and return what they add for good."""
        form = self._form
        symbols: list[str] = []
        run: list[int] = []
        for token in ids:
            if token in form.controls or form.respelled.get(token):
                symbols += self._end_of(run)
                symbols += [form.controls[token]] if token in form.controls else form.respelled[token]
                self._in_first_line = True
            elif token not in form.respelled and token not in self._stop_ids:
                run.append(token)
                if token == form.header_end and self._in_first_line:
                    symbols += self._end_of(run)
                    self._in_first_line = False
        self._deltas.append(self.parser.feed([*symbols, *self._text.push(run)]))
        return self._deltas[-1]

    def finish(self, stopped: bool) -> ParsedReply:
        """Return the last delta. `stopped` is whether the model ended the reply itself."""
        rest = self.parser.feed(self._text.finish(is_cut_off=not stopped))
        self._deltas.append(ParsedReply.joined([rest, self.parser.finish(stopped)]))
        return self._deltas[-1]

    def _end_of(self, run: list[int]) -> str:
        text = self._text.push(run) + self._text.finish()
        run.clear()
        return text


def parse_reply(
    template: Template, prompt: Example, ids: Sequence[int], stopped: bool, tools: str = "", is_bound: bool = False
) -> ParsedReply:
    """Parse a finished reply. Unlike a stream, this can correct itself in the light of the reply's end.

    A reply that `is_bound` to a grammar needs no correction: a marker within its answer is text.
    """

    def parsed(after: Example | bool) -> tuple[ParsedReply, bool]:
        stream = ReplyStream(template, after, tools)
        stream.push(ids)
        stream.finish(stopped)
        return stream.reply, stream.parser.is_reasoning

    reply, never_closed = parsed(prompt)
    if is_bound:
        return reply
    if never_closed and stopped and not reply.shown:
        # A model that stops inside the reasoning block has answered there. Release 1 trained some to.
        unopened, _ = parsed(False)
        return unopened if unopened.shown else ParsedReply(text=reply.reasoning)
    if not reply.reasoning and (parts := split_reasoning(reply.text, template.markers)).reasoning:
        return replace(reply, reasoning=parts.reasoning, text=parts.text)  # Only the closing marker was written.
    return reply


def reply_text(template: Template, ids: Sequence[int], opened: bool) -> str:
    """Decode a reply as `chat` shows it: without the format's header, and with any reasoning between its markers."""
    stream = ReplyStream(template, opened, inline=True)
    return stream.push(ids).text + stream.finish(True).text


def tools_of(conversation: Conversation) -> str:
    """Return the `tools` with which to parse a reply in this conversation: empty if it has nothing to do with tools."""
    lists = [json.loads(each.tools) if each.tools else tools_in_text(each) for each in conversation.messages]
    uses_tools = conversation.uses_tools or any(message.uncut for message in conversation.messages)
    return json.dumps([tool for tools in lists for tool in tools], ensure_ascii=False) if uses_tools else ""
