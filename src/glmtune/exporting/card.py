"""The model card, and the base's licence."""

import json
import re
import shutil
import textwrap
from pathlib import Path
from typing import Any

from glmtune.core.system.messages import inert, inert_line
from glmtune.core.version import VERSION
from glmtune.exporting.checks.streamed import StreamedModel
from glmtune.exporting.form import Form
from glmtune.models.glm.published import PublishedFamily

_STOCK_USE = """\
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(FOLDER)
model = AutoModelForCausalLM.from_pretrained(FOLDER)
messages = [{"role": "user", "content": "Hello"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=256, do_sample=False)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip())"""
_PEFT_USE = "model = peft.PeftModel.from_pretrained(base_model, FOLDER)"
_PREFIX_USE = """\
config = AutoConfig.from_pretrained(BASE, trust_remote_code=True, pre_seq_len={length}, prefix_projection=False)
model = AutoModel.from_pretrained(BASE, config=config, trust_remote_code=True)
stored = torch.load(f"{{FOLDER}}/pytorch_model.bin", weights_only=True)
model.transformer.prefix_encoder.load_state_dict({{"embedding.weight": stored.popitem()[1]}})"""
_CONTENTS = {"model": "A whole model", "lora": "A LoRA adapter", "prefix": "A P-tuning v2 prefix"}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def write_card(trained: StreamedModel, form: Form, name: str, result: dict[str, Any], folder: Path) -> None:
    source = trained.family.folder
    origin = source.manifest.base_model if source.manifest else source.name
    if Path(origin).is_absolute() and isinstance(trained.family, PublishedFamily):  # These record their hub name.
        origin = str(source.config.get("_name_or_path") or origin)
    # A card gets published, so it names no folder on this machine.
    base = inert_line(Path(origin).name if Path(origin).is_absolute() else origin)
    facts = {"library_name": "peft" if form.content == "lora" else "transformers", "pipeline_tag": "text-generation"}
    facts |= {"base_model": base} if base == origin and _HUB_NAME.fullmatch(base) else {}
    method = trained.adapter.options if trained.adapter else {"method": source.manifest and source.manifest.method}
    training = ", ".join(f"{key} {value}" for key, value in method.items() if value and key != "lora_targets")
    differences = "\n\n".join(textwrap.indent(textwrap.fill(each, 100), "    ") for each in result["differences"])
    sections = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in facts.items()), "tags: [glmtune]", "---"]),
        f"# {inert_line(name)}",
        f"{_CONTENTS[form.content]} in {result['dtype']} and the {form.layout} layout, made from `{base}` by glmtune "
        f"{VERSION}{f' ({training})' if training else ''}. The licence of that model applies.",
        f"## Use\n\n```python\n{_use(trained, form)}\n```",
        "## Check\n\nThese files were read back and run beside the trained model, both in float32. No logit differed "
        f"by more than {result['logit_drift']:.1e}."
        + " `apply_chat_template` gave the ids of training for every sample."
        * bool(result["same_prompt_ids"]),
        *([f"## What differs from training\n\n{differences}"] if differences else []),
    ]
    (folder / "README.md").write_text(inert("\n\n".join(sections)) + "\n", encoding="utf-8")
    for path in source.licence_files:
        shutil.copyfile(path, folder / path.name)


def _use(trained: StreamedModel, form: Form) -> str:
    if form.content == "model":
        return "model = AutoModel.from_pretrained(FOLDER, trust_remote_code=True)" if form.is_original else _STOCK_USE
    if form.content == "prefix" and trained.family.architecture.release != "GLM-4":
        return _PREFIX_USE.format(length=trained.model.prefix_length)
    return _PEFT_USE
