"""Which family a folder belongs to."""

from collections.abc import Callable
from importlib import import_module

from glmtune.models.family import Family
from glmtune.models.loading.folder import ModelFolder

# The first whose test passes. A family's code is imported only when it is needed.
_FAMILIES: list[tuple[str, Callable[[ModelFolder], bool]]] = [
    # Its model_type, "glm", is also transformers' name for GLM-4.
    ("glm.glm10b", lambda folder: bool(folder.shard_folder) or "block_position_encoding" in folder.config),
    (
        "glm.chatglm6b",
        lambda folder: folder.config.get("model_type") == "chatglm" and "inner_hidden_size" in folder.config,
    ),
    ("glm.chatglm", lambda folder: folder.config.get("model_type") == "chatglm"),
    ("hf", lambda folder: True),
]


def open_family(
    name: str,
    tokenizer: str | None = None,
    attention_heads: int | None = None,
    revision: str | None = None,
    tokenizer_revision: str | None = None,
) -> Family:
    folder = ModelFolder(name, tokenizer, attention_heads, revision, tokenizer_revision)
    package = next(package for package, recognises in _FAMILIES if recognises(folder))
    return import_module(f"glmtune.models.{package}.family").open_folder(folder)
