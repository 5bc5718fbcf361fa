"""What an export holds, and in which layout: chosen from the options, or refused."""

from dataclasses import dataclass
from typing import Literal

from glmtune.core.config.options import ExportOptions
from glmtune.core.errors import InputError
from glmtune.methods.adapter import Adapter
from glmtune.models.family import Family
from glmtune.models.glm.chatglm.family import ChatGLM
from glmtune.models.glm.chatglm6b.family import ChatGLM6B
from glmtune.models.glm.published import PublishedFamily
from glmtune.models.hf.family import Causal


@dataclass(frozen=True)
class Form:
    content: Literal["model", "lora", "prefix"]
    is_original: bool
    """Whether it is for the model's own code. Otherwise it is for stock transformers."""

    @property
    def layout(self) -> str:
        return "original" if self.is_original else "transformers"

    @property
    def has_chat_template(self) -> bool:
        """One of its own, which holds all that training did to a prompt."""
        return self.content == "model" and not self.is_original


def choose_form(options: ExportOptions, family: Family, adapter: Adapter | None) -> Form:
    name = family.architecture.release or family.folder.name
    is_built_in, has_own_code = isinstance(family, Causal), isinstance(family, PublishedFamily)
    if adapter and adapter.method == "ptuning":
        _check_prefix(options, family, adapter)
        return Form("prefix", True)
    if options.layout == "transformers" and not is_built_in:
        raise InputError(
            f"--layout transformers: transformers has no network for {name}, whose prompt is two-way.",
            "Leave it out to get the published layout, or use glmtune serve.",
        )
    if options.layout == "original" and family.architecture.name == "glm" and not has_own_code:
        raise InputError(
            f"--layout original: {name} is in transformers' layout, and lacks the original config and tokenizer.",
            "Give --model the same weights as they were first published, such as THUDM/glm-4-9b-chat.",
        )
    if options.merge is not False:
        return Form("model", has_own_code and (options.layout == "original" or not is_built_in))
    if adapter is None:
        raise InputError("--no-merge writes an adapter alone, and --adapter is missing.", "Give one, or leave it out.")
    return Form("lora", has_own_code and options.layout != "transformers")


def _check_prefix(options: ExportOptions, family: Family, adapter: Adapter) -> None:
    has_a_format = isinstance(family, ChatGLM | ChatGLM6B)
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
