"""What an adapter that ms-swift saved has beside peft's format."""

from pathlib import Path
from typing import Any

from glmtune.core.errors import InputError
from glmtune.core.storage.files import read_json_object

_CONFIG = "adapter_config.json"
_ONLY_FOR_TRAINING = ("swift_type", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr", "lr_ratio", "model_key_mapping")
_CHANGE_THE_MODEL = ("new_special_tokens", "rope_scaling", "num_labels")


def weights_folder(folder: Path) -> Path:
    """The folder with the adapter's config. ms-swift's own tuners save into `default`."""
    inner = folder / "default"
    return inner if (inner / _CONFIG).is_file() and not (folder / _CONFIG).is_file() else folder


def as_peft_config(config: dict[str, Any]) -> dict[str, Any]:
    kind = config.get("swift_type") or config.get("peft_type")
    return {key: value for key, value in config.items() if key not in _ONLY_FOR_TRAINING} | {"peft_type": kind}


def training_arguments(folder: Path) -> dict[str, Any]:
    """The `args.json` of a checkpoint, or nothing. Refuses an adapter of a model that ms-swift changed."""
    path = folder / "args.json"
    arguments = read_json_object(path) if path.is_file() else {}
    if "tuner_backend" not in arguments and "swift_version" not in arguments:
        return {}
    for key in filter(arguments.get, _CHANGE_THE_MODEL):
        raise InputError(
            f"{path} sets {key}, so the adapter belongs to a model that ms-swift changed on loading.",
            "Merge it with swift export --merge_lora true, and use the result as --model.",
        )
    if (folder / "extra_states").is_dir():
        raise InputError(f"{folder} also holds extra_states.", "Merge it with swift export, and use that as --model.")
    return arguments
