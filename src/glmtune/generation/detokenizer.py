"""The text of tokens that are still being generated. Tokens are not characters, so its end may yet change."""

import copy
import os.path
import re
from collections.abc import Sequence
from itertools import islice
from typing import Self

from glmtune.core.chat.template import Template
from glmtune.core.example import Example

_HALF = "\ufffd"
"""What a tokenizer gives for bytes that are no whole character."""
_LONGEST_CHARACTER = 4
_IDS_SEARCHED_FOR_A_BYTE = 2048
_IDS_OF_CONTEXT = 8
# Bytes that may become a character, or the start of `<n>` or `<|blank_4|>`, which ChatGLM-6B reads as white space.
_UNSETTLED = re.compile(rf"(?:<[\w|]{{0,10}})?{_HALF}*\Z", re.ASCII)


class IncrementalDetokenizer:
    """Of a reply in a chat."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self._opened = False
        # It can spoil the characters before it, if they were spelt in bytes too. Such tokens have low ids.
        stray = (token for token in range(_IDS_SEARCHED_FOR_A_BYTE) if template.decode([token]) == _HALF)
        self._stray_byte = list(islice(stray, 1))

    def after(self, prompt: Example) -> Self:
        """For the reply to one prompt, which may have opened its reasoning."""
        detokenizer = copy.copy(self)
        detokenizer._opened = self.template.opens_reasoning(prompt)
        return detokenizer

    def whole(self, ids: Sequence[int]) -> str:
        return self.template.reply_text(ids, self._opened)

    def cut_off(self, ids: Sequence[int]) -> str:
        """Without a character that the limit on length divided."""
        # Some tokenizers give up on a whole run of bytes if its end is missing, so try without the last few.
        lengths = range(len(ids), max(len(ids) - _LONGEST_CHARACTER, 0), -1)
        return max((self.whole(ids[:length]).rstrip(_HALF) for length in lengths), key=len, default="")

    def settled(self, ids: Sequence[int]) -> str:
        """The start of the text that no later token can change."""
        if self._may_be_header(ids):
            return ""
        texts = [self.whole(ids), self.whole([*ids, *self._stray_byte])]
        text = os.path.commonprefix(texts)  # noqa: RUF071  By character is what is wanted.
        return _UNSETTLED.sub("", text)

    def _may_be_header(self, ids: Sequence[int]) -> bool:
        return self.template.may_be_header(ids, self._opened)


class ContinuationDetokenizer(IncrementalDetokenizer):
    """Of what follows a plain text."""

    def __init__(self, template: Template, prompt_ids: Sequence[int]) -> None:
        super().__init__(template)
        # Decoded alone, the first word would lose its leading space. Half a character is no use as context.
        tails = (prompt_ids[-length:] for length in range(1, _IDS_OF_CONTEXT))
        self._context = next((tail for tail in tails if _is_words(template.decode(tail))), [])
        self._known = len(template.decode(self._context))

    def whole(self, ids: Sequence[int]) -> str:
        return self.template.decode([*self._context, *ids])[self._known :]

    def _may_be_header(self, ids: Sequence[int]) -> bool:
        return False


def _is_words(text: str) -> bool:
    return bool(text) and _HALF not in text
