"""Pin a resumed run to the hub commits and settings that it began with."""

import logging
import re
from typing import Any

from glmtune.core.config.engine_files import accelerate_environment
from glmtune.core.config.options import TrainOptions, flag
from glmtune.core.hub_names import HubName
from glmtune.models.loading.folder import ModelFolder

log = logging.getLogger(__name__)

Record = dict[str, Any]


def keep_hub(options: TrainOptions, stored: Record | None) -> TrainOptions:
    """Give a resumed run the hub that it began with, unless the command names one."""
    return options.model_copy(update={"hub": options.hub or _hub(stored)}) if stored else options


def pinned_commits(options: TrainOptions, stored: Record | None) -> tuple[str | None, str | None]:
    """The commits of the model and the tokenizer that the run began with, where the command still names those."""
    if not stored or options.hub not in (None, _hub(stored)):
        return None, None
    versions = _versions(stored)
    same_model = options.model in (None, stored.get("model")) and options.revision in (None, versions.get("revision"))
    tokenizer = versions.get("tokenizer_commit") if options.tokenizer == stored.get("tokenizer") else None
    revision = stored.get("revision")
    pinned = str(revision) if revision and _hub(stored) == "modelscope" else _commit(revision)
    return pinned if same_model else None, _commit(tokenizer)


def pinned_teacher_commit(teacher: str | None, stored: Record) -> str | None:
    return _commit(_versions(stored).get("teacher_commit")) if teacher == stored.get("teacher") else None


def hub_versions(options: TrainOptions, folder: ModelFolder, stored: Record | None) -> dict[str, str]:
    """The model's branch or tag and the `--tokenizer`'s commit, to record in run.yaml."""
    asked = None if _commit(options.revision) else options.revision
    asked = asked or _versions(stored or {}).get("revision")
    versions = {"revision": folder.revision and asked, "tokenizer_commit": folder.tokenizer_commit}
    return {name: value for name, value in versions.items() if value}


def keep_release_1_settings(options: TrainOptions, stored: Record | None) -> TrainOptions:
    """Keep a resumed release-1 run's warm-up and clipping; that release ignored DeepSpeed's and accelerate's."""
    if not stored:
        return options
    kept: dict[str, Any] = {}
    if options.deepspeed and options.warmup_shape == "log" and stored.get("warmup_shape", "linear") == "linear":
        kept["warmup_shape"] = "linear"
    began_in_release_1, clipping = not stored.get("thinking"), stored.get("max_grad_norm")
    from_launcher = accelerate_environment().options.get("max_grad_norm") == options.max_grad_norm
    if began_in_release_1 and from_launcher and isinstance(clipping, float) and clipping != options.max_grad_norm:
        kept["max_grad_norm"] = clipping
    for name, value in kept.items():
        log.warning("The run began with %s %s, and keeps that, not %s.", flag(name), value, getattr(options, name))
    return options.model_copy(update=kept)


def _hub(stored: Record) -> HubName:
    return "modelscope" if stored.get("hub") == "modelscope" else "huggingface"


def _versions(stored: Record) -> Record:
    return stored["versions"] if isinstance(stored.get("versions"), dict) else {}


def _commit(value: Any) -> str | None:
    return value if isinstance(value, str) and re.fullmatch(r"[0-9a-f]{40}", value) else None
