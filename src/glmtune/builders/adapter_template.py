"""Find the chat template saved with an adapter."""

import logging
from pathlib import Path

from glmtune.core.storage.files import read_json_object, read_text
from glmtune.models.family import Family

log = logging.getLogger(__name__)

TEMPLATE_FILE = "chat_template.jinja"


def adapter_template(adapter: Path, family: Family, wanted: str) -> str | None:
    """Return the adapter's Jinja source, unless `--template` (`wanted`) rules it out."""
    path, source = _template_in(adapter)
    if not source:
        return None
    is_the_models = source.strip() == (_template_in(family.tokenizer_path.parent)[1] or "").strip()
    is_used = wanted in ("auto", "tokenizer", "glm4") and "tokenizer" in family.template_names
    if is_used and not is_the_models:
        log.info("Using the adapter's own chat template, %s, instead of the model's.", path)
    elif not is_the_models:
        why = "this model's format is built in" if wanted == "auto" else f"--template is {wanted}"
        log.warning("The adapter's own chat template, %s, is not used, because %s.", path, why)
    return source if is_used else None


def _template_in(folder: Path) -> tuple[Path, str | None]:
    if (path := folder / TEMPLATE_FILE).is_file():
        return path, read_text(path).replace("\r\n", "\n")
    path = folder / "tokenizer_config.json"
    source = read_json_object(path).get("chat_template") if path.is_file() else None
    return path, source if isinstance(source, str) else None
