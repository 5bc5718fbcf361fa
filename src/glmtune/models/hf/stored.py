"""Build a transformers model without its weights, and find each of them in the files."""

import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from glmtune.compat.transformers import ignored_checkpoint_keys, mark_initialized
from glmtune.core.errors import InputError, first_few
from glmtune.models.loading.folder import ModelFolder
from glmtune.models.network import Network
from glmtune.models.state_dict_adapter import StateDict, StateDictAdapter
from glmtune.weights.files import NamedTensors, read_tensors
from glmtune.weights.mapped import release_pages, row_tiles

log = logging.getLogger(__name__)

# Old checkpoints hold these, and every model now computes them.
_COMPUTED = (r"inv_freq$", r"position_ids$", r"\.attn\.(masked_)?bias$")


class TransformersStateDictAdapter(StateDictAdapter):
    def to_files(self, network: Network, tensors: StateDict) -> StateDict:
        """Use the names that transformers would save, if that takes only a renaming."""
        blanks = {name: torch.empty(tuple(tensor.shape), device="meta") for name, tensor in tensors.items()}
        by_blank = {id(blank): tensors[name] for name, blank in blanks.items()}
        stored = revert_weight_conversion(network.module, blanks)  # type: ignore[arg-type]
        if {id(blank) for blank in stored.values()} != by_blank.keys():
            return tensors
        return {name: by_blank[id(blank)] for name, blank in stored.items()}


class StoredWeights:
    """A model's weight files. They are streamed if their names are known, and otherwise loaded by transformers."""

    def __init__(self, folder: ModelFolder, config: Any, dtype: torch.dtype, adapter: StateDictAdapter) -> None:
        self._folder, self._config, self._dtype, self._adapter = folder, config, dtype, adapter

    def empty_module(self) -> Any:
        module = self._build()
        if self._tied_weights_differ():  # transformers then unties them too.
            self._config.tie_word_embeddings = self._config.get_text_config().tie_word_embeddings = False
            module = self._build()
        return module

    def tensors(self, wanted: Collection[str]) -> list[tuple[Path, NamedTensors]]:
        paths = self._folder.weight_files
        names = self._network_names(wanted)
        if names is None:
            return [(self._folder.path, self._through_transformers(paths))]
        known = (*self._aliases, *wanted)
        unused = [name for name in names.values() if name not in known]
        self._warn_of_unused([name for name in unused if not any(re.search(each, name) for each in self._ignored)])

        def stream(path: Path) -> NamedTensors:
            tensors = self._adapter.from_files(dict(read_tensors([path])))
            yield from ((names[name], tensor) for name, tensor in tensors if names[name] in wanted)

        return [(path, stream(path)) for path in paths]

    def unstreamed_bytes(self, wanted: Collection[str]) -> int:
        if not self._folder.has_weights_here or self._network_names(wanted) is not None:
            return 0
        return self._weights * (self._folder.matrix_dtype or torch.float32).itemsize + self._folder.unmapped_bytes

    def _build(self) -> Any:
        with _weights_on_meta():
            # Never an attention kernel that the folder names.
            module: Any = AutoModelForCausalLM.from_config(
                self._config,
                dtype=self._dtype,
                attn_implementation="eager",
                experts_implementation="eager",
                trust_remote_code=False,
            )
        first: dict[Tensor, str] = {}
        pairs = [(name, first.setdefault(w, name)) for name, w in module.named_parameters(remove_duplicate=False)]
        self._aliases = {name: original for name, original in pairs if name != original}
        self._prefix = f"{module.base_model_prefix}."
        self._ignored = (*_COMPUTED, *ignored_checkpoint_keys(module))
        self._weights = sum(weight.numel() for weight in first)
        return module

    def _network_names(self, wanted: Collection[str]) -> dict[str, str] | None:
        """Map stored names to the network's, adding the prefix that a base model's checkpoint lacks."""
        for prefix in ("", self._prefix):
            names = {name: prefix + name for name, _ in self._adapter.from_files(self._folder.outline or {})}
            if set(wanted) <= set(names.values()):
                return names
        return None

    def _tied_weights_differ(self) -> bool:
        outline = self._folder.outline or {}
        for pair in self._aliases.items():
            if set(pair) <= outline.keys():
                one, other = (tensor for name, tensor in read_tensors(self._folder.weight_files) if name in pair)
                if one.shape != other.shape or not all(_equal_rows(one, other, rows) for rows in row_tiles(one)):
                    return True
        return False

    def _through_transformers(self, paths: list[Path]) -> Iterator[tuple[str, Tensor]]:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            self._folder.path,
            dtype=self._folder.matrix_dtype or torch.float32,
            attn_implementation="eager",
            use_safetensors=paths[0].suffix == ".safetensors",
            weights_only=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # Reported below, by name.
        )
        module, found = loaded
        # transformers would fill these with random numbers.
        if wrong := sorted([*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])]):
            raise InputError(
                f"{self._folder.path}: the weights lack {first_few(wrong)}, or have another shape for them.",
                "config.json and the weight files must come from the same model.",
            )
        self._warn_of_unused(found["unexpected_keys"])
        stored = module.state_dict()
        return (
            (name, stored[name]) for name, _ in (*module.named_parameters(), *module.named_buffers()) if name in stored
        )

    def _warn_of_unused(self, names: Collection[str]) -> None:
        if names:
            log.warning(
                "%s has weights that its config.json does not use: %s.", self._folder.name, first_few(sorted(names))
            )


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

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield
