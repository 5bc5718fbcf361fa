"""Build a transformers model without its weights, find each of them in the files, and save them in the same form."""

import copy
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.core_model_loading import revert_weight_conversion

from glmtune.compat.transformers import checkpoint_renamer, ignored_checkpoint_keys, mark_initialized
from glmtune.core.errors import InputError, first_few
from glmtune.models.family import StoredTensors
from glmtune.models.hf.layout import Blueprint, FileLayout
from glmtune.models.hf.towers import is_inside, language_model, model_class, remove_towers
from glmtune.models.loading.folder import ModelFolder
from glmtune.models.network import Mixture, Network
from glmtune.models.state_dict_adapter import PeftLora, StateDict, StateDictAdapter
from glmtune.weights.files import SAME_MODEL, can_be_mapped, read_tensors
from glmtune.weights.mapped import release_pages, row_tiles
from glmtune.weights.quantization.releases import Release
from glmtune.weights.quantization.small_floats import SmallFloats
from glmtune.weights.quantization.tensor import QuantizedTensor, stored_codec
from glmtune.weights.writing import DeferredTensor

log = logging.getLogger(__name__)

_PREDICTION_LAYER_KEYS = ("num_nextn_predict_layers", "num_mtp_layers")


class StoredWeights:
    """A model's weight files, which are streamed. Only a conversion that `FileLayout` lacks is left to transformers."""

    def __init__(self, folder: ModelFolder, config: Any, release: Release | None) -> None:
        """Each pair of values and scales in a quantized `release` is seen as one float tensor."""
        self._folder, self._config, self._release = folder, config, release
        self._joined_outline: dict[str, Tensor] = {}
        self._blueprint: Blueprint | None = None
        self._passed: dict[str, Tensor] | None = None

    def empty_module(self, dtype: torch.dtype) -> Any:
        """The model without its towers, and with its weights on the meta device."""
        module = self._build(dtype)
        if self._tied_weights_differ():  # transformers then unties them too.
            self._config.tie_word_embeddings = self._config.get_text_config().tie_word_embeddings = False
            module = self._build(dtype)
        return module

    @property
    def blueprint(self) -> Blueprint:
        if self._blueprint is None:
            self.empty_module(torch.float32)
        assert self._blueprint
        return self._blueprint

    @property
    def towers(self) -> Collection[str]:
        """The paths of the modules for images or sound, which the network is without."""
        return () if self._config.get_text_config() is self._config else self.blueprint.towers

    @cached_property
    def layout(self) -> FileLayout:
        return FileLayout(self.blueprint, self._outline or self._read()[0], self._folder.path)

    @property
    def matrix_dtype(self) -> torch.dtype | None:
        """The dtype of most of the stored matrices' values, or config.json's until they are downloaded."""
        if not self._folder.has_weights_here:
            return self._folder.stored_dtype
        sizes: Counter[torch.dtype] = Counter()
        for tensor in self._matrices.values():
            if not isinstance(tensor, QuantizedTensor):
                sizes[tensor.dtype] += tensor.shape.numel()
        return max(sizes, key=sizes.__getitem__, default=None)

    def in_other_dtypes(self) -> set[str]:
        """The network's names for the matrices that are not stored in `matrix_dtype`, such as float32 routers."""
        usual = self.matrix_dtype
        if not (others := {name for name, tensor in self._matrices.items() if tensor.dtype != usual}):
            return set()
        return {own for own, source in self.layout.sources.items() if not others.isdisjoint(source.parts)}

    def packed_weights(self, network: Network) -> dict[str, SmallFloats]:
        """The format of each weight that can stay as the release stores it, by config.json until it is downloaded."""
        if not (release := self._release):
            return {}
        linear = [path for path in network.linear_layers() if isinstance(network.module.get_submodule(path), nn.Linear)]
        owners: dict[str, Mixture | None] = {f"{path}.weight": None for path in linear}
        owners |= {f"{mixture.path}.{name}": mixture for mixture in network.mixtures for name in mixture.shapes}
        if not self._folder.has_weights_here:
            asked = (name for name, mixture in owners.items() if release.quantizes(name, mixture is not None))
            return dict.fromkeys(asked, release.codec)
        stored, packed = self._outline or self._read()[0], {}
        for name, mixture in owners.items():
            if source := self.layout.sources.get(name):
                is_swapped = source.is_transposed != bool(mixture and mixture.transposed)
                codecs = {stored_codec(stored[part].mT if is_swapped else stored[part]) for part in source.parts}
                if len(codecs) == 1 and (codec := codecs.pop()):
                    packed[name] = codec
        return packed

    def tensors(self, wanted: Collection[str]) -> list[tuple[Path, StoredTensors]]:
        stored, paths = self._read()
        layout = self.layout
        if self._passed is None:
            self._keep_passed(stored)
            if layout.unused:
                unused = first_few(layout.unused)
                log.warning("%s has weights that its config.json does not use: %s.", self._folder.name, unused)
        if self._release and not self._can_stream(wanted):
            raise InputError(
                f"{self._folder.name} is in {self._release.name}, and its tensors are arranged in a way that only "
                "transformers' own loader reads.",
                "Use its full-precision version, with --quantize to save memory.",
            )
        if not self._can_stream(wanted):
            return [(self._folder.path, self._through_transformers(wanted))]
        by_file = defaultdict(list)
        for name, source in layout.sources.items():
            if name in wanted:
                by_file[paths[next(iter(source.parts))]].append((name, source.read(stored)))
        return [(path, by_file[path]) for path in sorted(by_file)]

    def unstreamed_bytes(self, wanted: Collection[str]) -> int:
        if not self._folder.has_weights_here:
            return 0
        if self._folder.outline is None:
            return sum(path.stat().st_size for path in self._folder.weight_files if not can_be_mapped(path))
        return 0 if self._can_stream(wanted) else self._weights * (self.matrix_dtype or torch.float32).itemsize

    def passed_through(self, dtype: torch.dtype) -> StateDict:
        """The stored tensors that are not the network's, but that a saved model must have too.

        Quantized ones are given in `dtype`, since a saved model's config.json names no quantization.
        """
        passed = self._keep_passed(self._read()[0]) if self._passed is None else self._passed
        dtypes = {name: dtype if isinstance(each, QuantizedTensor) else each.dtype for name, each in passed.items()}
        return {name: replace(DeferredTensor.of_mapped(each), dtype=dtypes[name]) for name, each in passed.items()}

    def pass_nothing(self) -> None:
        """Keep no file mapped after loading, since the saved model will take its towers from elsewhere."""
        self._passed = {}

    def _keep_passed(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        # They stay mapped, so they can still be saved if their file has been removed, as an old checkpoint's is.
        self._passed = {name: stored[name] for name in self.layout.passed}
        return self._passed

    @property
    def _outline(self) -> dict[str, Tensor]:
        """The stored tensors on the meta device. Empty unless the files are local and can be memory-mapped."""
        if not self._joined_outline:
            self._joined_outline = self._joined(self._folder.outline or {})
        return self._joined_outline

    def _joined(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._release.joined(stored) if self._release else stored

    @property
    def _matrices(self) -> dict[str, Tensor]:
        return {name: each for name, each in self._outline.items() if each.ndim >= 2 and each.dtype.is_floating_point}

    def _read(self) -> tuple[dict[str, Tensor], dict[str, Path]]:
        """Memory-map every stored tensor, and say which file has each."""
        stored: dict[str, Tensor] = {}
        paths: dict[str, Path] = {}
        for path in self._folder.weight_files:
            for name, tensor in read_tensors([path]):
                if name in stored:
                    raise InputError(f"{path} has {name}, which {paths[name].name} has too.", SAME_MODEL)
                stored[name], paths[name] = tensor.detach() if tensor.requires_grad else tensor, path
        joined = self._joined(stored)
        return joined, dict.fromkeys(joined, self._folder.path) | paths

    def _can_stream(self, wanted: Collection[str]) -> bool:
        return not self.layout.needs_transformers or all(name in self.layout.sources for name in wanted)

    def _build(self, dtype: torch.dtype) -> Any:
        with _weights_on_meta():
            # Never an attention kernel that the folder names.
            module: Any = model_class(type(self._config)).from_config(
                copy.deepcopy(self._config),
                dtype=dtype,
                attn_implementation="eager",
                experts_implementation="eager",
                trust_remote_code=False,
            )
        rename, text = checkpoint_renamer(module), self._config.get_text_config()
        towers, decoder = remove_towers(module), language_model(module)
        first: dict[Tensor, str] = {}
        pairs = [(name, first.setdefault(w, name)) for name, w in module.named_parameters(remove_duplicate=False)]
        self._weights = sum(weight.numel() for weight in first)
        self._blueprint = Blueprint(
            shapes={name: tensor.shape for name, tensor in module.state_dict(keep_vars=True).items()},
            aliases={name: original for name, original in pairs if name != original},
            decoder=next(path for path, each in module.named_modules() if each is decoder),
            towers=towers,
            ignored=ignored_checkpoint_keys(module),
            layers=text.num_hidden_layers,
            prediction_layers=max(getattr(text, key, None) or 0 for key in _PREDICTION_LAYER_KEYS),
            rename=rename,
        )
        return module

    def _tied_weights_differ(self) -> bool:
        blueprint, outline = self.blueprint, self._outline
        for pair in blueprint.aliases.items():
            like = (name for name, tensor in outline.items() if tensor.shape == blueprint.shapes[pair[0]])
            names = {name for name in like if blueprint.rename(name)[0] in pair}
            if len(names) == 2:
                one, other, *_ = (tensor for name, tensor in self._read()[0].items() if name in names)
                if not all(_equal_rows(one, other, rows) for rows in row_tiles(one)):
                    return True
        return False

    def _through_transformers(self, wanted: Collection[str]) -> StoredTensors:
        loaded: Any = model_class(type(self._config)).from_pretrained(
            self._folder.path,
            dtype=torch.float32 if self.in_other_dtypes() else self.matrix_dtype or torch.float32,
            attn_implementation="eager",
            use_safetensors=self._folder.weight_files[0].suffix == ".safetensors",
            weights_only=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # Reported below, by name.
        )
        module, found = loaded
        # transformers would fill these with random numbers.
        faulty = (*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"]))
        if wrong := sorted(name for name in faulty if name in wanted):
            raise InputError(
                f"{self._folder.path}: the weights lack {first_few(wrong)}, or have another shape for them.", SAME_MODEL
            )
        return ((name, tensor) for name, tensor in module.state_dict().items() if name in wanted)


class TransformersStateDictAdapter(StateDictAdapter):
    """Saves a model as its base is stored, with the base's towers and multi-token-prediction layers."""

    def __init__(self, files: StoredWeights | None = None) -> None:
        """`files` is None for a model that was published for other code than transformers'."""
        self._files = files

    def to_files(self, network: Network, tensors: StateDict) -> StateDict:
        if self._files is None:
            return tensors
        sources = self._files.layout.sources
        stored: dict[str, DeferredTensor] = {}
        for name, tensor in tensors.items():
            if name in sources:
                stored |= sources[name].to_files(tensor)
        others = {name: tensor for name, tensor in tensors.items() if name not in sources}
        usual = max(tensors.values(), key=lambda tensor: tensor.nbytes).dtype
        return {**stored, **_as_transformers_saves(network, others), **self._files.passed_through(usual)}

    def passed_through(self) -> list[str]:
        return list(self._files.layout.passed) if self._files else []

    def lora_from_files(self, config: dict[str, Any], tensors: dict[str, Tensor]) -> PeftLora:
        """Leave out what another tool's adapter has for a tower, which no text reaches."""
        if not self._files or not self._towers:
            return config, tensors
        config, tensors = self._under_the_wrapper(config, tensors, self._files.blueprint.decoder)
        towers = [self.lora_prefix + path for path in self._towers]
        outside = {name for name in tensors if is_inside(name, towers)}
        if trained := sorted(name for name in outside if ".lora_A." not in name and tensors[name].any()):
            log.warning(
                "The adapter also changes the vision or audio tower (%s). glmtune leaves that part out: "
                "it has no effect on text, and what glmtune saves or exports will not have it.",
                first_few(trained, 1),
            )
        return config, {name: tensor for name, tensor in tensors.items() if name not in outside}

    def _under_the_wrapper(self, config: dict[str, Any], tensors: dict[str, Tensor], decoder: str) -> PeftLora:
        """Translate an adapter of the text-only class that AutoModelForCausalLM gives for types such as Qwen3.5."""
        if decoder == "model" or not any(name.startswith(f"{self.lora_prefix}model.layers.") for name in tensors):
            return config, tensors
        start = re.compile(rf"^((?:{re.escape(self.lora_prefix)})?+)model\.")
        tensors = {start.sub(rf"\1{decoder}.", name): tensor for name, tensor in tensors.items()}
        lists = (key for key in ("target_modules", "target_parameters") if isinstance(config.get(key), list))
        return config | {key: [start.sub(f"{decoder}.", str(path)) for path in config[key]] for key in lists}, tensors

    def lora_exclusions(self, excluded: Collection[str] | None) -> Collection[str] | None:
        if not self._towers:
            return excluded
        towers = rf"({'|'.join(map(re.escape, self._towers))})\..*"
        if isinstance(excluded, str):
            return excluded if towers in excluded else f"{towers}|{excluded}"
        return "|".join([towers, *(rf"(.*\.)?{re.escape(name)}" for name in sorted(excluded or ()))])

    @property
    def _towers(self) -> Collection[str]:
        return self._files.towers if self._files else ()


def _as_transformers_saves(network: Network, tensors: StateDict) -> StateDict:
    """Name tensors that the base does not store, such as a head that is no longer tied, if a renaming does it."""
    if not tensors:
        return {}
    blanks = {name: torch.empty(tuple(tensor.shape), device="meta") for name, tensor in tensors.items()}
    by_blank = {id(blank): tensors[name] for name, blank in blanks.items()}
    stored = revert_weight_conversion(network.module, blanks)  # type: ignore[arg-type]
    if {id(blank) for blank in stored.values()} != by_blank.keys():
        return tensors
    return {name: by_blank[id(blank)] for name, blank in stored.items()}


def _equal_rows(one: Tensor, other: Tensor, rows: slice) -> bool:
    equal = torch.equal(one[rows].float(), other[rows].float())
    release_pages(other)
    return equal


@contextmanager
def _weights_on_meta() -> Iterator[None]:
    """Create parameters on the meta device. Buffers stay real, since many are computed and no file has them."""

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        empty: Any = weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)
        mark_initialized(empty)
        return empty

    with nn.modules.module.register_module_parameter_registration_hook(to_meta), _LargeTensorsOnMeta():
        yield


class _LargeTensorsOnMeta(TorchFunctionMode):
    """A weight is allocated before it is registered, and a stack of experts can be larger than the host's memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.empty and (blank := func(*args, **(kwargs or {}) | {"device": "meta"})).numel() > 2**24:
            return blank
        filled = (kwargs or {}).get("tensor") if getattr(func, "__module__", None) == nn.init.__name__ else None
        if filled is not None and filled.is_meta:  # Filling it would do nothing, slowly.
            return filled
        return func(*args, **(kwargs or {}))
