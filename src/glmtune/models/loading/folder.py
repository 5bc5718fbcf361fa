"""A model's files, on this disk or on the hub. Python files are never fetched or read."""

import glob
import hashlib
import logging
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from glmtune.core.errors import InputError
from glmtune.core.hub_names import HubName
from glmtune.core.storage.checksums import LICENCE_FILES, check_settings, check_weights
from glmtune.core.storage.files import read_json_object
from glmtune.core.storage.manifest import read_manifest
from glmtune.hubs.choice import chosen_hub
from glmtune.hubs.modelscope import revision_name
from glmtune.models.loading.folder_kinds import WEIGHT_FILES, check_model_folder
from glmtune.models.loading.hub import SMALL_FILES, cached_snapshot, download, outage_of
from glmtune.models.loading.shards import find_shards
from glmtune.weights.files import can_be_mapped, find_weight_files, read_tensors

log = logging.getLogger(__name__)

_PREDICTION_FILE = "mtp.safetensors"
"""Some releases keep their multi-token-prediction layer here, and not all list it in their index."""


class ModelFolder:
    """A local folder or hub snapshot. Weights download on first use, so bad data is refused before that."""

    def __init__(
        self,
        name: str,
        tokenizer: str | None = None,
        attention_heads: int | None = None,
        revision: str | None = None,
        tokenizer_revision: str | None = None,
        hub: HubName | None = None,
    ) -> None:
        """`tokenizer` and `attention_heads` supply what a model-parallel checkpoint lacks."""
        self.hub = hub = chosen_hub(hub)
        self._on_hub = not Path(name).exists()
        self.path = download("--model", name, SMALL_FILES, revision, hub) if self._on_hub else Path(name)
        self.commit = self.path.name if self._on_hub and hub == "huggingface" else None
        self.revision = self.commit or (revision_name(revision) if self._on_hub else None)
        """What fetches this model again: Hugging Face's commit, or ModelScope's branch or tag. None for a folder."""
        self.tokenizer_commit: str | None = None
        self.attention_heads = attention_heads
        self._outline: dict[str, torch.Tensor] | None = None
        self._tokenizer = self.path if tokenizer is None else Path(tokenizer)
        if tokenizer is not None and not self._tokenizer.exists():
            wanted = self.revision if tokenizer == name else tokenizer_revision
            self._tokenizer = download("--tokenizer", tokenizer, SMALL_FILES, wanted, hub)
            self.tokenizer_commit = self._tokenizer.name if hub == "huggingface" else None
        self.name = name if self._on_hub else str(self.path.resolve())
        self.shard_folder = check_model_folder(name, self.path)
        self.manifest = read_manifest(self.path)
        check_settings(self.path, self.manifest)
        self.config: dict[str, Any] = read_json_object(self.config_path) if self.config_path.is_file() else {}
        if attention_heads and not self.shard_folder and attention_heads != self.config.get("num_attention_heads"):
            raise InputError(
                f"--num-attention-heads {attention_heads} is not what {self.config_path} says.", "Leave it out."
            )

    @property
    def stored_dtype(self) -> torch.dtype | None:
        name = self.config.get("dtype") or self.config.get("torch_dtype")
        return {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}.get(str(name))

    def tokenizer_file(self, name: str) -> Path:
        """Locate a file, whether `--tokenizer` names a folder or the SentencePiece file."""
        if self._tokenizer.is_dir():
            return self._tokenizer / name
        return self._tokenizer if name.endswith(".model") else self._tokenizer.with_name(name)

    @cached_property
    def tokenizer_config(self) -> dict[str, Any]:
        path = self.tokenizer_file("tokenizer_config.json")
        return read_json_object(path) if path.is_file() else {}

    @property
    def config_path(self) -> Path:
        return self.path / "config.json"

    @cached_property
    def weight_files(self) -> list[Path]:
        if self.shard_folder:
            return find_shards(self.shard_folder)
        for pattern in WEIGHT_FILES if self._on_hub else []:
            if not any(self.path.glob(pattern)):
                log.info("Fetching %s of %s.", pattern, self.name)
            # The weights must belong to the config already read.
            names = _names_in_index(self.path / f"{pattern.replace('*', '')}.index.json")
            download("--model", self.name, [pattern, _PREDICTION_FILE, *names], self.revision, self.hub, show_bars=True)
            if any(self.path.glob(pattern)) or any((self.path / name).is_file() for name in names):
                break
        if self._on_hub and not self._local_files and (outage := outage_of(self.name, self.hub)):
            raise outage.error(f"Part of --model {self.name}")
        paths = _find_files(self.path)
        check_weights(self.path, self.manifest)
        return paths

    @property
    def licence_files(self) -> list[Path]:
        """The folder's licence files. A result that has none uses its base's, if that is local."""
        if (own := _licences_in(self.path)) or not self.manifest:
            return own
        base = Path(self.manifest.base_model)
        on_hub = self.manifest.base_model, self.manifest.base_revision, self.manifest.base_hub
        found = base if base.is_dir() else cached_snapshot(*on_hub)
        return _licences_in(found) if found else []

    @property
    def has_weights_here(self) -> bool:
        """Whether the weights can be read without a download."""
        return bool(self._local_files)

    @property
    def outline(self) -> dict[str, torch.Tensor] | None:
        """The stored tensors on the meta device, if the files are local and can be memory-mapped."""
        files = self._local_files
        if self.shard_folder or not files or not all(map(can_be_mapped, files)):
            return None
        if self._outline is None:
            self._outline = {name: tensor.to("meta") for name, tensor in read_tensors(files)}
        return self._outline

    @property
    def matrix_dtype(self) -> torch.dtype | None:
        """The dtype of all stored matrices, or config.json's until they are downloaded."""
        if not self._local_files:
            return self.stored_dtype
        dtypes = {t.dtype for t in (self.outline or {}).values() if t.ndim == 2 and t.is_floating_point()}
        return dtypes.pop() if len(dtypes) == 1 else None

    @property
    def unmapped_bytes(self) -> int:
        return max((path.stat().st_size for path in self._local_files if not can_be_mapped(path)), default=0)

    @property
    def _local_files(self) -> list[Path]:
        try:
            return find_shards(self.shard_folder) if self.shard_folder else _find_files(self.path)
        except InputError:  # `weight_files` reports it when they are needed.
            return []

    @cached_property
    def fingerprint(self) -> str:
        """A hash of samples of the weights, since hashing all of them would delay every start."""
        digest = hashlib.sha256()
        for path in self.weight_files:
            size = path.stat().st_size
            digest.update(str(size).encode())
            with path.open("rb") as file:
                for offset in range(0, size, max(size // 256, 2**16)):
                    file.seek(offset)
                    digest.update(file.read(2**16))
        return digest.hexdigest()[:16]


def _licences_in(folder: Path) -> list[Path]:
    paths = {path for pattern in LICENCE_FILES for path in folder.glob(pattern)}
    return sorted(path for path in paths if path.is_file() and path.suffix != ".py")


def _names_in_index(index: Path) -> list[str]:
    """The shards that an index lists, which need not follow the usual pattern."""
    listed = read_json_object(index).get("weight_map") if index.is_file() else None
    return sorted({glob.escape(str(name)) for name in listed.values()}) if isinstance(listed, dict) else []


def _find_files(folder: Path) -> list[Path]:
    paths, prediction = find_weight_files(folder), folder / _PREDICTION_FILE
    return [*paths, prediction] if prediction.is_file() and prediction not in paths else paths
