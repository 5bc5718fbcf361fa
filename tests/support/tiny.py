"""Tiny random models with tokenizers trained on the spot, so that most tests need no download."""

import io
import json

import sentencepiece
import torch

from glmtune.commands.check.tiny import (  # noqa: F401
    CHATML,
    CORPUS,
    SPECIAL,
    VOCAB,
    WORDS,
    byte_tokenizer,
    causal_config,
    write_causal,
)
from glmtune.models.glm.chatglm6b.network import ChatGLM, Config
from glmtune.models.glm.glm10b import network as glm

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def write_chatglm(folder):
    """Write ChatGLM-6B's published layout, with a small vocabulary."""
    folder.mkdir(parents=True, exist_ok=True)
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=pieces,
        vocab_size=VOCAB + 30,
        hard_vocab_limit=False,
        byte_fallback=True,
        control_symbols=["[MASK]", "[gMASK]", "<sop>", "<eop>"],
        user_defined_symbols=["<n>", "<|tab|>", *(f"<|blank_{count}|>" for count in range(2, 81))],
        minloglevel=2,
    )
    (folder / "ice_text.model").write_bytes(pieces.getvalue())
    config = {"num_layers": 3, "hidden_size": 32, "inner_hidden_size": 64, "num_attention_heads": 2, "vocab_size": 448}
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "chatglm", "torch_dtype": "float16"}))
    torch.manual_seed(0)
    weights = ChatGLM(Config(**config)).state_dict()
    for name, weight in weights.items():
        if weight.ndim == 2:
            weight.normal_(std=0.1 if "embeddings" in name or "head" in name else 0.3)
    torch.save({name: weight.half() for name, weight in weights.items()}, folder / "pytorch_model.bin")
    return folder


def write_glm(folder):
    """Write GLM-10B's hub layout, with a vocabulary that no world size divides evenly."""
    write_chatglm(folder)
    (folder / "ice_text.model").rename(folder / "cog-pretrain.model")
    config = {
        "num_layers": 3,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "vocab_size": 449,
        "max_sequence_length": 99,
    }
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "glm", "block_position_encoding": True}))
    weights = dict(glm.GLM(glm.Config(**config)).named_parameters())
    torch.save(
        {name: (0.2 * torch.randn_like(w) + ("norm.w" in name)).half() for name, w in weights.items()},
        folder / "pytorch_model.bin",
    )
    return folder


def records(count):
    """Records of uneven lengths, whose replies follow from their prompts."""
    return [
        {"prompt": " ".join(WORDS[n % 7 : n % 7 + 1 + n % 5]), "response": " ".join(WORDS[n % 7 :][: 1 + n % 3] * 2)}
        for n in range(count)
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def chat_record(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return {"messages": [*([{"role": "system", "content": system}] if system else []), *turns]}


class CreatesFile:
    """An object that creates a file if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")
