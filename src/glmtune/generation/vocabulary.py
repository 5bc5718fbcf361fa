"""The bytes that each token of a tokenizer stands for."""

import re
from collections.abc import Iterable
from functools import cached_property
from weakref import WeakKeyDictionary

from glmtune.core.chat.template import Template

BYTES = 256
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_KNOWN: WeakKeyDictionary[Template, "Vocabulary"] = WeakKeyDictionary()


class Vocabulary:
    """Spells each token in symbols: a character below 256 is a byte, and a later one is a control token.

    A token's bytes are what the template's own decoder adds for it, so a grammar sees the text that the user will.
    """

    def __init__(self, template: Template) -> None:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        self.stop_ids, self._control_names = sorted(template.stop_ids), template.control_names
        self.names = template.token_names()
        self.controls: list[int] = []
        self.spellings: list[str] = []
        """By token id. An unused id has the empty spelling."""
        byte_level = {ord(character): byte for byte, character in bytes_to_unicode().items()}
        anchor = template.encode_texts(["a"])[0]  # Decoded alone, a token would lose its leading space.
        start = len(template.decode(anchor))
        for token, name in enumerate(self.names):
            text = template.decode([*anchor, token])[start:] if name else ""
            if token in template.stop_ids or (name and (not text or self._control_names.fullmatch(name))):
                spelling = chr(BYTES + len(self.controls))
                self.controls.append(token)
            elif "\ufffd" not in text or "\ufffd" in name:
                spelling = _symbols(text)
            else:  # Part of a character.
                spelling = (
                    chr(int(byte[1], 16)) if (byte := _BYTE_TOKEN.fullmatch(name)) else name.translate(byte_level)
                )
            self.spellings.append(spelling)

    @classmethod
    def of(cls, template: Template) -> "Vocabulary":
        """Return a template's vocabulary, which takes about a second the first time."""
        if template not in _KNOWN:
            _KNOWN[template] = cls(template)
        return _KNOWN[template]

    def __len__(self) -> int:
        return len(self.names)

    def bytes_of(self, token: int) -> bytes | None:
        """Return a token's bytes, or None for a control token or an unused id."""
        spelling = self.spellings[token] if token < len(self) else ""
        return spelling.encode("latin-1") if spelling and ord(spelling[0]) < BYTES else None

    def spell_ids(self, ids: Iterable[int]) -> str:
        return "".join(self.spellings[token] for token in ids)

    def spell(self, text: str) -> str:
        """Spell a piece of a chat format, in which a control token's name is that token."""
        controls = {self.names[token]: self.spellings[token] for token in self.controls}
        parts, done = [], 0
        for match in self._control_names.finditer(text):
            parts += [_symbols(text[done : match.start()]), controls.get(match[0]) or _symbols(match[0])]
            done = match.end()
        return "".join(parts) + _symbols(text[done:])

    def tokenize(self, spelling: str) -> list[int] | None:
        """Split symbols into few tokens, longest first. Return None if the vocabulary lacks one of them."""
        ids, start = [], 0
        while start < len(spelling):
            ends = range(min(start + self._longest, len(spelling)), start, -1)
            end = next((end for end in ends if spelling[start:end] in self._ids), None)
            if end is None:
                return None
            ids.append(self._ids[spelling[start:end]])
            start = end
        return ids

    @cached_property
    def _ids(self) -> dict[str, int]:
        # Where a byte token and an ordinary one spell the same, the ordinary one comes last and wins.
        order = sorted(range(len(self)), key=lambda token: not _BYTE_TOKEN.fullmatch(self.names[token]))
        return {self.spellings[token]: token for token in order}

    @cached_property
    def _longest(self) -> int:
        return min(max(map(len, self.spellings)), 32)


def _symbols(text: str) -> str:
    return text.encode().decode("latin-1")
