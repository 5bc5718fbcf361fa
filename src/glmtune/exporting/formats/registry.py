"""Choose the export format that the options ask for, or refuse them."""

from glmtune.core.config.options import ExportOptions
from glmtune.core.errors import InputError
from glmtune.exporting.formats.adapters import OriginalLora, PeftPrefix, PTuningPrefix, TransformersLora
from glmtune.exporting.formats.base import ExportFormat
from glmtune.exporting.formats.gguf import GgufModel
from glmtune.exporting.formats.model import OriginalModel, TransformersModel
from glmtune.exporting.gguf.file import gguf_package
from glmtune.methods.adapter import Adapter
from glmtune.models.family import Family


def choose_format(options: ExportOptions, family: Family, adapter: Adapter | None) -> type[ExportFormat]:
    if options.format == "gguf":
        _check_gguf(options, adapter)
        return GgufModel
    if options.gguf_type:
        raise InputError(f"--gguf-type {options.gguf_type} is for a GGUF file.", "Add --format gguf, or leave it out.")
    name = family.architecture.release or family.folder.name
    in_transformers, has_own_code = "transformers" in family.layouts, "original" in family.layouts
    if adapter and adapter.method == "ptuning":
        _check_prefix(options, family, adapter)
        return PeftPrefix if family.prefix_format == "peft" else PTuningPrefix
    if options.layout == "transformers" and not in_transformers:
        raise InputError(
            f"--layout transformers: transformers has no network for {name}, whose prompt is bidirectional.",
            "Leave it out to get the published layout, or use glmtune serve.",
        )
    if options.layout == "original" and family.architecture.name == "glm" and not has_own_code:
        raise InputError(
            f"--layout original: {name} is in transformers' layout, and lacks the original config and tokenizer.",
            "Give --model the same weights as they were first published, such as THUDM/glm-4-9b-chat.",
        )
    if options.merge is not False:
        return (
            OriginalModel
            if has_own_code and (options.layout == "original" or not in_transformers)
            else TransformersModel
        )
    if adapter is None:
        raise InputError("--no-merge writes an adapter alone, and --adapter is missing.", "Give one, or leave it out.")
    return OriginalLora if has_own_code and options.layout != "transformers" else TransformersLora


def _check_gguf(options: ExportOptions, adapter: Adapter | None) -> None:
    if adapter and adapter.method == "ptuning":
        raise InputError(
            f"--format gguf: {adapter.folder} is a P-tuning prefix, and GGUF has no place for one.",
            f"Serve it with: glmtune serve --adapter {adapter.folder}\nFor llama.cpp, train again with --method lora.",
        )
    if options.merge is False:
        raise InputError("--no-merge: --format gguf writes a whole model.", "Leave one of them out.")
    if options.layout != "auto":
        raise InputError(f"--layout {options.layout}: a GGUF file has llama.cpp's layout.", "Leave it out.")
    if options.dtype != "auto":
        same = options.dtype.replace("float", "f")
        raise InputError(f"--dtype {options.dtype} is for safetensors.", f"With --format gguf, use --gguf-type {same}.")
    gguf_package()


def _check_prefix(options: ExportOptions, family: Family, adapter: Adapter) -> None:
    has_a_format = family.prefix_format is not None
    is_asked_for = options.layout == "original" or (options.layout == "auto" and options.merge is False)
    if has_a_format and is_asked_for and not options.merge:
        return
    other_code = "--layout original writes it, unmerged, for the model's own code. " if has_a_format else ""
    raise InputError(
        f"{adapter.folder} is a P-tuning prefix, and a prefix can't be merged: it is keys and values that attention "
        f"reads, not a change to any weight.{'' if has_a_format else ' No other program loads one for this model.'}",
        f"Serve it with: glmtune serve --adapter {adapter.folder}\n"
        f"{other_code}For a stand-alone model, train again with --method lora.",
    )
