"""Read a checkpoint's tensors, and write them back changed or in other shards."""

import json
import random

from safetensors.torch import load_file, save_file

from support import build


def tensors_in(folder):
    return {name: tensor for path in folder.glob("model*.safetensors") for name, tensor in load_file(path).items()}


def rewritten(folder, to, change=lambda tensors: tensors, shards=1):
    """A copy of a model whose tensors have been through `change`, and are dealt to the shards at random."""
    tensors = change(tensors_in(folder))
    build.copy_of(folder, to)
    for path in to.glob("model*.safetensors*"):
        path.unlink()
    names = random.Random(0).sample(sorted(tensors), len(tensors))
    files = {name: f"model-{index % shards + 1:05}-of-{shards:05}.safetensors" for index, name in enumerate(names)}
    for file in set(files.values()):
        save_file({name: tensors[name].contiguous() for name in names if files[name] == file}, to / file)
    (to / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return to


def in_bfloat16(tensors):
    """As GLM and DeepSeek publish theirs: the routers stay in float32."""
    return {name: tensor if ".mlp.gate." in name else tensor.bfloat16() for name, tensor in tensors.items()}


def with_prediction_layer(tensors):
    """Add a multi-token-prediction layer to a model of three layers, as GLM or as Qwen names it."""
    [norm] = (name for name in tensors if name.endswith("layers.2.input_layernorm.weight"))
    last = norm.removesuffix("input_layernorm.weight")
    new = "mtp.layers.0." if any(".linear_attn." in name for name in tensors) else last.replace(".2.", ".3.")
    layer = {name.replace(last, new): -tensor for name, tensor in tensors.items() if name.startswith(last)}
    return tensors | layer | {f"{new}{name}.weight": tensors[norm] * 2 for name in ("enorm", "hnorm")}
