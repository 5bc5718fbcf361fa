"""Formats of an adapter on its own: LoRA, or a P-tuning prefix."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from glmtune.core.errors import InputError, first_few
from glmtune.exporting.formats.base import ExportFormat, write_json
from glmtune.methods.lora.merging import Update, lora_updates
from glmtune.models.family import Family
from glmtune.models.hf.towers import model_class
from glmtune.models.state_dict_adapter import StateDict
from glmtune.weights.mapped import row_tiles
from glmtune.weights.writing import DeferredTensor, write_tensors

_PLAIN_TENSORS = (".lora_A.", ".lora_B.", ".lora_magnitude_vector")
_PTUNING_CODE = """\
config = AutoConfig.from_pretrained(BASE, trust_remote_code=True, pre_seq_len={length}, prefix_projection=False)
model = AutoModel.from_pretrained(BASE, config=config, trust_remote_code=True)
stored = torch.load(f"{{FOLDER}}/pytorch_model.bin", weights_only=True)
model.transformer.prefix_encoder.load_state_dict({{"embedding.weight": stored.popitem()[1]}})"""


class TransformersLora(ExportFormat):
    """A peft adapter with the network's names, as training saves it."""

    content = "lora"
    layout = "transformers"

    def stored_tensors(self) -> StateDict:
        return self.trained.model.result()

    def write(self, folder: Path) -> None:
        self.save_result(self.trained.model, folder)

    def caveats(self) -> list[str]:
        caveat = "It has transformers' names, so its base must have them too: export the base without --adapter."
        return [caveat] if "original" in self.family.layouts else []

    def loading_code(self) -> str:
        config = self.trained.model.network.module.config
        base = f"base_model = transformers.{model_class(type(config)).__name__}.from_pretrained(BASE)\n"
        # AutoModelForCausalLM may give a model without the tower, whose layers have other paths.
        return base * ("text_config" in self.family.folder.config) + super().loading_code()


class OriginalLora(ExportFormat):
    """A peft adapter for the model's own code. All layers share one rank and scale, as old versions of peft need."""

    content = "lora"

    def stored_tensors(self) -> StateDict:
        updates = self._stored_updates()
        rank, scale = max(len(update.down) for update in updates.values()), next(iter(updates.values())).scale
        tensors = {}
        for path, update in updates.items():
            name, spare = self.family.state_dict_adapter.lora_prefix + path, rank - len(update.down)
            tensors[f"{name}.lora_A.weight"] = functional.pad(update.down, (0, 0, 0, spare))
            tensors[f"{name}.lora_B.weight"] = functional.pad(update.up * (update.scale / scale), (0, spare))
            if update.magnitude is not None:
                tensors[f"{name}.lora_magnitude_vector"] = update.magnitude
        alpha = round(scale * rank, 12)
        self._config = {
            **_peft_config(self.family, "LORA"),
            **{"r": rank, "lora_alpha": int(alpha) if alpha == int(alpha) else alpha, "lora_dropout": 0.0},
            **{"target_modules": _targets(list(updates), self.family), "bias": "none", "fan_in_fan_out": False},
            **({"use_dora": True} if any(update.magnitude is not None for update in updates.values()) else {}),
        }
        return {name: DeferredTensor.of(tensor) for name, tensor in tensors.items()}

    def write(self, folder: Path) -> None:
        write_json(folder / "adapter_config.json", self._config)
        if self.family.architecture.release == "GLM-4":
            write_tensors(self.tensors, folder, "adapter_model")
        else:  # peft 0.3 reads only pickles.
            torch.save({name: tensor.whole() for name, tensor in self.tensors.items()}, folder / "adapter_model.bin")

    def _stored_updates(self) -> dict[str, Update]:
        assert self.trained.adapter
        updates, weights = lora_updates(self.trained.model.network.module), self.trained.base_weights
        others = [name for name in self.trained.adapter.tensors if not any(part in name for part in _PLAIN_TENSORS)]
        if others := others or [path for path in updates if ".layers." not in path]:
            raise InputError(
                f"The adapter reaches beyond the layers' linear weights ({first_few(others, 1)}), "
                "so it has no original layout.",
                "Leave out --no-merge.",
            )
        stored = {}
        for name, paths in self.family.state_dict_adapter.stored_layers(updates).items():
            like = next(updates[path] for path in paths if path in updates)
            stored[name] = _fused([updates.get(path) or _no_update(weights[f"{path}.weight"], like) for path in paths])
        return stored


class _Prefix(ExportFormat):
    content = "prefix"

    def stored_tensors(self) -> StateDict:
        """Return the prefix after its projection, which is far smaller and which all releases read alike."""
        assert self.trained.adapter
        self._prefix = _projected(self.trained.adapter.tensors)
        return {"embedding.weight": DeferredTensor.of(self._prefix)}


class PTuningPrefix(_Prefix):
    """A checkpoint like those of ChatGLM's own P-tuning scripts."""

    def write(self, folder: Path) -> None:
        config = self.family.folder.config | {"pre_seq_len": len(self._prefix), "prefix_projection": False}
        write_json(folder / "config.json", config)
        torch.save({"transformer.prefix_encoder.embedding.weight": self._prefix}, folder / "pytorch_model.bin")
        write_tensors(self.tensors, folder, "prefix")

    def loading_code(self) -> str:
        return _PTUNING_CODE.format(length=len(self._prefix))


class PeftPrefix(_Prefix):
    """A prefix-tuning adapter of peft, which GLM-4's own scripts use."""

    def write(self, folder: Path) -> None:
        config = self.family.folder.config
        groups, tokens = config["multi_query_group_num"], len(self._prefix)
        width = groups * config["kv_channels"]
        shape = {"num_virtual_tokens": tokens, "num_layers": config["num_layers"], "num_attention_heads": groups}
        shape |= {"token_dim": width, "encoder_hidden_size": width, "num_transformer_submodules": 1}
        settings = _peft_config(self.family, "PREFIX_TUNING") | shape | {"prefix_projection": False}
        write_json(folder / "adapter_config.json", settings)
        write_tensors({"prompt_embeddings": DeferredTensor.of(self._prefix)}, folder, "adapter_model")
        write_tensors(self.tensors, folder, "prefix")

    def caveats(self) -> list[str]:
        return ["The prompt's positions must start at 0, as under peft 0.12. Other versions may shift them."]


def _no_update(weight: DeferredTensor, like: Update) -> Update:
    """Return an update of rank 0, for a part of a fused layer that was not adapted."""
    lengths = None if like.magnitude is None else torch.cat([piece.float().norm(dim=1) for piece in weight.pieces()])
    return Update(like.down[:0], like.up.new_zeros(weight.shape[0], 0), like.scale, lengths)


def _fused(parts: list[Update]) -> Update:
    """Join the updates of layers that are stored as one. Their ranks add up, unless they share A."""
    first = parts[0]
    ups = [part.up * (part.scale / first.scale) for part in parts]
    magnitudes = [part.magnitude for part in parts if part.magnitude is not None]
    magnitude = torch.cat(magnitudes) if magnitudes else None
    if all(torch.equal(part.down, first.down) for part in parts):
        return Update(first.down, torch.cat(ups), first.scale, magnitude)
    return Update(torch.cat([part.down for part in parts]), torch.block_diag(*ups), first.scale, magnitude)


def _targets(paths: list[str], family: Family) -> list[str] | str:
    """Return peft's `target_modules`: short names if all layers are adapted alike, otherwise a pattern."""
    short = sorted({path.rpartition(".")[2] for path in paths})
    if len(paths) == len(short) * family.architecture.layers:
        return short
    return rf"(.*\.)?({'|'.join(map(re.escape, paths))})"


def _projected(tensors: dict[str, Tensor]) -> Tensor:
    prefix = tensors["embedding.weight"].float().clone()
    if "trans.0.weight" not in tensors:
        return prefix
    hidden = functional.linear(prefix, tensors["trans.0.weight"].float(), tensors["trans.0.bias"].float()).tanh()
    weight, bias = tensors["trans.2.weight"], tensors["trans.2.bias"]  # 3.5 GiB for ChatGLM-6B.
    return torch.cat([functional.linear(hidden, weight[r].float(), bias[r].float()) for r in row_tiles(weight)], dim=1)


def _peft_config(family: Family, kind: str) -> dict[str, Any]:
    base = family.folder.name
    return {"peft_type": kind, "task_type": "CAUSAL_LM", "base_model_name_or_path": base, "inference_mode": True}
