"""What whoever deploys an export must know to get the trained model's replies."""

import json
from pathlib import Path

from glmtune.core.chat.template import Template
from glmtune.core.storage.files import read_json_object
from glmtune.core.storage.manifest import Manifest
from glmtune.exporting.chat_template import trained_kwargs, writes_tools_as_text
from glmtune.exporting.form import Form
from glmtune.exporting.formats.settings import GENERATION_FILE
from glmtune.models.family import Family

_FORMATS = {
    "chatglm": "No chat template can express ChatGLM-6B's format: the prompt is two-way, and has two rows of "
    "positions. The model's own chat() builds the prompt of training, but turns a special token's name in a text into "
    "that token, and changes the reply's punctuation.",
    "chatglm2": "The original layout has no chat template. The model's own chat() builds the prompt of training.",
    "chatglm3": "Build prompts with the model's own chat() or build_chat_input(). The chat template that ChatGLM3 "
    "ships adds spaces around each role's line feed, so it gives other ids than training.",
    "glm": "No chat template can express GLM-10B's format: the prompt is two-way, and has two rows of positions. "
    "Training gives it `[CLS] text {mask_token} <|endoftext|>`, and it fills the blank after `<|startofpiece|>`.",
}
_NEUTRAL_DECODING = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1, "no_repeat_ngram_size": 0}


def unrecorded_framing(form: Form, trained: Manifest, template: Template) -> list[str]:
    """For an export that has no chat template of its own to hold it."""
    found = []
    if form.is_original and trained.template in _FORMATS:
        found.append(_FORMATS[trained.template].format(mask_token=trained.mask_token))
    elif trained.template == "plain":
        found.append("It was trained with glmtune's plain template, which only a merged export for transformers holds.")
    if trained.system:
        place = "on a line before the prompt" if trained.template in _FORMATS.keys() - {"chatglm3"} else "yourself"
        found.append(f"It was trained with the system prompt {_quoted(trained.system)}. Add that {place}.")
    if trained.prompt_prefix:
        found.append(f"It was trained with {_quoted(trained.prompt_prefix)} in front of the first question. Add that.")
    if kwargs := trained_kwargs(template, trained.usage):
        given = ", ".join(f"{name}={value!r}" for name, value in kwargs.items())
        found.append(f"It was trained with {given}. Pass that to apply_chat_template.")
    if trained.usage.tools != "unknown" and writes_tools_as_text(template, trained.usage):
        found.append("It was trained with tools in Hermes's tags, which only a merged export for transformers writes.")
    return found


def needs_of_the_base(form: Form, family: Family, quantization: str | None) -> list[str]:
    found = []
    if form.content == "model" and form.is_original:
        lacking = "" if "auto_map" in family.folder.config else ", and auto_map from its config.json"
        found.append(f"glmtune copies no code. For trust_remote_code, add the published model's .py files{lacking}.")
    if form.content != "model" and quantization:
        found.append(f"It was trained on a base in {quantization}, and gives other logits on any other.")
    if form.content == "lora" and not form.is_original and family.folder.config.get("model_type") == "chatglm":
        found.append("It has transformers' names, so its base must have them too: export the base without --adapter.")
    if form.content == "prefix" and family.architecture.release == "GLM-4":
        found.append("The prompt's positions must start at 0, as under peft 0.12. Other versions may shift them.")
    return found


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
