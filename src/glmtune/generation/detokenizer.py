"""Incremental detokenization. A token may be part of a character, so the end of the text can still change."""

import copy
import os.path
import re
from collections.abc import Sequence
from itertools import islice
from typing import Self

from glmtune.core.chat.template import Template
from glmtune.core.example import Example

_PARTIAL = "\ufffd"
"""What the bytes of an incomplete character decode to."""
_LONGEST_CHARACTER = 4
_IDS_SEARCHED_FOR_A_BYTE = 2048
# Bytes that may become a character, or the start of `<n>` or `<|blank_4|>`, which ChatGLM-6B reads as white space.
_UNSTABLE = re.compile(rf"(?:<[\w|]{{0,10}})?{_PARTIAL}*\Z", re.ASCII)


class IncrementalDetokenizer:
    """Decodes a chat reply while it grows."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self._in_reasoning = False
        # A stray byte token can corrupt the byte-encoded characters before it. Byte tokens have low ids.
        stray = (token for token in range(_IDS_SEARCHED_FOR_A_BYTE) if template.decode([token]) == _PARTIAL)
        self._stray_byte = list(islice(stray, 1))

    def after(self, prompt: Example) -> Self:
        """Return a detokenizer for the reply to `prompt`, which may have opened a reasoning block."""
        detokenizer = copy.copy(self)
        detokenizer._in_reasoning = self.template.opens_reasoning(prompt)
        return detokenizer

    def whole(self, ids: Sequence[int]) -> str:
        return self.template.reply_text(ids, self._in_reasoning)

    def truncated(self, ids: Sequence[int]) -> str:
        """Decode a truncated reply, dropping an incomplete last character."""
        # Some tokenizers give up on a whole run of bytes if its end is missing, so try without the last few.
        lengths = range(len(ids), max(len(ids) - _LONGEST_CHARACTER, 0), -1)
        return max((self.whole(ids[:length]).rstrip(_PARTIAL) for length in lengths), key=len, default="")

    def settled(self, ids: Sequence[int]) -> str:
        """Return the part of the text that no later token can change."""
        if self.template.may_be_header(ids, self._in_reasoning):
            return ""
        texts = [self.whole(ids), self.whole([*ids, *self._stray_byte])]
        text = os.path.commonprefix(texts)  # noqa: RUF071  Compares characters, not paths.
        return _UNSTABLE.sub("", text)
