"""Incremental detokenization in linear time. A token may be part of a character, so a text's end can still change."""

import os.path
import re
from collections.abc import Iterable

from glmtune.core.chat.template import PARTIAL_CHARACTER, Template

_LONGEST_CHARACTER = 4
_CONTEXT_TOKENS = 8
# The start of `<n>` or `<|blank_4|>`, which ChatGLM-6B reads as white space.
_UNSTABLE = re.compile(r"<[\w|]{0,10}\Z", re.ASCII)


class TextStream:
    """Decodes ids as they come. The pieces that it returns add up to `template.decode` of them all."""

    def __init__(self, template: Template) -> None:
        self._decode, self._stray_byte = template.decode, template.stray_byte
        self._ids: list[int] = []
        """The ids whose text may still change, after a few that give them context."""
        self._given = 0

    def push(self, ids: Iterable[int]) -> str:
        """Return the new text that no later token can change."""
        self._ids += ids
        whole = self._decode(self._ids)
        # A stray byte token can corrupt the byte-encoded characters before it.
        texts = [whole, self._decode([*self._ids, *self._stray_byte])]
        settled = _UNSTABLE.sub("", os.path.commonprefix(texts).rstrip(PARTIAL_CHARACTER))  # noqa: RUF071  Not paths.
        new, self._given = settled[self._given :], max(self._given, len(settled))
        if len(self._ids) > 2 * _CONTEXT_TOKENS:
            self._forget(whole)
        return new

    def finish(self, is_cut_off: bool = False) -> str:
        """Return the rest, and start anew. A text that `is_cut_off` loses an incomplete last character."""
        ids, given = self._ids, self._given
        self._ids, self._given = [], 0
        if not is_cut_off:
            return self._decode(ids)[given:]
        # Some tokenizers give up on a whole run of bytes if its end is missing, so try without the last few.
        lengths = range(len(ids), max(len(ids) - _LONGEST_CHARACTER, 0), -1)
        texts = (self._decode(ids[:length]).rstrip(PARTIAL_CHARACTER) for length in lengths)
        return max(texts, key=len, default="")[given:]

    def _forget(self, whole: str) -> None:
        """Drop the oldest ids, if the others alone still decode to all that is unsettled, and something before it."""
        tail, waiting = self._ids[-_CONTEXT_TOKENS:], len(whole) - self._given
        text = self._decode(tail)
        if len(text) > waiting >= 0 and text[-waiting - 1 :] == whole[-waiting - 1 :]:
            self._ids, self._given = tail, len(text) - waiting
