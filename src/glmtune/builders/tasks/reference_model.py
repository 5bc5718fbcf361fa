"""Find the reference that a model is compared with under DPO and KTO."""

import copy
import logging
from pathlib import Path

from glmtune.builders.setup import ModelSetup, Setup
from glmtune.core.config.options import EvalOptions, TrainOptions
from glmtune.core.errors import InputError, first_line
from glmtune.methods.adapter import read_adapter

log = logging.getLogger(__name__)


def reference_setup(setup: Setup, options: TrainOptions | EvalOptions) -> Setup:
    """`--reference`, or else what the scored model's training started from, with the scored model's template."""
    reference, trained = copy.copy(setup), setup.adapter.manifest if setup.adapter else setup.family.folder.manifest
    name = options.reference or (trained.reference if trained else None)
    is_model = name and not (Path(name).is_dir() and not (Path(name) / "config.json").is_file())
    name = name or (trained.start_adapter if trained else None)
    # A merged export holds the quantized base's values, so its reference must have them too.
    is_export = trained and not setup.adapter and isinstance(options, EvalOptions) and not options.reference
    stored = {"quantize": trained.base_quantization} if trained and is_export and trained.base_quantization else {}
    try:
        adapter = read_adapter(name) if name and not is_model else None
        if is_model:
            if name != setup.family.folder.name:  # The model itself keeps its revision.
                _open_model(reference, options, model=name, revision=None, **stored)
        # A whole model is tuned already, so an adapter of the model that it began with goes on that one.
        elif trained and not setup.adapter and (not adapter or adapter.base_model == trained.base_model):
            name = name or trained.base_model
            base = {"tokenizer": trained.base_tokenizer, "num_attention_heads": trained.base_attention_heads}
            _open_model(reference, options, model=trained.base_model, revision=trained.base_revision, **base | stored)
        elif not (setup.adapter or adapter):
            log.warning(
                "The model is its own reference, so every margin is 0. Give its --adapter or a --reference, or read "
                "likelihood_accuracy, which needs no reference."
            )
        reference.adapter = adapter.for_family(reference.family) if adapter else None
    except InputError as error:
        raise InputError(
            f"The reference, {name}, cannot be used. {first_line(error)}",
            "As --reference, give a model with the same tokenizer, or the folder of an adapter of this model.",
        ) from error
    return reference


def _open_model(reference: Setup, options: TrainOptions | EvalOptions, **changes: object) -> None:
    opened = ModelSetup(options.model_copy(update={"adapter": None, **changes}))
    if (size := opened.family.architecture.vocab_size) != (wanted := reference.family.architecture.vocab_size):
        raise InputError(f"It has {size} tokens, and the scored model {wanted}.")
    reference.family, reference.quantization = opened.family, opened.quantization
