"""Read an adapter folder, and check it against a model."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from glmtune.core.errors import InputError, first_few
from glmtune.core.storage.checksums import Damaged, check_settings, check_weights
from glmtune.core.storage.files import read_json_object
from glmtune.core.storage.manifest import Manifest, read_manifest
from glmtune.methods.swift_adapters import as_peft_config, training_arguments, weights_folder
from glmtune.models.family import Family, release_named
from glmtune.models.loading.folder_kinds import check_adapter_folder, holds_no_adapter
from glmtune.weights.files import find_weight_files, read_tensors
from glmtune.weights.mapped import row_tiles

log = logging.getLogger(__name__)

FILE_PREFIX = "base_model.model."
ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
"""peft stores a layer's trained token rows under this suffix. They replace the base's rows, and are not a delta."""
_OFFICIAL_PREFIX = "transformer.prefix_encoder."
_SHAPE_KEYS = {"num_layers": "layers", "hidden_size": "hidden size", "vocab_size": "ids", "padded_vocab_size": "ids"}


@dataclass(frozen=True)
class Adapter:
    """A stored LoRA adapter or P-tuning prefix, read from its folder."""

    folder: Path
    method: Literal["lora", "ptuning"]
    tensors: dict[str, torch.Tensor]
    config: dict[str, Any]
    """peft's adapter_config.json, or an official P-tuning checkpoint's config.json."""
    manifest: Manifest | None
    damage: Damaged | None = None
    """A checksum failure. `check_tensors` raises it, unless an earlier check can name the wrong setting or tensor."""
    system: str | None = None
    """The system prompt that ms-swift trained it with."""

    @property
    def base_model(self) -> str | None:
        if self.manifest:
            return self.manifest.base_model
        return self.config.get("base_model_name_or_path") or self.config.get("_name_or_path")

    @property
    def base_revision(self) -> str | None:
        revision = self.manifest.base_revision if self.manifest else self.config.get("revision")
        return revision if isinstance(revision, str) else None

    @property
    def base_quantization(self) -> str | None:
        """How the base model was quantized in training, where that is recorded."""
        if self.manifest and self.manifest.base_quantization:
            return self.manifest.base_quantization
        bits = self.manifest.base_bits if self.manifest else self.config.get("quantization_bit")
        return f"int{bits}" if bits else None

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name, tensor in sorted(self.tensors.items()):
            digest.update(name.encode())
            for rows in row_tiles(tensor):
                digest.update(tensor[rows].float().numpy().tobytes())
        return digest.hexdigest()[:16]

    @property
    def options(self) -> dict[str, Any]:
        """The training options that the adapter's weights determine."""
        if self.method == "ptuning":
            length, projection = len(self.tensors["embedding.weight"]), "trans.0.weight" in self.tensors
            return {"method": "ptuning", "prefix_length": length, "prefix_projection": projection}
        targets = self.config["target_modules"]
        return {
            "method": "lora",
            "lora_rank": self.config["r"],
            "lora_alpha": self.config["lora_alpha"],
            "lora_targets": [targets] if isinstance(targets, str) else sorted(targets),
            "lora_experts": bool(self.config.get("target_parameters")),
            "dora": bool(self.config.get("use_dora")),
            "rslora": bool(self.config.get("use_rslora")),
        }

    @property
    def token_ids(self) -> dict[str, list[int]]:
        """The tokens that the adapter has trained rows for, in order, by the path of the embedding or the head."""
        setting, found = self.config.get("trainable_token_indices"), {}
        for name in (name for name in self.tensors if name.endswith(ROWS_SUFFIX)):
            path = name.removeprefix(FILE_PREFIX).removesuffix(ROWS_SUFFIX)
            ids: Any = setting
            if isinstance(setting, dict):  # peft matches the end of a path.
                ids = next((each for key, each in setting.items() if path.endswith(key)), None)
            are_ids = isinstance(ids, list) and all(type(token) is int and token >= 0 for token in ids)
            if not are_ids or not ids or len(set(ids)) < len(ids):
                raise InputError(
                    f"{self.folder / 'adapter_config.json'}: trainable_token_indices is missing or wrong for {path}.",
                    "Copy the adapter again.",
                )
            found[path] = ids
        return found

    @property
    def whole_modules(self) -> list[str]:
        """The paths of the modules that the adapter has its own copy of, as peft's `modules_to_save`."""
        setting = self.config.get("modules_to_save")
        ends = tuple(each for each in setting if isinstance(each, str)) if isinstance(setting, list) else ()
        owners = {name.removeprefix(FILE_PREFIX).rpartition(".")[0] for name in self.tensors if ".lora_" not in name}
        return sorted(path for path in owners if path.endswith(ends))

    def close_files(self) -> None:
        """Keep only the tensors' names and shapes, once a model has its own copy of their values.

        They are mapped from files, and NFS cannot remove a folder with a file that is still mapped.
        """
        self.tensors.update({name: torch.empty_like(tensor, device="meta") for name, tensor in self.tensors.items()})

    def changes_whole(self, path: str) -> bool:
        """Whether the adapter changes all of the layer at `path`, rather than some tokens' rows or nothing."""
        return any(name.startswith(f"{FILE_PREFIX}{path}.") and ".token_adapter." not in name for name in self.tensors)

    def for_family(self, family: Family) -> "Adapter":
        """Check the adapter against a model's config, and return it under the network's names."""
        architecture = family.architecture
        stated = {name: self.config[key] for key, name in _SHAPE_KEYS.items() if key in self.config}
        for key, value in (self.manifest.base_shape if self.manifest else stated).items():
            if architecture.shape[key] != value:
                raise self.mismatch(f"it was trained on a model with {key} {value}, not {architecture.shape[key]}")
        release = self.manifest.base_release if self.manifest else release_named(self.base_model)
        if release and architecture.release and release != architecture.release:
            raise self.mismatch(f"it was trained on {release}, not {architecture.release}")
        if self.config.get("peft_type") == "PREFIX_TUNING" and "GLM-4" not in (release, architecture.release):
            raise InputError(
                f"{self.folder} is a peft prefix, and peft moves the tokens' positions for every model but GLM-4.",
                "Train the prefix again with --method ptuning.",
            )
        if self.method == "ptuning":
            return self
        config, tensors = family.state_dict_adapter.lora_from_files(self.config, self.tensors)
        return replace(self, config=config, tensors=tensors)

    def warn_of_other_weights(self, family: Family) -> None:
        if self.manifest and self.manifest.base_fingerprint != family.folder.fingerprint:
            log.warning(
                "%s was trained on %s. The weight files of %s differ from the ones it had.",
                self.folder,
                self.manifest.base_model,
                family.folder.name,
            )

    def check_tensors(self, expected: Mapping[str, torch.Size]) -> None:
        """Refuse missing, extra or misshapen tensors. Libraries ignore them, which leaves an untuned model."""
        if missing := sorted(expected.keys() - self.tensors.keys()):
            raise self.mismatch(f"it lacks {first_few(missing, 1)}")
        if extra := sorted(self.tensors.keys() - expected.keys()):
            raise self.mismatch(f"the model has no place for {first_few(extra, 1)}")
        for name, shape in expected.items():
            if self.tensors[name].shape != shape:
                raise self.mismatch(f"{name} is {list(self.tensors[name].shape)}, and the model needs {list(shape)}")
        if self.damage:
            raise self.damage

    def mismatch(self, cause: str) -> InputError:
        base = f" ({self.base_model})" if self.base_model else ""
        return InputError(
            f"The adapter {self.folder} does not match the model: {cause}.",
            str(self.damage or f"Give --model the one that it was trained on{base}."),
        )


def read_adapter(name: str | Path) -> Adapter:
    folder = Path(name)
    check_adapter_folder(name)
    manifest = read_manifest(folder)
    try:
        check_settings(folder, manifest)
        if manifest and manifest.method in ("lora", "ptuning"):
            check_weights(folder, manifest)
    except Damaged as damage:
        if not (manifest and _may_be_an_edit(damage.path, manifest)):
            raise
        return replace(_peft(folder, manifest), damage=damage)
    if manifest and manifest.method == "ptuning":
        return _prefix(folder, _read(folder, "prefix.safetensors"), {}, manifest)
    if (weights_folder(folder) / "adapter_config.json").is_file():
        adapter = _peft(weights_folder(folder), manifest)
        return adapter if manifest else _as_swift_trained(adapter, training_arguments(folder))
    if (folder / "config.json").is_file():
        config = read_json_object(folder / "config.json")
        if not config.get("pre_seq_len"):
            raise InputError(f"{name} is a whole model, not an adapter.", f"Use --model {name}, without --adapter.")
        # The earliest scripts saved the frozen model beside the prefix.
        return _prefix(folder, _read(folder, "model.safetensors", "pytorch_model.bin", under=_OFFICIAL_PREFIX), config)
    raise holds_no_adapter(name)


def _as_swift_trained(adapter: Adapter, arguments: dict[str, Any]) -> Adapter:
    """Apply ms-swift's record of the training. Its config names the base by a path in the trainer's own cache."""
    config, model, system = adapter.config, arguments.get("model"), arguments.get("system")
    if isinstance(model, str) and not Path(adapter.base_model or "", "config.json").is_file():
        config = config | {"base_model_name_or_path": model}
    if system and isinstance(system, str):
        log.info(
            "%s was trained with a system prompt, which is the default. --system '' leaves it out.", adapter.folder
        )
        adapter = replace(adapter, system=system)
    return replace(adapter, config=config)


def _may_be_an_edit(path: Path, manifest: Manifest) -> bool:
    """Whether a checksum failure may be a user's edit, which parsing the file could report more precisely."""
    is_resized = path.is_file() and path.stat().st_size != manifest.files.get(path.name)
    is_config = path.name == "adapter_config.json" and path.is_file()
    return is_config or (path.name == "adapter_model.safetensors" and is_resized)


def _peft(folder: Path, manifest: Manifest | None) -> Adapter:
    path = folder / "adapter_config.json"
    config = as_peft_config(read_json_object(path))
    if config.get("peft_type") not in ("LORA", "PREFIX_TUNING"):
        raise InputError(f"{path}: peft_type is {config.get('peft_type')}.", "glmtune reads LoRA and prefix tuning.")
    tensors = _read(folder, "adapter_model.safetensors", "adapter_model.bin")
    if config["peft_type"] == "PREFIX_TUNING":  # Stored after any projection.
        return _prefix(
            folder, {name.replace("prompt_embeddings", "embedding.weight"): t for name, t in tensors.items()}, config
        )
    for key, kind in {"r": int, "lora_alpha": int | float, "target_modules": list | str}.items():
        value = config.get(key)
        if key == "target_modules" and not value and config.get("target_parameters"):
            config[key] = []  # It adapts only experts.
            continue
        odd_names = isinstance(value, list) and not all(isinstance(name, str) for name in value)
        if not value or not isinstance(value, kind) or odd_names:
            raise InputError(f"{path}: {key} is missing or wrong.", "Copy the adapter again.")
    updates = [tensor for name, tensor in tensors.items() if ".lora_B." in name or name.endswith(ROWS_SUFFIX)]
    if updates and not any(tensor.any() for tensor in updates):
        log.warning("%s is untrained: all its B matrices are zero, so it changes nothing.", folder)
    # Scripts that saved the trainable parameters themselves left peft's name for the adapter in.
    tensors = {name.replace(".default.", "."): tensor for name, tensor in tensors.items()}
    if not any(name.startswith("base_model.") for name in tensors):  # As ms-swift's own tuner saves them.
        tensors = {FILE_PREFIX + name: tensor for name, tensor in tensors.items()}
    return Adapter(folder, "lora", tensors, config, manifest)


def _prefix(
    folder: Path, tensors: dict[str, torch.Tensor], config: dict[str, Any], manifest: Manifest | None = None
) -> Adapter:
    if "embedding.weight" not in tensors or tensors["embedding.weight"].ndim != 2:
        raise InputError(f"{folder}: its weights hold no P-tuning prefix.", "Copy the adapter again.")
    return Adapter(folder, "ptuning", tensors, config, manifest)


def _read(folder: Path, *names: str, under: str = "") -> dict[str, torch.Tensor]:
    tensors, others = {}, 0
    for name, tensor in read_tensors(find_weight_files(folder, names)):
        if name.startswith(under):
            tensors[name.removeprefix(under)] = tensor.detach()
        else:
            others += 1
    if tensors and others:
        log.warning("%s also holds %d tensors of a model. Those of --model are used instead.", folder, others)
    if broken := [name for name, tensor in tensors.items() if not _is_finite(tensor)]:
        raise InputError(f"{folder}: {first_few(broken, 1)} holds NaN or infinity.", "Use an earlier checkpoint.")
    return tensors


def _is_finite(tensor: torch.Tensor) -> bool:
    rows = tensor.reshape(1) if tensor.ndim == 0 else tensor
    return all(rows[tile].isfinite().all() for tile in row_tiles(rows))
