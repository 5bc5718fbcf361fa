"""GLM's sequence-to-sequence format: `[CLS] source MASK <|endoftext|>`, then the span that fills the mask."""

from pathlib import Path

from glmtune.core.chat.conversation import Conversation
from glmtune.core.chat.template import Blanks, TextFormat
from glmtune.core.example import Example, blank_filling_example
from glmtune.tokenization.sentence_piece import OneReplyTemplate, Pieces

DEFAULT_MASK = "[sMASK]"
_ADDED = (
    *("<|endoftext|>", "[SEP]", "[CLS]", "[MASK]", "[UNUSED1]", "[UNUSED2]"),
    *("<|startofpiece|>", "<|endofpiece|>", "[sMASK]", "[gMASK]"),
)


class GLMTemplate(OneReplyTemplate):
    name = "glm"
    position_step = (0, 1)

    def __init__(self, path: Path, mask_token: str, gmask_is_end_of_piece: bool) -> None:
        super().__init__(Pieces(path, _ADDED))
        special = self.pieces.special
        self.mask_token = mask_token
        self._opening, self._closing = special("[CLS]"), special("<|endoftext|>")
        self._start, self._end = special("<|startofpiece|>"), special("<|endofpiece|>")
        gmask = self._end if gmask_is_end_of_piece else special("[gMASK]")
        self._mask = gmask if mask_token == "[gMASK]" else special(mask_token)
        # The hub's [gMASK] row is a copy of the end's, so the two are always equally likely.
        self.stop_ids = frozenset([self._end, gmask])
        blanks = Blanks(self._start, self._end, gmask, special("[MASK]"), special("[sMASK]"))
        self.text_format = TextFormat((self._opening,), self._closing, blanks)

    def _example(self, asked: Conversation, reply: list[int]) -> Example:
        text = "\n".join(message.content for message in asked.messages)  # The model has no chat format.
        # Choosing [MASK] asks for a blank within the text to be filled, so only then is its name more than text.
        parts = text.split("[MASK]") if self.mask_token == "[MASK]" else [text]
        stretches = [[*self.pieces.encode(part), self._mask] for part in parts]
        context = [self._opening, *(token for stretch in stretches for token in stretch), self._closing]
        return blank_filling_example(context, [self._start, *reply], len(stretches[0]), asked.origin)
