"""Refuse a `--model` or an `--adapter` that names the wrong kind of thing. This does not import torch."""

from pathlib import Path

from glmtune.core.errors import InputError
from glmtune.core.storage.files import did_you_mean_path
from glmtune.core.storage.manifest import read_manifest
from glmtune.models.loading.shards import find_shard_folder

WEIGHT_FILES = ["model*.safetensors", "pytorch_model*.bin"]  # in order of preference


def check_model_folder(name: str, path: Path) -> Path | None:
    """Check that `path` holds a model. If that is a model-parallel checkpoint, return the folder of its shards."""
    if not path.is_dir():
        raise InputError(f"--model {name} is a file.", "Name the folder that holds config.json.")
    manifest = read_manifest(path)
    if (manifest and manifest.method in ("lora", "ptuning")) or (path / "adapter_config.json").is_file():
        raise InputError(f"{name} holds an adapter, not a model.", f"Use --model BASE --adapter {name}.")
    has_hub_weights = any(any(path.glob(pattern)) for pattern in WEIGHT_FILES)
    shard_folder = None if has_hub_weights else find_shard_folder(path)
    if not (shard_folder or (path / "config.json").is_file() or (manifest and "config.json" in manifest.checksums)):
        if any(path.glob("*.gguf")):
            raise InputError(
                f"{name} holds a GGUF file, which glmtune only writes.", "Name the model that it came from."
            )
        final = path / "final"
        remedy = f"A run's result is in {final}." if final.is_dir() else "Name the folder that holds it."
        raise InputError(f"{name} has no config.json.", remedy)
    return shard_folder


def check_adapter_folder(name: str | Path) -> None:
    folder = Path(name)
    if not folder.is_dir():
        raise InputError(f"--adapter {name}: no such folder.", did_you_mean_path(folder))
    configs = ("adapter_config.json", "default/adapter_config.json", "config.json")
    if not (read_manifest(folder) or any((folder / each).is_file() for each in configs)):
        raise holds_no_adapter(name)


def no_model() -> InputError:
    return InputError("--model is missing.", "Give a hub name or a folder, as a flag or in a YAML file.")


def holds_no_adapter(name: str | Path) -> InputError:
    folder = Path(name)
    remedy = f"A run's result is in {folder / 'final'}." if (folder / "run.yaml").is_file() else "Check the path."
    # As LLaMA-Factory and ms-swift lay out their runs.
    if saved := [*folder.glob("checkpoint-*/adapter_config.json"), *folder.glob("v*/checkpoint-*/adapter_config.json")]:
        remedy = f"Name one of its checkpoints, such as {max(saved, key=lambda path: path.stat().st_mtime).parent}."
    return InputError(f"{name} holds no adapter: it has no adapter_config.json and no prefix.", remedy)
