"""`glmtune.json`: what a saved adapter, model or checkpoint is, and which files belong to it."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from glmtune.core.chat.columns import TrainedColumns
from glmtune.core.chat.reasoning import ThinkingMode
from glmtune.core.chat.usage import PromptSettings
from glmtune.core.config.options import MethodName
from glmtune.core.errors import InputError
from glmtune.core.hub_names import HubName
from glmtune.core.storage.files import read_json_object
from glmtune.core.storage.migration import MANIFEST_FORMAT

MANIFEST = "glmtune.json"


class TrainedObjective(BaseModel):
    """The options that decide a preference loss. Those of other tasks are None."""

    task: Literal["dpo", "orpo", "simpo", "kto"]
    beta: float
    simpo_gamma: float | None = None
    desirable_weight: float | None = None
    undesirable_weight: float | None = None


class Manifest(BaseModel):
    format_version: int = MANIFEST_FORMAT.version
    method: MethodName
    template: str
    system: str | None = None
    prompt_prefix: str | None = None
    mask_token: str | None = None
    thinking: ThinkingMode | None = None
    """None from release 1, which left thinking to the chat template's default."""
    usage: PromptSettings = PromptSettings(tools="unknown")
    columns: TrainedColumns = TrainedColumns()
    labels: list[str] = []
    """The distinct replies of the training data, if they were a small set of short labels."""
    max_length: int | None = None
    objective: TrainedObjective | None = None
    base_model: str
    base_revision: str | None = None
    """If the base came from a hub: its commit on Hugging Face, or its branch or tag on ModelScope."""
    base_hub: HubName | None = None
    """None for a folder. Older results have only a revision, and came from Hugging Face."""
    base_shape: dict[str, str | int]
    base_fingerprint: str
    base_release: str | None = None
    base_quantization: str | None = None
    base_bits: int | None = None
    """Means int8 or int4 where `base_quantization` is missing."""
    base_tokenizer: str | None = None
    base_attention_heads: int | None = None
    start_adapter: str | None = None
    """The adapter that training began with, which `eval` takes as the reference of DPO and KTO."""
    reference: str | None = None
    """The `--reference` of training, which comes before that."""
    files: dict[str, int] = {}
    """Size in bytes, by path within the folder."""
    checksums: dict[str, str] = {}
    """CRC-32 by path, this file included. Release 1 wrote none."""


def read_manifest(folder: Path) -> Manifest | None:
    """Read a folder's manifest, or None if glmtune did not write it."""
    path = folder / MANIFEST
    if not path.is_file():
        return None
    try:
        return Manifest(**MANIFEST_FORMAT.migrate(read_json_object(path), path))
    except ValidationError as error:
        field = error.errors()[0]["loc"][0]
        raise InputError(f"{path} is damaged: {field} is missing or wrong.", "Copy the folder again.") from error
