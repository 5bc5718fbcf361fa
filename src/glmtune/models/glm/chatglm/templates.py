"""The chat formats of ChatGLM2 and ChatGLM3, which share a tokenizer file."""

import json
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from glmtune.core.chat.conversation import Call, Conversation
from glmtune.core.chat.parsing.notation import CallNotation, Literals, ReplyFormat
from glmtune.core.chat.template import TextFormat
from glmtune.core.chat.tools import as_metadata
from glmtune.core.example import Example, causal_example
from glmtune.models.glm.rounds import rounds_text
from glmtune.tokenization.sentence_piece import OneReplyTemplate, Pieces, PieceTemplate

_ADDED = ("[MASK]", "[gMASK]", "[sMASK]", "sop", "eop")
_ROLES = ("system", "user", "assistant", "observation")


class ChatGLM2Template(OneReplyTemplate):
    name = "chatglm2"
    position_step = (1,)

    def __init__(self, path: Path) -> None:
        super().__init__(Pieces(path, _ADDED))
        self._opening = [self.pieces.special("[gMASK]"), self.pieces.special("sop")]
        self._end = self.pieces.special("</s>")
        self.stop_ids = frozenset([self._end])
        self.text_format = TextFormat(tuple(self._opening), self._end)

    def _example(self, asked: Conversation, reply: list[int]) -> Example:
        text = rounds_text(asked.messages, gap="\n\n", first_number=1, bare_without_history=False)
        prompt = self._opening + self.pieces.encode(text)
        return causal_example(prompt + reply, [False] * len(prompt) + [True] * len(reply), asked.origin)


class ChatGLM3Template(PieceTemplate):
    """ChatGLM3's format as it was trained. The Jinja template that it ships gives other ids."""

    name = "chatglm3"
    has_tool_format = True
    position_step = (1,)

    def __init__(self, path: Path) -> None:
        super().__init__(Pieces(path, (*_ADDED, *(f"<|{role}|>" for role in _ROLES))))
        self._opening = [self.pieces.special("[gMASK]"), self.pieces.special("sop")]
        self._roles = {role: self.pieces.special(f"<|{role}|>") for role in _ROLES}
        self._end = self.pieces.special("</s>")
        self._line_feed = self.pieces.special("<0x0A>")
        self.stop_ids = frozenset([self._end, self._roles["user"], self._roles["observation"]])
        self.text_format = TextFormat(tuple(self._opening), self._end)

    def with_tools(self, conversation: Conversation) -> Conversation:
        return as_metadata(conversation, _python_call)

    def encode(self, conversation: Conversation) -> Example:
        # A call hands over to the tool, whether or not the record goes on to its answer.
        return self._example(
            conversation, self._roles["observation"] if conversation.messages[-1].metadata else self._end
        )

    def prompt(self, conversation: Conversation) -> Example:
        return self._example(conversation, self._roles["assistant"])

    def is_one_sequence(self, conversation: Conversation) -> bool:
        return True

    @cached_property
    def reply_format(self) -> ReplyFormat:
        turn, keywords = "<|assistant|>", Literals("python", "(", "=", ", ", ")", "'")
        python = CallNotation("", "\n```python\ntool_call", keywords, "\n```", between=turn)
        as_json = replace(python, after_name="\n", arguments=Literals(), after="")  # Data in GLM-4's layout has this.
        controls = {self._roles["assistant"]: turn}
        return ReplyFormat(
            (python, as_json), header="\n", turn_header=turn, controls=controls, header_end=self._line_feed
        )

    def _example(self, conversation: Conversation, last: int) -> Example:
        ids, trained = list(self._opening), [False] * len(self._opening)
        ends_reply = False
        for message in conversation.messages:
            content = message.content
            if message.tools:
                content += "\n" + json.dumps(json.loads(message.tools), indent=4, ensure_ascii=False)
            body = self.pieces.encode(message.metadata + "\n") + self.pieces.encode(content)
            ids += [self._roles[message.role], *body]
            trained += [ends_reply, *[message.trained] * len(body)]
            ends_reply = message.trained
        return causal_example([*ids, last], [*trained, ends_reply], conversation.origin)


def _python_call(call: Call) -> str:
    arguments = ", ".join(f"{name}={value!r}" for name, value in json.loads(call.arguments).items())
    return f"```python\ntool_call({arguments})\n```"
