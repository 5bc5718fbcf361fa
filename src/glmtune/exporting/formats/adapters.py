"""A LoRA adapter or a prefix, in the files that the GLM family's own code and its peft read."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from glmtune.core.errors import InputError, some
from glmtune.exporting.checks.streamed import StreamedModel
from glmtune.exporting.formats.settings import write_json
from glmtune.methods.adapter import Adapter
from glmtune.methods.lora.merging import Update, lora_updates
from glmtune.models.family import Family
from glmtune.models.glm.chatglm.family import ChatGLM
from glmtune.models.glm.glm10b.family import GLM10B
from glmtune.models.hf import glm_names
from glmtune.weights.mapped import row_tiles
from glmtune.weights.writing import Pending, write_tensors

_FUSED_PARTS = glm_names.LORA_ALIASES["query_key_value"]
_PLAIN_TENSORS = (".lora_A.", ".lora_B.", ".lora_magnitude_vector")


def save_original_lora(trained: StreamedModel, folder: Path) -> None:
    """With one rank and one scale for all layers, because the peft of that time has no others."""
    family, adapter = trained.family, trained.adapter
    assert adapter
    updates = _published_updates(trained)
    rank, scale = max(len(update.down) for update in updates.values()), next(iter(updates.values())).scale
    # The hub's GLM-10B generates through a class that holds the network as `glm`.
    root = "base_model.model.glm." if isinstance(family, GLM10B) else "base_model.model."
    tensors = {}
    for path, update in updates.items():
        spare = rank - len(update.down)
        tensors[f"{root}{path}.lora_A.weight"] = functional.pad(update.down, (0, 0, 0, spare))
        tensors[f"{root}{path}.lora_B.weight"] = functional.pad(update.up * (update.scale / scale), (0, spare))
        if update.magnitude is not None:
            tensors[f"{root}{path}.lora_magnitude_vector"] = update.magnitude
    alpha = round(scale * rank, 12)
    config = {
        **_peft_settings(family, "LORA"),
        **{"r": rank, "lora_alpha": int(alpha) if alpha == int(alpha) else alpha, "lora_dropout": 0.0},
        **{"target_modules": _targets(list(updates), family), "bias": "none", "fan_in_fan_out": False},
        **({"use_dora": True} if adapter.config.get("use_dora") else {}),
    }
    write_json(folder / "adapter_config.json", config)
    if family.architecture.release == "GLM-4":
        _save(tensors, folder, "adapter_model")
    else:
        torch.save(tensors, folder / "adapter_model.bin")  # All that peft 0.3 reads.


def save_original_prefix(family: Family, adapter: Adapter, folder: Path) -> None:
    """Already projected: it is the same prefix, far smaller, and each release's code projects in its own shapes."""
    prefix, config = _projected(adapter), family.folder.config
    if family.architecture.release == "GLM-4":
        groups = config["multi_query_group_num"]
        width = groups * config["kv_channels"]
        shape = {"num_virtual_tokens": len(prefix), "num_layers": config["num_layers"], "num_attention_heads": groups}
        shape |= {"token_dim": width, "encoder_hidden_size": width, "num_transformer_submodules": 1}
        settings = _peft_settings(family, "PREFIX_TUNING") | shape | {"prefix_projection": False}
        write_json(folder / "adapter_config.json", settings)
        _save({"prompt_embeddings": prefix}, folder, "adapter_model")
    else:
        write_json(folder / "config.json", config | {"pre_seq_len": len(prefix), "prefix_projection": False})
        torch.save({"transformer.prefix_encoder.embedding.weight": prefix}, folder / "pytorch_model.bin")
    _save({"embedding.weight": prefix}, folder, "prefix")  # The file that glmtune.json promises.


def _published_updates(trained: StreamedModel) -> dict[str, Update]:
    assert trained.adapter
    updates = lora_updates(trained.model.network.module)
    others = [name for name in trained.adapter.tensors if not any(part in name for part in _PLAIN_TENSORS)]
    if others := others or [path for path in updates if ".layers." not in path]:
        raise InputError(
            f"The adapter reaches beyond the layers' linear weights ({some(others, 1)}), so it has no original layout.",
            "Leave out --no-merge.",
        )
    if not isinstance(trained.family, ChatGLM):
        return updates
    published = {}
    for path, update in updates.items():
        attention, _, last = path.rpartition(".")
        group = [f"{attention}.{part}" for part in _FUSED_PARTS] if last in _FUSED_PARTS else [path]
        [name] = glm_names.to_published({each: trained.base_weights[f"{each}.weight"] for each in group})
        if name not in published:
            parts = [updates.get(each) or _no_update(trained.base_weights[f"{each}.weight"], update) for each in group]
            published[name] = _fused(parts) if len(parts) > 1 else update
    return published


def _no_update(weight: Pending, like: Update) -> Update:
    """For a part of the fused projection that was not adapted."""
    lengths = None if like.magnitude is None else torch.cat([piece.float().norm(dim=1) for piece in weight.pieces()])
    return Update(like.down[:0], like.up.new_zeros(weight.shape[0], 0), like.scale, lengths)


def _fused(parts: list[Update]) -> Update:
    """Queries, keys and values that each learnt their own A need the sum of their ranks."""
    first = parts[0]
    ups = [part.up * (part.scale / first.scale) for part in parts]
    magnitudes = [part.magnitude for part in parts if part.magnitude is not None]
    magnitude = torch.cat(magnitudes) if magnitudes else None
    if all(torch.equal(part.down, first.down) for part in parts):
        return Update(first.down, torch.cat(ups), first.scale, magnitude)
    return Update(torch.cat([part.down for part in parts]), torch.block_diag(*ups), first.scale, magnitude)


def _targets(paths: list[str], family: Family) -> list[str] | str:
    """Short names if every layer has the same ones adapted, and otherwise a pattern."""
    short = sorted({path.rpartition(".")[2] for path in paths})
    if len(paths) == len(short) * family.architecture.layers:
        return short
    return rf"(.*\.)?({'|'.join(map(re.escape, paths))})"


def _projected(adapter: Adapter) -> Tensor:
    tensors = adapter.tensors
    prefix = tensors["embedding.weight"].float().clone()
    if "trans.0.weight" not in tensors:
        return prefix
    hidden = functional.linear(prefix, tensors["trans.0.weight"].float(), tensors["trans.0.bias"].float()).tanh()
    weight, bias = tensors["trans.2.weight"], tensors["trans.2.bias"]  # 3.5 GiB for ChatGLM-6B.
    return torch.cat([functional.linear(hidden, weight[r].float(), bias[r].float()) for r in row_tiles(weight)], dim=1)


def _peft_settings(family: Family, kind: str) -> dict[str, Any]:
    base = family.folder.name
    return {"peft_type": kind, "task_type": "CAUSAL_LM", "base_model_name_or_path": base, "inference_mode": True}


def _save(tensors: dict[str, Tensor], folder: Path, stem: str) -> None:
    write_tensors({name: Pending.of(tensor) for name, tensor in tensors.items()}, folder, stem)
