"""`glmtune export`."""

import logging
from pathlib import Path
from typing import Any

import torch

from glmtune.builders.hardware import choose_device, find_room, managing_memory
from glmtune.builders.setup import ModelSetup, Setup
from glmtune.core.chat.conversation import Conversation
from glmtune.core.config.options import ExportOptions
from glmtune.core.errors import InputError
from glmtune.core.example import Example
from glmtune.core.storage.manifest import Manifest, read_manifest
from glmtune.core.system.sizes import show_size
from glmtune.devices import memory
from glmtune.exporting import differences
from glmtune.exporting.card import write_card
from glmtune.exporting.chat_template import Framing, write_chat_template
from glmtune.exporting.checks import prompts
from glmtune.exporting.checks.drift import Drift
from glmtune.exporting.checks.streamed import StreamedModel
from glmtune.exporting.destination import RESULT_FILE, Destination
from glmtune.exporting.form import Form, choose_form
from glmtune.exporting.formats import adapters, settings
from glmtune.exporting.formats.weights import Weights, whole_model
from glmtune.weights.writing import write_tensors

log = logging.getLogger(__name__)

_SAMPLES_RUN = ("an English question", "a Chinese question", "a chat with history")
_LESS_MEMORY = "Free some memory, or use --device cpu."


def run(options: ExportOptions) -> dict[str, Any]:
    options = _on_the_base_of_training(options)
    model = ModelSetup(options)
    family, adapter = model.family, model.adapter
    form = choose_form(options, family, adapter)
    if form.content != "model" and "16" in options.dtype:
        raise InputError(f"--dtype {options.dtype}: an adapter is always written in float32.", "Leave it out.")
    sources = [family.folder.path, *([adapter.folder] if adapter else [])]
    destination = Destination(options.output, options.overwrite, sources)
    setup = Setup(options, model=model)
    if adapter:
        adapter.warn_of_other_weights(family)
    elif not family.folder.manifest:
        log.info("There is no --adapter, so %s is exported as it is.", family.folder.name)

    with managing_memory(options, _LESS_MEMORY), destination.working() as scratch:
        trained = StreamedModel(family, adapter, setup.quantization, choose_device(options), scratch)
        _check_memory(trained, options)
        weights = whole_model(trained, form, options.dtype) if form.content == "model" else None
        if weights:
            size = sum(tensor.nbytes for tensor in weights.tensors.values())
            destination.check_has_room(size)
            log.info("Writing %s of weights in %s, and checking them.", show_size(size), _name(weights.dtype))
        drift = Drift(trained, _sample_prompts(setup), options.dtype, options.tolerance)
        result: dict[str, Any] = {"content": form.content, "layout": form.layout}
        result["dtype"] = _name(weights.dtype if weights else torch.float32)

        def write(folder: Path) -> None:
            result.update(_write(trained, weights, form, setup, folder))
            result.update(
                logit_drift=drift.measure(folder, form, setup.quantization, scratch), tolerance=drift.tolerance
            )
            write_card(trained, form, destination.path.name, result, folder)
            settings.write_json(folder / RESULT_FILE, result)

        destination.publish(_manifest(setup, form), write)
    for difference in result["differences"]:
        log.warning("%s", difference)
    return {"output": options.output, **result}


def _on_the_base_of_training(options: ExportOptions) -> ExportOptions:
    """An adapter that learnt on rounded weights has learnt their errors too, so it is merged into those."""
    manifest = read_manifest(Path(options.adapter)) if options.adapter else None
    trained = manifest and (manifest.base_quantization or (f"int{manifest.base_bits}" if manifest.base_bits else None))
    if options.quantize and (not options.adapter or (manifest and trained != options.quantize)):
        raise InputError(
            f"--quantize {options.quantize}: export writes floats. It only names the base of another tool's adapter.",
            "Leave it out, and quantise the export where it is deployed.",
        )
    if trained:
        log.info("The adapter was trained on a base in %s, so that is the base used here.", trained)
    return options.model_copy(update={"quantize": trained}) if trained else options


def _check_memory(trained: StreamedModel, options: ExportOptions) -> None:
    """Nearly all is done by tiles, but DoRA and some models' own code read a weight whole."""
    device = trained.model.plan.device
    working = trained.working_bytes(len(_SAMPLES_RUN))
    needed = (memory.resident_bytes() if device.type == "cpu" else memory.CUDA_CONTEXT) + working
    room = find_room(options, device)
    if room.limit and needed > room.limit:
        limit = f"{room.source} is {show_size(room.limit)}"
        raise InputError(f"The export needs about {show_size(needed)}, and {limit}.", _LESS_MEMORY)


def _sample_prompts(setup: Setup) -> list[Example]:
    return [setup.prompt(Conversation(tuple(prompts.SAMPLES[name]), "A sample chat"), 0)[0] for name in _SAMPLES_RUN]


def _write(trained: StreamedModel, weights: Weights | None, form: Form, setup: Setup, folder: Path) -> dict[str, Any]:
    """Returns how the prompts and the decoding that others will use differ from ours."""
    family, template = setup.family, setup.template
    if weights:
        write_tensors(weights.tensors, folder, "model")
        save = settings.save_for_own_code if form.is_original else settings.save_for_transformers
        save(family, template, weights, folder)
    elif form.content == "prefix":
        assert setup.adapter
        adapters.save_original_prefix(family, setup.adapter, folder)
    elif form.is_original:
        adapters.save_original_lora(trained, folder)
    else:
        setup.save(trained.model, folder)

    if form.has_chat_template:
        framing = Framing(setup.system, setup.prompt_prefix, setup.usage)
        write_chat_template(folder, template, framing)
        same, found = prompts.compare_prompts(folder, template, framing)
    else:
        same, found = None, differences.unrecorded_framing(form, _manifest(setup, form), template)
    others = differences.needs_of_the_base(form, family, setup.quantization) + differences.decoding_defaults(folder)
    return {"same_prompt_ids": same, "differences": found + others}


def _manifest(setup: Setup, form: Form) -> Manifest:
    """So that glmtune itself uses the export as it was trained."""
    if form.content != "model":
        return setup.manifest("lora" if form.content == "lora" else "ptuning")
    whole = setup.manifest("full").model_copy(update={"base_tokenizer": None, "base_attention_heads": None})
    in_the_template = {"template": "tokenizer", "system": None, "prompt_prefix": None}
    return whole.model_copy(update=in_the_template) if form.has_chat_template else whole


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
