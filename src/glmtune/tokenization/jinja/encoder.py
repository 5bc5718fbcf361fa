"""Tokenize a rendered chat so that the template's control tokens count and the same text from a user does not."""

import re
import secrets
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer

from glmtune.tokenization.sentence_piece import split_at_tokens


class ChatEncoder:
    """Encodes with a copy of the tokenizer in which control tokens have secret names.

    Encoding the text between control tokens piece by piece would be simpler, but changes the ids wherever a
    tokenizer marks the start of its input or lets a control token swallow white space. transformers' own
    `sanitize_control_tokens` cannot say which ids belong to a reply.
    """

    def __init__(self, backend: Tokenizer, controls: Iterable[int], unknown: int | None) -> None:
        added = backend.get_added_tokens_decoder()
        tokens = {token: added[token] for token in controls if token in added}
        self._ids = {added_token.content: token for token, added_token in tokens.items()}
        self._names = {token: name for name, token in self._ids.items()}
        self._escaped = {name: name.replace('"', '\\"') for name in self._ids if '"' in name}
        self.control_pattern = re.compile("|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)")
        self._never_from_text = self._names.keys() - {unknown}
        self._secret = "\ue000" + secrets.token_hex(8)
        self._disguise = "h" + secrets.token_hex(8)  # Only letters and digits, which no template escapes.
        self._hidden = re.compile(f"{self._disguise}h(\\d+)h")
        self.reads_control_names = False
        """Whether a control token's name in a user's text is that token after all."""

        self._backend = Tokenizer.from_str(backend.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.add_special_tokens([_renamed(token, token.content, special=True) for token in tokens.values()])
        self._backend.encode_special_tokens = True  # Despite its name, this makes them ordinary text.
        self._break = self._secret + "break\ue001"
        aliases = [_renamed(added_token, self._alias(token), special=False) for token, added_token in tokens.items()]
        self._backend.add_tokens([*aliases, AddedToken(self._break, normalized=False)])
        self._real_ids = {self._backend.token_to_id(self._alias(token)): token for token in tokens}
        self._break_id = self._backend.token_to_id(self._break)
        # Older SentencePiece conversions put a space after every added token, so a break would alter the text.
        joined = [token for token in self._encode(f"a{self._break}b").ids if token != self._break_id]
        self._can_break = self._backend.decode(joined) == self._backend.decode(self._encode("ab").ids)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the one setting that pickling a tokenizer loses."""
        vars(self).update(state)
        self._backend.encode_special_tokens = True

    def control_id(self, name: str) -> int:
        return self._ids[name]

    def hide(self, content: str) -> str:
        """Disguise control token names in user text before rendering."""
        return self.control_pattern.sub(lambda match: f"{self._disguise}h{self._ids[match[0]]}h", content)

    def hide_in_json(self, text: str) -> str:
        """As `hide`, but also where JSON has escaped a name, as it does Gemma's `<|"|>`."""
        for name, escaped in self._escaped.items():
            text = text.replace(escaped, self.hide(name))
        return self.hide(text)

    def unhide(self, text: str) -> str:
        return self._hidden.sub(lambda match: self._names[int(match[1])], text)

    def encode(self, sections: Sequence[str]) -> list[list[int]]:
        """Tokenize alternating prompts and replies. No token spans a prompt's end."""
        texts = [self._reveal(section) for section in sections]
        if self._can_break:
            texts = [self._break + text if index % 2 else text for index, text in enumerate(texts)]
        ends = list(accumulate(map(len, texts)))
        encoding = self._encode("".join(texts))
        ids: list[list[int]] = [[] for _ in sections]
        for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self._real_ids:
                # A control token may have swallowed the white space beside it, from another section.
                ids[bisect_right(ends, (start + stop) // 2)].append(self._real_ids[token])
            elif token != self._break_id:
                section = ids[min(bisect_right(ends, max(start, stop - 1)), len(ends) - 1)]
                section.extend(self._as_text(token))
        return ids

    def encode_text(self, text: str) -> list[int]:
        return self._encode(text).ids

    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        """Tokenize user texts, with no control tokens unless `reads_control_names`."""
        texts = list(map(self._aliased, texts)) if self.reads_control_names else texts
        encoded = (encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False))
        plain = [
            ids if self._never_from_text.isdisjoint(ids) else [piece for token in ids for piece in self._as_text(token)]
            for ids in encoded
        ]
        if not self.reads_control_names:
            return plain
        return [[self._real_ids.get(each, each) for each in ids] for ids in plain]

    def split(self, text: str) -> list[str]:
        return split_at_tokens(text, self._encode(text).offsets)

    def _encode(self, text: str) -> Encoding:
        return self._backend.encode(text, add_special_tokens=False)

    def _alias(self, token: int) -> str:
        return f"{self._secret}c{token}\ue001"

    def _aliased(self, text: str) -> str:
        return self.control_pattern.sub(lambda match: self._alias(self._ids[match[0]]), text)

    def _reveal(self, rendered: str) -> str:
        return (
            self._aliased(self.unhide(rendered)) if self.reads_control_names else self.unhide(self._aliased(rendered))
        )

    def _as_text(self, token: int) -> list[int]:
        """Spell out a control token that a Unigram or word vocabulary gave for plain text."""
        if token not in self._never_from_text:
            return [token]
        return [piece for character in self._names[token] for piece in self._encode(character).ids]


def _renamed(token: AddedToken, name: str, special: bool) -> AddedToken:
    return AddedToken(name, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized, special=special)
