"""Resolve `--trainable-tokens` from the names given, or from the data's untrained control tokens."""

import logging
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from glmtune.builders.setup import ModelSetup, Setup
from glmtune.core.chat.template import Template
from glmtune.core.config.options import TrainOptions
from glmtune.core.config.options.fields import NO_TOKENS
from glmtune.core.errors import InputError, first_few, nearest
from glmtune.core.example import NO_TARGET, Example
from glmtune.data.dataset import Dataset, Samples
from glmtune.data.store.cache import cached
from glmtune.models.control_tokens import TokenLayers, control_tokens, untrained_rows

log = logging.getLogger(__name__)

_SAMPLES_SCANNED = 256
_MIN_CACHED_EXAMPLES = 10_000
_NAMES_SHOWN = 8
_HARM = "The model cannot learn to read or write such a token, so its replies may never stop."


def given_tokens(options: TrainOptions, setup: ModelSetup) -> list[Any]:
    """Resolve the option's names to ids, and add those that `--adapter` trains."""
    given, kept = options.trainable_tokens, _adapter_tokens(setup)
    if options.method != "lora" or not given:
        return given
    if given == NO_TOKENS:
        if setup.adapter and kept:
            raise InputError(
                f"--trainable-tokens is none, but the adapter {setup.adapter.folder} trains {first_few(sorted(kept))}.",
                "Leave --trainable-tokens out to go on training it, or leave --adapter out to start a new one.",
            )
        return given
    ids = {token for token in given if isinstance(token, int)}
    if names := [token for token in given if isinstance(token, str)]:
        template = (setup if isinstance(setup, Setup) else Setup(options, model=setup)).template
        ids |= {_id_of(name, template) for name in names}
    size = setup.family.architecture.vocab_size
    if outside := sorted(token for token in ids if not 0 <= token < size):
        raise InputError(
            f"--trainable-tokens {first_few(outside)}: the ids of {setup.family.folder.name} run from 0 to {size - 1}.",
            "Give one of those, or a token's name.",
        )
    return sorted(ids | kept)


def resolve_trainable_tokens(
    options: TrainOptions, setup: Setup, data: Dataset, stored: dict[str, Any] | None = None
) -> TrainOptions:
    """Return `options` with the final token ids. `stored` holds a resumed run's options."""
    tokens = options.trainable_tokens
    before = stored.get("trainable_tokens", []) if stored else None
    if not tokens and options.method != "full":
        untrained = _untrained_tokens(options, setup, data)
        found = f"{setup.family.folder.name} has untrained rows for {first_few(untrained.values(), _NAMES_SHOWN)}"
        if untrained and options.method != "lora":
            remedy = "Use --method lora, which trains them, or --method full."
            log.warning("%s, and --method %s leaves them so. %s %s", found, options.method, _HARM, remedy)
            untrained = {}
        elif untrained and before == []:
            remedy = "A new run trains them: choose another --output, or pass --overwrite."
            log.warning("%s. This run began without training them, and goes on so. %s %s", found, _HARM, remedy)
            untrained = {}
        elif untrained:
            remedy = "--trainable-tokens none leaves them as they are."
            log.warning("%s, which the data uses. Those rows are trained and saved with the adapter. %s", found, remedy)
        tokens = sorted({*untrained, *_adapter_tokens(setup)})
    if tokens in ([], NO_TOKENS) and before in ([], NO_TOKENS):  # Either way, it is the same recipe.
        tokens = before
    return options.model_copy(update={"trainable_tokens": tokens})


def _id_of(name: str, template: Template) -> int:
    controls = {known: token for token, known in control_tokens(template).items()}
    if name in controls:
        return controls[name]
    [ids] = template.encode_texts([name])
    if len(ids) == 1 and template.decode(ids).strip() == name:
        return ids[0]
    match = nearest(name, controls)
    raise InputError(
        f"--trainable-tokens {name}: the tokenizer has no such token.",
        f"Did you mean {match}?" if match else f"Give an id, or a name such as {first_few(controls.keys())}.",
    )


def _adapter_tokens(setup: ModelSetup) -> set[int]:
    return {token for ids in setup.adapter.token_ids.values() for token in ids} if setup.adapter else set()


def _untrained_tokens(options: TrainOptions, setup: Setup, data: Dataset) -> dict[int, str]:
    """Find the data's control tokens with untrained rows, if the loss depends on a frozen one.

    Healthy models have such rows too: in the head for a token that is only ever read, and the other way round.
    """
    controls = control_tokens(setup.template)
    read, written = (set(tokens) - _adapter_tokens(setup) for tokens in _tokens_used(options, data, controls))
    if not read | written:
        return {}
    layers = TokenLayers.of(setup.family.build(torch.float32))
    if setup.adapter and any(map(setup.adapter.changes_whole, layers.shapes)):
        return {}
    if any(path.endswith(tuple(options.modules_to_save)) for path in layers.shapes) and options.method == "lora":
        return {}
    untrained = untrained_rows(setup.family, layers, read | written, controls)
    in_embedding, in_head = untrained[layers.embedding], untrained[layers.head]
    if options.method == "freeze" and not layers.is_tied:
        in_head = set()
    if not (in_embedding & read or in_head & written):
        return {}
    return {token: controls[token] for token in sorted(in_embedding | in_head)}


def _tokens_used(options: TrainOptions, data: Dataset, controls: Collection[int]) -> Sequence[list[int]]:
    """Return the control tokens that precede a target, and those that are targets."""
    examples = data.examples
    if isinstance(examples, Samples):
        return _scan(examples[:_SAMPLES_SCANNED], controls)
    if len(examples) < _MIN_CACHED_EXAMPLES:
        return _scan(examples, controls)
    mixing = [options.data_weights, options.seed] if options.data_weights else None
    settings = ["control tokens", data.fingerprint(), mixing, sorted(controls)]
    return cached(settings, [], lambda _: {"used": _scan(examples, controls)}).info["used"]


def _scan(examples: Iterable[Example], controls: Collection[int]) -> list[list[int]]:
    # The last slot absorbs all higher ids.
    read, written = np.zeros((2, max(controls, default=0) + 2), dtype=bool)
    for example in examples:
        places = np.flatnonzero(example.target_ids != NO_TARGET)
        if len(places):
            read.put(example.input_ids[: places[-1] + 1], True, mode="clip")
            written.put(example.target_ids[places], True, mode="clip")
    return [[token for token in sorted(controls) if seen[token]] for seen in (read, written)]
