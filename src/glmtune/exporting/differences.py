"""List what a deployment of an export must do to get the trained model's replies."""

import json
from pathlib import Path

from glmtune.core.storage.files import read_json_object
from glmtune.core.storage.manifest import Manifest
from glmtune.exporting.chat_template import trained_kwargs, writes_tools_as_text
from glmtune.exporting.formats.base import ExportFormat
from glmtune.exporting.formats.model import GENERATION_FILE

_PROMPT_FORMATS = {
    "chatglm": "No chat template can express ChatGLM-6B's format: the prompt is bidirectional, and has two rows of "
    "positions. The model's own chat() builds the prompt of training, but turns a special token's name in a text into "
    "that token, and changes the reply's punctuation.",
    "chatglm2": "The original layout has no chat template. The model's own chat() builds the prompt of training.",
    "chatglm3": "Build prompts with the model's own chat() or build_chat_input(). The chat template that ChatGLM3 "
    "ships adds spaces around each role's line feed, so it gives other ids than training.",
    "glm": "No chat template can express GLM-10B's format: the prompt is bidirectional, and has two rows of positions. "
    "Training gives it `[CLS] text {mask_token} <|endoftext|>`, and it fills the blank after `<|startofpiece|>`.",
}
_NEUTRAL_DECODING = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1, "no_repeat_ngram_size": 0}


def prompt_requirements(export: ExportFormat, trained: Manifest) -> list[str]:
    """Describe the prompts of training, for an export that has no chat template to reproduce them."""
    found, template = [], export.template
    if export.layout == "original" and trained.template in _PROMPT_FORMATS:
        found.append(_PROMPT_FORMATS[trained.template].format(mask_token=trained.mask_token))
    elif trained.template == "plain":
        found.append("It was trained with glmtune's plain template, which only a merged export for transformers holds.")
    if trained.system:
        place = "on a line before the prompt" if trained.template in ("chatglm", "chatglm2", "glm") else "yourself"
        found.append(f"It was trained with the system prompt {_quoted(trained.system)}. Add that {place}.")
    if trained.prompt_prefix:
        found.append(f"It was trained with {_quoted(trained.prompt_prefix)} in front of the first question. Add that.")
    if kwargs := trained_kwargs(template, trained.usage):
        given = ", ".join(f"{name}={value!r}" for name, value in kwargs.items())
        found.append(f"It was trained with {given}. Pass that to apply_chat_template.")
    if trained.usage.tools != "unknown" and writes_tools_as_text(template, trained.usage):
        found.append("It was trained with tools in Hermes's tags, which only a merged export for transformers writes.")
    return found


def base_requirements(export: ExportFormat, quantization: str | None) -> list[str]:
    quantized = f"It was trained on a base in {quantization}, and gives other logits on any other."
    return ([quantized] if quantization and export.content != "model" else []) + export.caveats()


def rounding(dtype: str, drift: float, tolerance: float) -> list[str]:
    lossless = "--dtype float32" if "float" in dtype else "--gguf-type f32"
    found = (
        f"Rounding to {dtype} changes its logits by up to {drift:.2g}, where at most {tolerance:.2g} is usual. "
        f"Much of a small update can be lost that way. {lossless} keeps all of it."
    )
    return [found] if drift > tolerance else []


def decoding_defaults(folder: Path) -> list[str]:
    path = folder / GENERATION_FILE
    stored = read_json_object(path) if path.is_file() else {}
    others = [
        f"{key}={stored[key]}" for key, value in _NEUTRAL_DECODING.items() if stored.get(key) not in (None, value)
    ]
    kept = f"{GENERATION_FILE} keeps the base's {', '.join(others)}, where glmtune decodes greedily unless asked."
    return [kept] if others else []


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
