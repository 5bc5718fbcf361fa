"""Write an export's model card, and copy the base model's licence."""

import json
import re
import shutil
import textwrap
from pathlib import Path
from typing import Any

from glmtune.core.system.messages import escape_controls, escape_line
from glmtune.core.version import VERSION
from glmtune.exporting.formats.base import ExportFormat

_CONTENTS = {"model": "A whole model", "lora": "A LoRA adapter", "prefix": "A P-tuning v2 prefix"}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def write_model_card(export: ExportFormat, name: str, result: dict[str, Any], folder: Path) -> None:
    source, adapter = export.family.folder, export.trained.adapter
    origin = source.manifest.base_model if source.manifest else source.name
    if Path(origin).is_absolute() and "original" in export.family.layouts:  # Its config has its hub name.
        origin = str(source.config.get("_name_or_path") or origin)
    # A model card gets published, so it names no folder on this machine.
    base = escape_line(Path(origin).name if Path(origin).is_absolute() else origin)
    is_gguf = export.layout == "gguf"
    library = "gguf" if is_gguf else "peft" if export.content == "lora" else "transformers"
    facts = {"library_name": library, "pipeline_tag": "text-generation"}
    facts |= {"base_model": base} if base == origin and _HUB_NAME.fullmatch(base) else {}
    method = adapter.options if adapter else {"method": source.manifest and source.manifest.method}
    training = ", ".join(f"{key} {value}" for key, value in method.items() if value and key != "lora_targets")
    differences = "\n\n".join(textwrap.indent(textwrap.fill(each, 100), "    ") for each in result["differences"])
    sections = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in facts.items()), "tags: [glmtune]", "---"]),
        f"# {escape_line(name)}",
        f"{_CONTENTS[export.content]} in {result['dtype']} and the {export.layout} layout, made from `{base}` by "
        f"glmtune {VERSION}{f' ({training})' if training else ''}. The licence of that model applies.",
        f"## Use\n\n```{'sh' if is_gguf else 'python'}\n{export.loading_code()}\n```",
        "## Check\n\nThese files were read back and run beside the trained model, both in float32. No logit differed "
        f"by more than {result['logit_drift']:.1e}."
        + " `apply_chat_template` gave the ids of training for every sample."
        * bool(result["same_prompt_ids"] and not is_gguf),
        *([f"## What differs from training\n\n{differences}"] if differences else []),
    ]
    (folder / "README.md").write_text(escape_controls("\n\n".join(sections)) + "\n", encoding="utf-8")
    for path in source.licence_files:
        shutil.copyfile(path, folder / path.name)
