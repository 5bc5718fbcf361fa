"""The tokens that end an answer and a tool call in a chat template's format."""

import os.path
import re
from typing import Any

from glmtune.core.chat.conversation import Message
from glmtune.core.errors import BadRecord
from glmtune.tokenization.jinja.encoder import ChatEncoder
from glmtune.tokenization.jinja.renderer import NEXT_QUESTION, QUESTION, REPLY, Renderer
from glmtune.tokenization.jinja.tool_format import ASKED, CALL, OFFER, RESULT, ToolFormat


class Endings:
    def __init__(
        self, renderer: Renderer, encoder: ChatEncoder, tools: ToolFormat, tokenizer: Any, declared_stops: set[int]
    ) -> None:
        self._encoder, self._has_turn_for_each_call = encoder, tools.reads_metadata
        # What the template writes after a reply that comes last, and after one that is followed by a question.
        self._tail = renderer.render([QUESTION, REPLY], False).rpartition(REPLY["content"])[2]
        history = renderer.render([QUESTION, REPLY, NEXT_QUESTION], False)
        between = history.partition(REPLY["content"])[2].partition(NEXT_QUESTION["content"])[0]
        self.of_answer, self.terminator = self._find_for_answer(between, tokenizer, declared_stops)
        """The text from the end of an answer up to and including its terminator, and that token."""
        after = self._tail.removeprefix(self.of_answer)
        self.space_after = after[: len(after) - len(after.lstrip())] if after != self._tail else ""
        """The white space that follows an answer's terminator."""
        self._next_role_ends = not self._tail and between.startswith(self.of_answer)
        self.stop_ids = frozenset({self.terminator, *declared_stops})
        self.of_call = self.of_answer
        if tools.calls:
            self._find_for_call(renderer, tools)
        names = sorted(tokenizer.convert_ids_to_tokens(sorted(self.stop_ids)), key=len, reverse=True)
        self._stops = re.compile("|".join(map(re.escape, names)))

    def split(self, written: str, start: int = 0) -> tuple[str, str]:
        """Split rendered text into the reply and any terminator after `start`."""
        if stop := self._stops.search(written, start):
            return written[: stop.start()], stop[0]
        return written.removesuffix(self._tail), ""

    def after(self, reply: Message, following: Message | None) -> str:
        """Return the terminator for a reply that the template leaves open."""
        if self._next_role_ends and following:
            if following.role == "observation":
                return self.of_call
            is_call = bool(reply.calls or reply.metadata)
            if self._has_turn_for_each_call and following.text and (following.role == "assistant" or not is_call):
                return f"<|{following.role}|>"
        return self.of_call if reply.calls or reply.metadata else self.of_answer

    def _find_for_answer(self, between: str, tokenizer: Any, declared_stops: set[int]) -> tuple[str, int]:
        for text in (os.path.commonprefix([self._tail, between]), self._tail):  # noqa: RUF071  By character.
            if found := self._controls_in(text):
                return next((ending for ending in found if ending[1] in declared_stops), found[0])
        # GLM writes nothing after a reply: the next role's token ends it.
        if (role := self._opening_control(between)) and role[1] in declared_stops:
            return role
        if tokenizer.eos_token is None:
            raise BadRecord("neither the chat template nor the tokenizer has a token that ends a reply")
        return tokenizer.eos_token, tokenizer.eos_token_id

    def _find_for_call(self, renderer: Renderer, tools: ToolFormat) -> None:
        """Add a call's terminator to the stop tokens, even if undeclared."""
        (*chat, result), offered = tools.entries([*[OFFER] * bool(tools.tools), ASKED, CALL, RESULT])
        last, answered = (renderer.attempt(entries, False, offered) for entries in (chat, [*chat, result]))
        own = self._controls_in(last.rpartition("Sample argument")[2])
        if any(token in self.stop_ids for _, token in own):
            return
        if self._next_role_ends and (role := self._opening_control(answered.removeprefix(last))):
            self.of_call, self.stop_ids = role[0], self.stop_ids | {role[1]}
        elif own and self.of_answer in self._tail and last.rstrip().endswith(own[-1][0]):
            self.stop_ids |= {own[-1][1]}

    def _controls_in(self, text: str) -> list[tuple[str, int]]:
        """List each control token, with the text up to its end."""
        matches = self._encoder.control_pattern.finditer(text)
        return [(text[: match.end()], self._encoder.control_id(match[0])) for match in matches]

    def _opening_control(self, text: str) -> tuple[str, int] | None:
        return self._controls_in(text)[0] if self._encoder.control_pattern.match(text.lstrip()) else None
