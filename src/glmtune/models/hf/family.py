"""Open, load and save a model that transformers implements."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer
from transformers.utils import logging as library_logging

from glmtune.compat.transformers import use_own_sentencepiece_schema
from glmtune.core.chat.template import Template
from glmtune.core.errors import BadRecord, GlmtuneError, InputError, first_line
from glmtune.core.storage.files import check_not_lfs_pointer, json_text, read_json_object
from glmtune.models.family import Architecture, Family, Layout, StoredTensors, TemplateChoice
from glmtune.models.hf.glm_names import GlmStateDictAdapter
from glmtune.models.hf.network import CausalNetwork
from glmtune.models.hf.probe import probe
from glmtune.models.hf.stored import StoredWeights, TransformersStateDictAdapter
from glmtune.models.hf.support import (
    Unsupported,
    check_config,
    expert_count,
    has_dropout,
    length_limit,
    prefix_obstacle,
)
from glmtune.models.hf.towers import model_class
from glmtune.models.loading.folder import ModelFolder
from glmtune.models.network import Network
from glmtune.tokenization.jinja.renderer import plain_template
from glmtune.tokenization.jinja.template import JinjaTemplate
from glmtune.weights.quantization.releases import read_release, without_quantization

_GENERATION_FILE = "generation_config.json"
_PROCESSOR_FILES = "*processor_config.json"


class TransformersFamily(Family):
    layouts: tuple[Layout, ...] = ("transformers",)
    template_names: tuple[str, ...] = ("tokenizer", "plain")

    def __init__(self, folder: ModelFolder) -> None:
        self.folder = folder
        self.tokenizer_path = folder.tokenizer_file("tokenizer.json")
        self._type = str(folder.config.get("model_type"))
        generation = folder.path / _GENERATION_FILE
        self._generation = read_json_object(generation) if generation.is_file() else {}
        self._processor_files = {path.name: path.read_bytes() for path in folder.path.glob(_PROCESSOR_FILES)}
        release = read_release(folder.config, folder.config_path)
        with self._reading("config.json"):
            config = self._read_config()
            self._text = text = config.get_text_config()
            check_config(text)
            self.architecture = Architecture(
                name=config.model_type,
                layers=text.num_hidden_layers,
                hidden_size=text.hidden_size,
                vocab_size=text.vocab_size,
                stored_dtype=folder.stored_dtype,
                trained_length=getattr(text, "max_position_embeddings", None),
                limit=length_limit(text),
                stored_quantization=release.name if release else None,
                has_dropout=has_dropout(text),
                experts=expert_count(text),
                prefix_obstacle=prefix_obstacle(text),
            )
        is_glm = config.model_type == "glm"
        self._files = files = StoredWeights(folder, config, release)
        self.state_dict_adapter = GlmStateDictAdapter(text, files) if is_glm else TransformersStateDictAdapter(files)
        if config.model_type.startswith("glm"):
            self.template_names += ("glm4",)  # Another name for the tokenizer's.

    def template(self, choice: TemplateChoice) -> Template:
        with self._reading("tokenizer"):
            tokenizer = self._read_tokenizer()
        if choice.source:
            tokenizer.chat_template = choice.source
        name = "tokenizer" if choice.name == "glm4" else choice.name
        if name == "auto":
            name = "tokenizer" if tokenizer.chat_template else "plain"
        if name == "plain":
            tokenizer.chat_template = plain_template(tokenizer)
        elif not tokenizer.chat_template:
            raise InputError(f"{self.folder.path}: the tokenizer has no chat template.", "Use --template plain.")
        try:
            return JinjaTemplate(name, tokenizer, self._declared_stops(tokenizer), choice.today)
        except BadRecord as error:
            remedy = "Set eos_token in tokenizer_config.json." if name == "plain" else "Try --template plain."
            raise InputError(f"{self.folder.path}: {error}.", remedy) from error

    @property
    def has_tokenizer(self) -> bool:
        names = ("tokenizer.json", "tokenizer.model", "vocab.json", "spiece.model")
        return any(self.folder.tokenizer_file(name).is_file() for name in names)

    @property
    def matrix_dtype(self) -> torch.dtype | None:
        return self._files.matrix_dtype

    def build(self, dtype: torch.dtype) -> Network:
        with self._reading("config.json"):
            network = CausalNetwork(self._files.empty_module(dtype))
            network.in_other_dtypes = frozenset(self._files.in_other_dtypes())
            network.packed_in_files = self._files.packed_weights(network)
            return network

    def stored_tensors(self, wanted: Collection[str]) -> Iterable[tuple[Path, StoredTensors]]:
        with self._reading("weights"):
            return self._files.tensors(wanted)

    def unstreamed_bytes(self, wanted: Collection[str]) -> int:
        return self._files.unstreamed_bytes(wanted)

    def verify(self, network: Network, dtype: torch.dtype) -> None:
        assert isinstance(network, CausalNetwork)
        limit = self.architecture.limit
        with self._reading("forward pass"):
            try:
                probe(network, dtype, limit.tokens if limit else None)
            except FloatingPointError as error:
                raise InputError(
                    f"{self.folder.name} gives non-finite logits in {dtype} before any training.",
                    "Try --dtype bfloat16 or float32. If that fails too, its weights are damaged.",
                ) from error

    def save_settings(self, network: Network, template: Template, folder: Path) -> None:
        assert isinstance(network, CausalNetwork) and isinstance(template, JinjaTemplate)
        with _quiet():
            network.module.config.save_pretrained(folder)
            template.tokenizer.save_pretrained(folder)
        # After `freeze`, transformers would name the frozen weights' dtype, and round the trained ones to it.
        saved = {"dtype": "float32", "architectures": [type(network.module).__name__]}
        config: dict[str, Any] = read_json_object(folder / "config.json") | saved
        if isinstance(config.get("text_config"), dict):
            config["text_config"]["dtype"] = "float32"
            towers = type(network.module.config).sub_configs.keys() - {"text_config"}
            config |= {key: value for key, value in self.folder.config.items() if key in towers}
        (folder / "config.json").write_text(json_text(config), encoding="utf-8")
        for name, content in self._processor_files.items():
            (folder / name).write_bytes(content)
        # Other tools must stop where training taught the model to.
        generation = self._generation | {"eos_token_id": sorted(template.stop_ids)}
        (folder / _GENERATION_FILE).write_text(json_text(generation), encoding="utf-8")

    def save_like(self, base: Family) -> None:
        super().save_like(base)
        self.state_dict_adapter = base.state_dict_adapter
        self._files.pass_nothing()

    def save_for_transformers(self, network: Network, template: Template, folder: Path) -> dict[str, Any]:
        self.save_settings(network, template, folder)
        config = read_json_object(folder / "config.json")
        if config.get("model_type") != self._type:
            return config
        # The base's own keys, so that any version of transformers that reads the base reads this alike.
        return without_quantization(self.folder.config) | {"architectures": config["architectures"]}

    def _read_config(self) -> Any:
        path = self.folder.config_path
        if self._type not in CONFIG_MAPPING:
            raise InputError(
                f"{path}: model_type {self._type} is not a causal model that transformers implements.",
                "glmtune runs no code from a model folder. Upgrade transformers, or use a converted copy of the model.",
            )
        if model_class(CONFIG_MAPPING[self._type]) is None:
            raise InputError(
                f"{path}: model_type {self._type} is not a causal model: it does not continue a text.",
                "Choose a decoder-only language model, with or without a vision tower.",
            )
        config = AutoConfig.from_pretrained(self.folder.path, trust_remote_code=False)
        for each in (
            config,
            config.get_text_config(),
        ):  # The network has plain layers, and is saved with plain weights.
            vars(each).pop("quantization_config", None)
        return config

    def _read_tokenizer(self) -> Any:
        path = self.tokenizer_path
        if path.is_file():
            check_not_lfs_pointer(path)
        else:
            use_own_sentencepiece_schema()
        tokenizer = AutoTokenizer.from_pretrained(path.parent, trust_remote_code=False)
        # Without its files, transformers builds a tokenizer that has only special tokens.
        if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise InputError(
                f"{path} is missing, and the folder has no other tokenizer.", "Copy the model's tokenizer."
            )
        return tokenizer

    def _declared_stops(self, tokenizer: Any) -> set[int]:
        declared = self._generation.get("eos_token_id")
        if declared is None:
            declared = getattr(self._text, "eos_token_id", None)
        ids = [*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id]
        # A config's default can name an ordinary token of this tokenizer.
        return {token for token in ids if token in tokenizer.added_tokens_decoder}

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        try:
            with _quiet():
                yield
        except Unsupported as error:
            raise InputError(
                f"{self.folder.name}: glmtune cannot reproduce this {self._type} model. It has {error}.",
                "Choose a model without that, such as GLM, Qwen3.5, DeepSeek-V3, gpt-oss, Gemma, Llama or Mistral.",
            ) from error
        except (GlmtuneError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # transformers has no common type for a folder that it cannot read.
            raise InputError(
                f"{self.folder.path}: transformers failed on its {part}: {first_line(error)}",
                "Check that the folder is complete. --debug shows the traceback.",
            ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence transformers' log and progress bars. glmtune reports what matters in them."""
    verbosity, bars = library_logging.get_verbosity(), library_logging.is_progress_bar_enabled()
    library_logging.set_verbosity_error()
    library_logging.disable_progress_bar()
    try:
        yield
    finally:
        library_logging.set_verbosity(verbosity)
        if bars:
            library_logging.enable_progress_bar()
