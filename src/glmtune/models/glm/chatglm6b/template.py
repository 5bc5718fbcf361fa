"""ChatGLM-6B's chat format: `prompt [gMASK] <sop> reply <eop>`, with `[Round i]` headers when there is history."""

from glmtune.core.chat.conversation import Conversation
from glmtune.core.chat.template import Blanks, TextFormat
from glmtune.core.example import Example, blank_filling_example
from glmtune.models.glm.rounds import rounds_text
from glmtune.tokenization.sentence_piece import OneReplyTemplate, Pieces


class ChatGLMTemplate(OneReplyTemplate):
    name = "chatglm"
    position_step = (0, 1)

    def __init__(self, pieces: Pieces) -> None:
        super().__init__(pieces)
        self._mask, self._start, self._end = map(pieces.special, ("[gMASK]", "<sop>", "<eop>"))
        self.stop_ids = frozenset([self._end])
        self.text_format = TextFormat((), self._end, Blanks(self._start, self._end, self._mask))

    def _example(self, asked: Conversation, reply: list[int]) -> Example:
        text = rounds_text(asked.messages, gap="\n", first_number=0, bare_without_history=True)
        context = [*self.pieces.encode(text), self._mask]
        return blank_filling_example(context, [self._start, *reply], len(context) - 1, asked.origin)
