"""Load GLM-4's tiktoken file as a transformers tokenizer."""

import base64
from pathlib import Path
from typing import Any

from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from glmtune.core.errors import InputError
from glmtune.core.storage.files import read_text
from glmtune.models.loading.folder import ModelFolder
from glmtune.tokenization.sentence_piece import TOKENIZER_REMEDY, read_tokenizer_file

_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load_glm4_tokenizer(path: Path, folder: ModelFolder, embedding_rows: int) -> Any:
    ranks = _read_ranks(path)
    settings, settings_path = folder.tokenizer_config, folder.tokenizer_file("tokenizer_config.json")
    added = {int(token): entry["content"] for token, entry in settings.get("added_tokens_decoder", {}).items()}
    if not added:
        raise InputError(f"{settings_path} is missing, or lists none of GLM-4's special tokens.", TOKENIZER_REMEDY)
    if sorted(added) != list(range(len(ranks), len(ranks) + len(added))) or max(added) >= embedding_rows:
        raise InputError(
            f"{path} is cut off or does not belong to these weights: it has {len(ranks)} ids, the special tokens "
            f"begin at {min(added)}, and the weights have {embedding_rows}.",
            TOKENIZER_REMEDY,
        )

    class Converter(TikTokenConverter):
        @staticmethod
        def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
            return ranks  # tiktoken's own reader caches a file by its path, and would serve a stale one.

    special = [added[token] for token in sorted(added)]
    backend = Converter(str(path), pattern=_SPLIT, extra_special_tokens=special).converted()
    opening = [(name, token) for token, name in sorted(added.items()) if name in ("[gMASK]", "<sop>")]
    backend.post_processor = TemplateProcessing([*(name for name, _ in opening), "$A"], special_tokens=opening)
    template_file = folder.tokenizer_file("chat_template.jinja")
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=special[0],
        chat_template=read_text(template_file) if template_file.is_file() else settings.get("chat_template"),
    )


def _read_ranks(path: Path) -> dict[bytes, int]:
    try:
        lines = (line.split() for line in read_tokenizer_file(path).splitlines() if line)
        return {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    except ValueError as error:
        raise InputError(f"{path} is cut off, or is not GLM-4's tokenizer.", TOKENIZER_REMEDY) from error
