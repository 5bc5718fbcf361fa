"""SentencePiece tokenizers, and base templates that use one."""

import hashlib
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import groupby, pairwise
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from glmtune.core.chat.conversation import Conversation
from glmtune.core.chat.template import Template
from glmtune.core.errors import InputError
from glmtune.core.example import Example
from glmtune.core.storage.files import check_not_lfs_pointer
from glmtune.core.system.cores import usable_cores
from glmtune.tokenization.replies import reply_text

TOKENIZER_REMEDY = "Copy it from the model's published folder, or name that folder with --tokenizer."
# Embeddings are padded to a round number of rows, but never by more than this.
_MAX_SPARE_ROWS = 1024
_MAX_THREADS = 16


class Pieces:
    """A SentencePiece model with special tokens numbered after its own."""

    reads_special_names = False
    """Whether a special token's name in a text is that token. Otherwise no text encodes to one."""

    def __init__(self, path: Path, added: Sequence[str] = ()) -> None:
        self.path = path
        self._processor = _load(path)
        self._added: Mapping[int, str] = dict(enumerate(added, start=self._processor.get_piece_size()))

    @property
    def size(self) -> int:
        return self._processor.get_piece_size() + len(self._added)

    def special(self, name: str) -> int:
        token = {name: token for token, name in self._added.items()}.get(name, self._processor.piece_to_id(name))
        if token == self._processor.unk_id():
            raise InputError(f"{self.path} does not belong to this model: it lacks {name}.", TOKENIZER_REMEDY)
        return token

    def check_fits(self, embedding_rows: int) -> None:
        if not 0 <= embedding_rows - self.size <= _MAX_SPARE_ROWS:
            raise InputError(
                f"{self.path} does not belong to these weights: it has {self.size} ids, not {embedding_rows}.",
                TOKENIZER_REMEDY,
            )

    def encode(self, text: str) -> list[int]:
        return self._encode_with_names(text) if self.reads_special_names else self._processor.encode(text)

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        if self.reads_special_names:
            return list(map(self._encode_with_names, texts))
        return self._processor.encode(texts, num_threads=min(usable_cores(), _MAX_THREADS))

    def fingerprint(self) -> str:
        return f"{hashlib.sha256(self._processor.serialized_model_proto()).hexdigest()} {self.size} {self._added}"

    def split(self, text: str) -> list[str]:
        return split_at_tokens(text, self._processor.encode_as_offset_mapping(text)["offsets"])

    def decode(self, ids: Sequence[int], show_special: bool = False) -> str:
        own, names = self._processor.get_piece_size(), self.special_names if show_special else {}
        known = [token for token in ids if 0 <= token < own or token in names]
        return "".join(
            "".join(names[token] for token in run) if named else self._processor.decode(list(run))
            for named, run in groupby(known, names.__contains__)
        )

    def names(self) -> list[str]:
        return [*map(self._processor.id_to_piece, range(self._processor.get_piece_size())), *self._added.values()]

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        """Matches special token names. ChatGLM's bare `sop` counts only after a mask."""
        names = sorted(self.special_names.values(), key=len, reverse=True)
        return re.compile("({})".format("|".join(r"(?<=MASK\])" * name.isalnum() + re.escape(name) for name in names)))

    def _encode_with_names(self, text: str) -> list[int]:
        ids = {name: token for token, name in self.special_names.items()}
        parts = enumerate(self.special_pattern.split(text))
        return [token for at, part in parts for token in ([ids[part]] if at % 2 else self._processor.encode(part))]

    @cached_property
    def special_names(self) -> dict[int, str]:
        controls = filter(self._processor.is_control, range(self._processor.get_piece_size()))
        return {**{token: self._processor.id_to_piece(token) for token in controls}, **self._added}


class PieceTemplate(Template):
    def __init__(self, pieces: Pieces) -> None:
        self.pieces = pieces

    @property
    def control_names(self) -> re.Pattern[str]:  # type: ignore[override]
        return self.pieces.special_pattern

    def allow_special_tokens(self) -> None:
        self.allows_special_tokens = self.pieces.reads_special_names = True

    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        return self.pieces.encode_all(texts)

    def fingerprint(self) -> str:
        return repr(
            [self.name, self.mask_token, self.text_format, self.allows_special_tokens, self.pieces.fingerprint()]
        )

    def round_trip(self, text: str) -> str:
        return self.pieces.decode(self.pieces.encode(text), self.allows_special_tokens)

    def split_text(self, text: str) -> list[str]:
        return self.pieces.split(text)

    def decode(self, ids: Sequence[int], show_special: bool = False) -> str:
        return self.pieces.decode(ids, show_special)

    def reply_text(self, ids: Sequence[int], opened: bool = False) -> str:
        return reply_text(self, ids, opened)

    def token_names(self) -> list[str]:
        return self.pieces.names()


class OneReplyTemplate(PieceTemplate):
    """A format in which all the history is one prompt text, followed by a reply and its terminator."""

    _end: int

    @abstractmethod
    def _example(self, asked: Conversation, reply: list[int]) -> Example: ...

    def encode(self, conversation: Conversation) -> Example:
        reply = self.pieces.encode(conversation.messages[-1].content)
        return self._example(conversation.before(-1), [*reply, self._end])

    def prompt(self, conversation: Conversation) -> Example:
        return self._example(conversation, [])

    def is_one_sequence(self, conversation: Conversation) -> bool:
        # As history, a reply has other tokens, and in a bidirectional prompt it would see itself.
        return len(conversation.trained_indices) == 1


def split_at_tokens(text: str, offsets: Sequence[tuple[int, int]]) -> list[str]:
    """Split a text into one piece per token, losing no character."""
    if not offsets:
        return [text] if text else []
    starts = [0, *(start for start, _ in offsets[1:]), len(text)]
    return [text[start:stop] for start, stop in pairwise(starts)]


def read_tokenizer_file(path: Path) -> bytes:
    if not path.is_file():
        raise InputError(f"{path} is missing: it is the tokenizer.", TOKENIZER_REMEDY)
    check_not_lfs_pointer(path)
    return path.read_bytes()


def _load(path: Path) -> SentencePieceProcessor:
    try:
        # From bytes, because SentencePiece cannot open a Chinese path on Windows.
        processor = SentencePieceProcessor(model_proto=read_tokenizer_file(path))
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{path} is cut off, or is not this model's SentencePiece file.", TOKENIZER_REMEDY) from error
    if not processor.get_piece_size():
        raise InputError(f"{path} is empty.", TOKENIZER_REMEDY)
    return processor
