"""ChatGLM-6B's tokenizer: SentencePiece, with pieces of its own for white space."""

import re
from collections.abc import Sequence
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from glmtune.tokenization.sentence_piece import Pieces

_SPACE_RUN = re.compile(r" {2,80}")
_BLANK_PIECE = re.compile(r"<\|blank_([2-9]|[1-7]\d|80)\|>")
_EARLY_FILE_PIECES = 130_000
_CONTROLS = ("[MASK]", "[gMASK]", "[sMASK]", "<unused_0>", "<sop>", "<eop>", "<ENC>", "<dBLOCK>")


class IceText(Pieces):
    def __init__(self, path: Path, image_ids: int = 0) -> None:
        """Offset all ids by `image_ids`, as the revision from before April 2023 does."""
        super().__init__(path)
        self._offset = image_ids
        if self._processor.get_piece_size() == _EARLY_FILE_PIECES:
            self._processor = _completed(self._processor)

    @property
    def size(self) -> int:
        return super().size + self._offset

    def special(self, name: str) -> int:
        return super().special(name) + self._offset

    def encode(self, text: str) -> list[int]:
        return [token + self._offset for token in super().encode(_name_white_space(text))]

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        encoded = super().encode_all([_name_white_space(text) for text in texts])
        return [[token + self._offset for token in ids] for ids in encoded] if self._offset else encoded

    def split(self, text: str) -> list[str]:
        return [_restore_white_space(piece) for piece in super().split(_name_white_space(text))]

    def decode(self, ids: Sequence[int], show_special: bool = False) -> str:
        text_ids = [token - self._offset for token in ids if token >= self._offset]
        return _restore_white_space(super().decode(text_ids, show_special))

    def names(self) -> list[str]:
        return [""] * self._offset + super().names()


def _name_white_space(text: str) -> str:
    text = text.replace("\n", "<n>").replace("\t", "<|tab|>")
    return _SPACE_RUN.sub(lambda run: f"<|blank_{len(run[0])}|>", text)


def _restore_white_space(text: str) -> str:
    text = text.replace("<n>", "\n").replace("<|tab|>", "\t")
    return _BLANK_PIECE.sub(lambda piece: " " * int(piece[1]), text)


def _completed(early: SentencePieceProcessor) -> SentencePieceProcessor:
    """Add the 344 pieces that the early file lacks, as the original code does."""
    from transformers.utils.sentencepiece_model_pb2_new import ModelProto  # type: ignore[attr-defined]

    model = ModelProto.FromString(early.serialized_model_proto())
    kinds = ModelProto.SentencePiece
    for kind, names in (
        (kinds.CONTROL, _CONTROLS),
        (kinds.USER_DEFINED, ("<|tab|>", *(f"<|blank_{count}|>" for count in range(2, 81)))),
        (kinds.BYTE, (f"<0x{byte:02X}>" for byte in range(256))),
    ):
        model.pieces.extend(kinds(piece=name, score=0, type=kind) for name in names)
    model.trainer_spec.byte_fallback = True
    return SentencePieceProcessor(model_proto=model.SerializeToString())
