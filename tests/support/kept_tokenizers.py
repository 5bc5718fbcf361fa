"""Read each of GLM's published tokenizers once, by its files' content: that takes longer than training a tiny model."""

import copy
import functools

from glmtune.models.glm.chatglm import family
from glmtune.models.glm.chatglm6b import tokenizer as chatglm6b
from glmtune.tokenization import sentence_piece
from glmtune.tokenization.jinja import writer

_LARGE_FILE = 2**19


def install():
    _keep_sentencepiece_models()
    _keep_glm4_tokenizers()


def _keep_sentencepiece_models():
    load, kept = sentence_piece._load, {}

    def load_once(path):
        if not path.is_file() or path.stat().st_size < _LARGE_FILE:
            return load(path)
        if (content := path.read_bytes()) not in kept:
            kept[content] = load(path)
        return kept[content]

    sentence_piece._load = load_once
    chatglm6b._completed = functools.cache(chatglm6b._completed)


def _keep_glm4_tokenizers():
    load, encoder_of, tokenizers, encoders = family.load_glm4_tokenizer, writer.ChatEncoder, {}, {}

    def load_once(path, folder, embedding_rows):
        files = path, *map(folder.tokenizer_file, ("tokenizer_config.json", "chat_template.jinja"))
        key = embedding_rows, *(file.is_file() and file.read_bytes() for file in files)
        if key not in tokenizers:
            tokenizers[key] = load(path, folder, embedding_rows)
        return copy.copy(tokenizers[key])  # `--template plain` sets its chat template.

    def encoder_once(backend, controls, unknown):
        if not any(backend is each.backend_tokenizer for each in tokenizers.values()):
            return encoder_of(backend, controls, unknown)
        controls = tuple(controls)
        if (key := (id(backend), len(backend.get_added_tokens_decoder()), controls, unknown)) not in encoders:
            encoders[key] = encoder_of(backend, controls, unknown)
        return copy.copy(encoders[key])  # `--allow-special-tokens` changes it.

    family.load_glm4_tokenizer, writer.ChatEncoder = load_once, encoder_once
