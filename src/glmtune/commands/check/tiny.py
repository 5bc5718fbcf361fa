"""Tiny random models of transformers, with a tokenizer that is trained on the spot. The tests use them too."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

WORDS = "the a cat dog sat ran on under mat tree red blue one two three four what is why how".split()  # noqa: SIM905
CORPUS = [
    " ".join(WORDS),
    "你好 世界 问：答：[Round 0] user assistant system User Assistant\n\n",
    "SELECT * FROM t;",
] * 20
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|user|>", "<|assistant|>", "<|system|>"]
VOCAB = 384

_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "pad_token_id": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    # Large enough that attention is far from uniform, so a wrong mask or position shows.
    "initializer_range": 0.2,
    **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop", "dropout"], 0.0),
}


def byte_tokenizer(template: str | None = CHATML, eos: str | None = "<|im_end|>") -> Any:
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=360, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=eos, pad_token=eos, chat_template=template
    )


def causal_config(model_type: str, **settings: Any) -> Any:
    kind: Any = transformers.CONFIG_MAPPING[model_type]
    default = kind()
    sizes = {key: value for key, value in _SIZES.items() if hasattr(default, key)}
    if isinstance(getattr(kind, "head_dim", None), property):
        del sizes["head_dim"]
    return kind(**sizes | settings)


def write_causal(folder: Path, model_type: str, tokenizer: Any = None, seed: int = 0, **settings: Any) -> Path:
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(causal_config(model_type, **settings)).save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return folder
