"""`glmtune export`: write a trained model for other programs, and check it by reading it back."""

import logging
from pathlib import Path
from typing import Any

import torch

from glmtune.builders.hardware import choose_device, managing_memory, memory_budget
from glmtune.builders.setup import ModelSetup, Setup
from glmtune.core.chat.conversation import Conversation
from glmtune.core.config.options import ExportOptions
from glmtune.core.errors import InputError
from glmtune.core.example import Example
from glmtune.core.storage.manifest import Manifest, read_manifest
from glmtune.core.system.sizes import show_size
from glmtune.devices import memory
from glmtune.exporting import differences
from glmtune.exporting.chat_template import PromptDefaults, write_chat_template
from glmtune.exporting.checks import prompts
from glmtune.exporting.checks.logits import LogitCheck
from glmtune.exporting.checks.streamed import StreamedModel
from glmtune.exporting.destination import RESULT_FILE, Destination
from glmtune.exporting.formats.base import ExportFormat, write_json
from glmtune.exporting.formats.gguf import GgufDescription, GgufModel
from glmtune.exporting.formats.registry import choose_format
from glmtune.exporting.model_card import write_model_card
from glmtune.models.loading.hub import adapter_folder
from glmtune.weights.quantization.releases import RELEASE_FORMATS

log = logging.getLogger(__name__)

_OF_THE_REFERENCE = ("objective", "start_adapter", "reference")

_SAMPLES_RUN = ("an English question", "a Chinese question", "a chat with history")
_LESS_MEMORY = "Free some memory, or use --device cpu."


def run(options: ExportOptions) -> dict[str, Any]:
    if options.stream_weights is False:
        raise InputError("--no-stream-weights: export always reads each weight as it needs it.", "Leave it out.")
    options = _with_training_quantization(options)
    model = ModelSetup(options)
    family, adapter = model.family, model.adapter
    export_format = choose_format(options, family, adapter)
    is_merged = export_format.content == "model"
    if not is_merged and "16" in options.dtype:
        raise InputError(f"--dtype {options.dtype}: an adapter is always written in float32.", "Leave it out.")
    sources = [family.folder.path, *([adapter.folder] if adapter else [])]
    destination = Destination(options.output, options.overwrite, sources)
    setup = Setup(options, model=model)
    framing = PromptDefaults(setup.system, setup.prompt_prefix, setup.usage)
    gguf = GgufDescription(family, setup.template, framing) if export_format is GgufModel else None
    precision = (options.gguf_type or "f16") if gguf else options.dtype
    if adapter:
        adapter.warn_of_other_weights(family)
    elif not family.folder.manifest:
        log.info("There is no --adapter, so %s is exported as it is.", family.folder.name)

    with managing_memory(options, _LESS_MEMORY), destination.working() as scratch:
        trained = StreamedModel(family, adapter, setup.quantization, choose_device(options), scratch)
        _check_memory(trained, options)
        dtype = _merged_dtype(trained, options.dtype) if is_merged and not gguf else torch.float32
        arguments = trained, setup.template, dtype, setup.save
        export = GgufModel(*arguments, gguf, precision) if gguf else export_format(*arguments)
        result: dict[str, Any] = {"content": export.content, "layout": export.layout}
        result["dtype"] = precision if gguf else str(dtype).removeprefix("torch.")
        if is_merged:
            destination.check_has_room(export.nbytes, "--gguf-type q8_0" if gguf else "a --dtype of 16 bits")
            log.info("Writing %s of weights in %s, and checking them.", show_size(export.nbytes), result["dtype"])
        check = LogitCheck(trained, _sample_prompts(setup), precision, options.tolerance)

        def write(folder: Path) -> None:
            result.update(_write(export, setup, framing, folder))
            if isinstance(export, GgufModel):
                drift = check.measure_weights(export.read_back(), export.unrounded)
            else:
                drift = check.measure(folder, export.unrounded, setup.quantization, scratch)
            result.update(logit_drift=drift, tolerance=check.tolerance)
            result["differences"] += differences.rounding(precision, drift, check.tolerance)
            write_model_card(export, destination.path.name, result, folder)
            write_json(folder / RESULT_FILE, result)

        destination.publish(_manifest(setup, export), write)
    for difference in result["differences"]:
        log.warning("%s", difference)
    return {"output": options.output, **result}


def _with_training_quantization(options: ExportOptions) -> ExportOptions:
    """Quantize the base as in training, because the adapter has learnt to correct those rounding errors."""
    manifest = read_manifest(adapter_folder(options.adapter, options.hub)) if options.adapter else None
    trained = manifest and (manifest.base_quantization or (f"int{manifest.base_bits}" if manifest.base_bits else None))
    if trained in RELEASE_FORMATS:  # That is how the base's files are, and nothing that can be done to another base.
        trained = None
    if options.quantize and (not options.adapter or (manifest and trained != options.quantize)):
        raise InputError(
            f"--quantize {options.quantize}: export writes floats to safetensors. "
            "It only names the base of another tool's adapter.",
            "Leave it out. For a quantized file, use --format gguf --gguf-type q8_0 or q4_0.",
        )
    if trained:
        log.info("The adapter was trained on a base in %s, so that is the base used here.", trained)
    return options.model_copy(update={"quantize": trained}) if trained else options


def _check_memory(trained: StreamedModel, options: ExportOptions) -> None:
    """Refuse an export that would not fit. Most work is tiled, but DoRA and some networks read a weight whole."""
    device = trained.model.plan.device
    working = trained.working_bytes(len(_SAMPLES_RUN))
    needed = (memory.resident_bytes() if device.type == "cpu" else memory.CUDA_CONTEXT) + working
    room = memory_budget(options, device)
    if room.limit and needed > room.limit:
        limit = f"{room.source} is {show_size(room.limit)}"
        raise InputError(f"The export needs about {show_size(needed)}, and {limit}.", _LESS_MEMORY)


def _sample_prompts(setup: Setup) -> list[Example]:
    return [setup.prompt(Conversation(tuple(prompts.SAMPLES[name]), "A sample chat"), 0)[0] for name in _SAMPLES_RUN]


def _merged_dtype(trained: StreamedModel, wanted: str) -> torch.dtype:
    """Resolve --dtype. A merge defaults to float32, since an update is often below a 16-bit weight's last digit."""
    if wanted != "auto":
        return getattr(torch, wanted)
    others = (tensor for name, tensor in trained.base_weights.items() if name not in trained.float32_names)
    stored = {tensor.dtype for tensor in others if tensor.dtype.is_floating_point}
    return stored.pop() if len(stored) == 1 and not trained.adapter else torch.float32


def _write(export: ExportFormat, setup: Setup, framing: PromptDefaults, folder: Path) -> dict[str, Any]:
    """Write the files, and return how prompts and decoding in other programs will differ from ours."""
    export.write(folder)
    same: bool | None
    if isinstance(export, GgufModel):
        same, found = export.description.same_prompt_ids, export.description.differences
    elif export.has_chat_template:
        write_chat_template(folder, setup.template, framing)
        same, found = prompts.compare_prompts(folder, setup.template, framing)
    else:
        same, found = None, differences.prompt_requirements(export, _manifest(setup, export))
    others = differences.base_requirements(export, setup.quantization) + differences.decoding_defaults(folder)
    return {"same_prompt_ids": same, "differences": found + others}


def _manifest(setup: Setup, export: ExportFormat) -> Manifest:
    """Return the manifest by which glmtune itself uses the export as it was trained."""
    trained = setup.adapter.manifest if setup.adapter else None
    kept = {name: getattr(trained, name) for name in _OF_THE_REFERENCE} if trained else {}
    if export.content != "model":
        return setup.manifest("lora" if export.content == "lora" else "ptuning").model_copy(update=kept)
    whole = setup.manifest("full").model_copy(update=kept | {"base_tokenizer": None, "base_attention_heads": None})
    if not setup.adapter and (tuned := setup.family.folder.manifest) and tuned.objective:
        # Its reference is the model that its training began with, and not the one that is exported.
        start = {name: value for name, value in tuned if name in _OF_THE_REFERENCE or name.startswith("base_")}
        whole = whole.model_copy(update=start)
    in_the_template = {"template": "tokenizer", "system": None, "prompt_prefix": None}
    return whole.model_copy(update=in_the_template) if export.has_chat_template else whole
