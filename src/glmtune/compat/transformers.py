"""transformers' private names."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

FROM_MODEL_CONFIG_KEY = "_from_model_config"
"""In generation_config.json. With it, transformers may prefer config.json's stop token."""


def import_models_with_one_scan() -> None:
    """Import `transformers.models` from the index that `import transformers` has just built.

    Left alone it reads the source of every model again, which takes over half a second.
    """
    from transformers.utils import import_utils

    define = import_utils.define_import_structure
    # The scan is cached by its argument, and this is the one that transformers gave it.
    with patch.object(import_utils, "define_import_structure", lambda file: define(Path(file).parent)):
        import_module("transformers.models")


def use_own_sentencepiece_schema() -> None:
    """Make transformers convert a tokenizer.model with its own copy of the schema.

    It prefers sentencepiece's, which needs protobuf 7, and SwanLab needs an older one.
    """
    schema = import_module("transformers.utils.sentencepiece_model_pb2_new")
    sys.modules.setdefault("sentencepiece.sentencepiece_model_pb2", schema)


def ignored_checkpoint_keys(model: Any) -> list[str]:
    """Patterns of the stored tensors that the model is known not to use."""
    return list(model._keys_to_ignore_on_load_unexpected or ())


def mark_initialized(weight: Any) -> None:
    """Stop transformers from filling a weight, which takes a millisecond even on the meta device."""
    weight._is_hf_initialized = True


def use_eager_attention(config: Any) -> None:
    config._attn_implementation = "eager"


def float32_patterns(model: Any) -> list[str]:
    """Parts of the names of the weights that transformers keeps in float32, whatever the model's dtype."""
    return list(model._keep_in_fp32_modules_strict or ())


def gated_activation(experts: Any, swiglu: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """What experts compute between their two projections: `swiglu` if it is just that, and otherwise their own."""
    from transformers.integrations import moe

    is_plain = type(experts)._apply_gate is moe._default_apply_gate
    return swiglu if is_plain and type(experts.act_fn).__name__ in ("SiLU", "SiLUActivation") else experts._apply_gate


def checkpoint_renamer(model: Any) -> Callable[[str], tuple[str, Any, str | None]]:
    """Map a stored name to the model's, as `from_pretrained` does, with the converter and its pattern that matched."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    transforms = get_model_conversion_mapping(model)
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    renamings: list[Any] = [each for each in transforms if not isinstance(each, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    names, prefix = dict.fromkeys(model.state_dict(), True), model.base_model_prefix

    def rename(stored: str) -> tuple[str, Any, str | None]:
        name, pattern = rename_source_key(stored, renamings, converters, prefix, names)
        if name not in names and stored in names:
            return stored, None, None
        return name, by_pattern[pattern] if pattern else None, pattern

    return rename


def conversion_steps(converter: Any) -> list[tuple[str, *tuple[int, ...]]]:
    """A converter's operations, each as its class's name and the dimensions that it acts on."""
    return [
        (type(step).__name__, *(getattr(step, key) for key in ("dim", "dim0", "dim1") if hasattr(step, key)))
        for step in converter.operations
    ]


def transposes_only_misfits(converter: Any) -> bool:
    """Whether a transposing converter leaves alone a tensor that has the model's shape already."""
    return bool(converter.operations[0].check_dims)


@contextmanager
def torch_recurrences(blocks: Iterable[Any]) -> Iterator[None]:
    """Make stock recurrent blocks use transformers' own torch code, even where a package of kernels is installed.

    transformers prefers such kernels without checking them, and they multiply float32 tensors in TF32.
    """
    with ExitStack() as stack:
        for source in {sys.modules[type(block).__module__] for block in blocks}:
            for name, present in list(vars(source).items()):
                if callable(present) and re.search("delta_rule|delta_attention|causal_conv1d_(fn|update)", name):
                    function = present
                    if hasattr(present, "forward"):  # The `kernels` package has put the function into a module.
                        function = inspect.getclosurevars(type(present).forward).nonlocals.get("func", present)
                    stack.callback(setattr, source, name, present)
                    setattr(source, name, inspect.unwrap(function))
        yield
