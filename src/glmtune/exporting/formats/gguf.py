"""A merged model as one GGUF file for llama.cpp, with a Modelfile for Ollama."""

from dataclasses import dataclass
from pathlib import Path

from glmtune.core.chat.template import Template
from glmtune.core.errors import first_few
from glmtune.exporting.chat_template import PromptDefaults
from glmtune.exporting.formats.model import MergedModel
from glmtune.exporting.gguf.architectures import convert
from glmtune.exporting.gguf.conversion import Setting
from glmtune.exporting.gguf.file import GgufFile
from glmtune.exporting.gguf.modelfile import modelfile
from glmtune.exporting.gguf.prompts import ChatTemplate
from glmtune.exporting.gguf.tensors import Target
from glmtune.exporting.gguf.vocabulary import Vocabulary
from glmtune.models.family import Family
from glmtune.models.glm.chatglm.fast_tokenizer import fast_tokenizer
from glmtune.models.glm.chatglm.templates import ChatGLM2Template, ChatGLM3Template
from glmtune.models.state_dict_adapter import StateDict
from glmtune.tokenization.jinja.renderer import QUESTION
from glmtune.tokenization.jinja.template import JinjaTemplate
from glmtune.weights.writing import DeferredTensor

MODEL_FILE = "model.gguf"


class GgufDescription:
    """All that a GGUF export holds besides the weights. Making it refuses what llama.cpp cannot run, and reads none."""

    def __init__(self, family: Family, template: Template, framing: PromptDefaults) -> None:
        self.conversion = conversion = convert(family)
        assert isinstance(template, JinjaTemplate | ChatGLM2Template | ChatGLM3Template)
        is_jinja = isinstance(template, JinjaTemplate)
        tokenizer = template.tokenizer if isinstance(template, JinjaTemplate) else fast_tokenizer(template, False)
        visible = template.reply_format.controls if is_jinja else {}
        rows = family.architecture.vocab_size
        vocabulary = Vocabulary(tokenizer, rows, template.stop_ids, visible, conversion.architecture)
        chat = ChatTemplate(tokenizer, template, framing)
        # llama.cpp puts this token before every prompt in place of the template's, so only if the template has it.
        opening = vocabulary.opening if chat.render([QUESTION]).startswith(vocabulary.opening) else ""
        self.settings: dict[str, Setting] = {
            **{f"{conversion.architecture}.{key}": value for key, value in conversion.settings.items()},
            **vocabulary.settings(adds_opening=bool(opening)),
            "tokenizer.chat_template": chat.source,
        }
        self.same_prompt_ids, in_llama_cpp = chat.compare(vocabulary)
        self.modelfile, in_ollama = modelfile(chat, MODEL_FILE, opening, vocabulary.stop_names, template.markers)
        self.differences = [*conversion.differences, *vocabulary.differences, *in_llama_cpp, *in_ollama]


@dataclass
class GgufModel(MergedModel):
    layout = "gguf"

    description: GgufDescription
    type: str
    """The type of the matrices, such as q8_0."""

    def stored_tensors(self) -> StateDict:
        weights, conversion = super().stored_tensors(), self.description.conversion
        computed = {name: DeferredTensor.of(tensor) for name, tensor in conversion.computed.items()}
        targets = conversion.targets_of(weights) | {name: [Target(name)] for name in computed}
        self._file = GgufFile({**weights, **computed}, targets, self.type)
        return weights

    @property
    def nbytes(self) -> int:
        return self._file.nbytes

    def write(self, folder: Path) -> None:
        self._file.write(folder / MODEL_FILE, self.description.conversion.architecture, self.description.settings)
        (folder / "Modelfile").write_text(self.description.modelfile, encoding="utf-8", newline="\n")

    def read_back(self) -> StateDict:
        """Return the written weights as the network takes them."""
        return self._file.read_back()

    def loading_code(self) -> str:
        return f"llama-server -m {MODEL_FILE}\nollama create NAME -f Modelfile"

    def caveats(self) -> list[str]:
        found = []
        if left_out := self.family.state_dict_adapter.passed_through():
            found.append(
                f"The file holds only the language model, without a tower or MTP layers: {first_few(left_out)}."
            )
        if wide := self._file.not_in_blocks:
            found.append(f"{self.type} needs rows of a multiple of 32 values, so these are in f16: {first_few(wide)}.")
        return found
