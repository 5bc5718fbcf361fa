"""Find the family that a model folder belongs to."""

from collections.abc import Callable
from pkgutil import resolve_name

from glmtune.core.hub_names import HubName
from glmtune.models.family import Family
from glmtune.models.loading.folder import ModelFolder

# Each family's constructor, imported only when needed, and its test. The first match wins.
_FAMILIES: list[tuple[str, Callable[[ModelFolder], bool]]] = [
    # Its model_type, "glm", is also transformers' name for GLM-4.
    (
        "glm.glm10b.family:GLM10B",
        lambda folder: bool(folder.shard_folder) or "block_position_encoding" in folder.config,
    ),
    (
        "glm.chatglm6b.family:ChatGLM6B",
        lambda folder: folder.config.get("model_type") == "chatglm" and "inner_hidden_size" in folder.config,
    ),
    ("glm.chatglm.family:open_chatglm", lambda folder: folder.config.get("model_type") == "chatglm"),
    ("hf.family:TransformersFamily", lambda folder: True),
]


def open_family(
    name: str,
    tokenizer: str | None = None,
    attention_heads: int | None = None,
    revision: str | None = None,
    tokenizer_revision: str | None = None,
    hub: HubName | None = None,
) -> Family:
    folder = ModelFolder(name, tokenizer, attention_heads, revision, tokenizer_revision, hub)
    family = next(family for family, matches in _FAMILIES if matches(folder))
    return resolve_name(f"glmtune.models.{family}")(folder)
