"""Models of real shapes with random weights, and records of chosen lengths. Run as a script: NAME FOLDER."""

import json
import random
import sys
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM
from transformers.utils.sentencepiece_model_pb2_new import ModelProto

from glmtune.models.registry import open_family
from glmtune.weights.writing import DeferredTensor, write_tensors

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import tiny

_CHATGLM = {"model_type": "chatglm", "torch_dtype": "float16", "vocab_size": 130528}
PUBLISHED_LAYOUTS = {
    "chatglm-6b": _CHATGLM
    | {"num_layers": 28, "hidden_size": 4096, "inner_hidden_size": 16384, "num_attention_heads": 32},
    "chatglm": _CHATGLM | {"num_layers": 8, "hidden_size": 512, "inner_hidden_size": 2048, "num_attention_heads": 4},
    "chatglm3": {
        **{"model_type": "chatglm", "torch_dtype": "float16", "_name_or_path": "chatglm3-6b", "seq_length": 8192},
        **{"num_layers": 8, "hidden_size": 512, "ffn_hidden_size": 1712, "num_attention_heads": 4, "kv_channels": 128},
        **{"multi_query_attention": True, "multi_query_group_num": 2, "padded_vocab_size": 65024, "add_qkv_bias": True},
    },
    "glm": {
        **{"model_type": "glm", "block_position_encoding": True, "vocab_size": 50048, "max_sequence_length": 1024},
        **{"num_layers": 8, "hidden_size": 512, "num_attention_heads": 8},
    },
}
# The published widths, with 8 of the 28 layers.
PUBLISHED_LAYOUTS["chatglm-wide"] = PUBLISHED_LAYOUTS["chatglm-6b"] | {"num_layers": 8}
PUBLISHED_LAYOUTS["chatglm3-wide"] = PUBLISHED_LAYOUTS["chatglm3"] | {
    "hidden_size": 4096,
    "ffn_hidden_size": 13696,
    "num_attention_heads": 32,
}
_TOKENIZERS = {"chatglm3": ("tokenizer.model", 64789), "glm": ("cog-pretrain.model", 50000)}
CAUSAL = {
    "qwen3": {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8, "vocab_size": 151936}
    | {"head_dim": 128, "tie_word_embeddings": True},
    "gpt2": {"hidden_size": 512, "num_hidden_layers": 8, "num_attention_heads": 8, "vocab_size": 50257},
    "llama": {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 16, "vocab_size": 32000}
    | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 64},
    "qwen2": {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "vocab_size": 250000}
    | {"dtype": "bfloat16"},
    "qwen3_moe": {"hidden_size": 1024, "moe_intermediate_size": 512, "num_hidden_layers": 3, "vocab_size": 32000}
    | {"num_experts": 64, "num_experts_per_tok": 4, "norm_topk_prob": True, "head_dim": 64, "dtype": "bfloat16"},
}
_GLM4_9B = {
    **{"hidden_size": 4096, "intermediate_size": 13696, "num_hidden_layers": 40, "vocab_size": 151552},
    **{"num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128},
}
_QWEN3_30B = {
    **{"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936},
}
# Drawn on a GPU, in bfloat16. The "wide" ones have the published widths and fewer layers.
FOR_A_GPU = {
    "glm4-9b": ("glm4", _GLM4_9B),
    "glm4-wide": ("glm4", _GLM4_9B | {"num_hidden_layers": 8}),
    "moe-wide": ("qwen3_moe", _QWEN3_30B | {"num_hidden_layers": 4}),
}
_LLAMA_3GIB = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 34, "vocab_size": 32000}
_SMOLLM_WIDTH = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 4, "vocab_size": 49152}
# Llamas in bfloat16, written a tile at a time.
STREAMED = {
    "llama-3gib": _LLAMA_3GIB | {"num_attention_heads": 32, "num_key_value_heads": 4},
    "smollm-short": _SMOLLM_WIDTH | {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
}
_TILE_VALUES = 2**22
_SHARD_BYTES = 1_800_000_000


def write_published(name, folder):
    """Sharded fp16 pickles, as the real ones are."""
    tiny.write_chatglm(folder)
    (folder / "pytorch_model.bin").unlink()
    pieces = ModelProto.FromString((folder / "ice_text.model").read_bytes())
    (folder / "ice_text.model").unlink()
    file, count = _TOKENIZERS.get(name.removesuffix("-wide"), ("ice_text.model", 130344))
    pieces.pieces.extend(
        ModelProto.SentencePiece(piece=f"unused{n}", score=-99) for n in range(len(pieces.pieces), count)
    )
    (folder / file).write_bytes(pieces.SerializeToString())
    (folder / "config.json").write_text(json.dumps(PUBLISHED_LAYOUTS[name]))
    family = open_family(str(folder))
    network = family.build(torch.float16)
    stored = family.state_dict_adapter.to_files(
        network, {key: DeferredTensor.of(w) for key, w in network.module.named_parameters()}
    )
    shards, size = [{}], 0
    for key, tensor in stored.items():
        size += 2 * torch.Size(tensor.shape).numel()
        if size > _SHARD_BYTES * len(shards):
            shards.append({})
        shards[-1][key] = tuple(tensor.shape)
    weight_map = {}
    for number, shapes in enumerate(shards, start=1):
        file = f"pytorch_model-{number:05}-of-{len(shards):05}.bin"
        torch.save({key: _random(key, shape) for key, shape in shapes.items()}, folder / file)
        weight_map |= dict.fromkeys(shapes, file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))


def write_streamed(name, folder):
    """Sharded safetensors, without the model ever being in memory."""
    settings = {"head_dim": 64, "max_position_embeddings": 32768, "initializer_range": 0.02, "dtype": "bfloat16"}
    config = tiny.causal_config("llama", **settings, **STREAMED[name])
    config.save_pretrained(folder)
    tiny.byte_tokenizer().save_pretrained(folder)
    with torch.device("meta"):
        weights = dict(AutoModelForCausalLM.from_config(config).named_parameters())

    def tiles(key):
        return (_random(key, tile.shape) for tile in weights[key].flatten().split(_TILE_VALUES))

    torch.manual_seed(0)
    tensors = {key: DeferredTensor(each.shape, torch.bfloat16, partial(tiles, key)) for key, each in weights.items()}
    write_tensors(tensors, folder, "model")


def _random(name, shape):
    is_gain = "norm" in name and name.endswith("weight")
    device = "cuda" if torch.cuda.is_available() else "cpu"  # A CPU takes a minute to draw six billion.
    return torch.empty(shape, device=device).normal_(float(is_gain), 0.02).half().cpu()


def write_records(path, count, words, prompt_share=0.5, spread=0.0):
    """Longer than `words` tokens, so that --max-length sets the length. With a spread, log-normal around that."""
    chance, rows = random.Random(0), []
    for _ in range(count):
        length = max(int(words * chance.lognormvariate(0, spread)), 2) if spread else words
        asked = max(int(length * prompt_share), 1)
        prompt, response = (" ".join(chance.choices(tiny.WORDS, k=size)) for size in (asked, length - asked))
        rows.append({"prompt": prompt, "response": response})
    tiny.write_jsonl(path, rows)


if __name__ == "__main__":
    name, target = sys.argv[1], Path(sys.argv[2])
    if name in CAUSAL:
        tiny.write_causal(target, name, max_position_embeddings=4096, initializer_range=0.02, **CAUSAL[name])
    elif name in FOR_A_GPU:
        model_type, sizes = FOR_A_GPU[name]
        with torch.device("cuda"):
            tiny.write_causal(
                target, model_type, max_position_embeddings=32768, initializer_range=0.02, dtype="bfloat16", **sizes
            )
    elif name in STREAMED:
        write_streamed(name, target)
    elif name == "tiny":
        tiny.write_causal(target, "llama", max_position_embeddings=4096)
    elif name == "tiny-moe":
        tiny.write_causal(target, "qwen3_moe", num_experts=8, moe_intermediate_size=24)
    elif name in PUBLISHED_LAYOUTS:
        write_published(name, target)
    else:
        write_records(target, *json.loads(name))
