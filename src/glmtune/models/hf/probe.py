"""Check at load time that our forward pass gives transformers' logits: alone, packed, forked and with a cache."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from glmtune.core.batch import Batch
from glmtune.core.errors import InputError, first_line
from glmtune.core.example import Example, causal_example
from glmtune.models.hf.network import CausalNetwork
from glmtune.models.hf.replay import Replay, probed_budget
from glmtune.models.hf.support import Unsupported, declared_window
from glmtune.models.loading.streamed import streamed_matrices
from glmtune.models.network import ROUNDING
from glmtune.ops.attention.cached import CachedAttention
from glmtune.ops.attention.kv_cache import CachePath, KVCache
from glmtune.ops.attention.segments import SegmentAttention
from glmtune.ops.precision import in_float32, without_tf32
from glmtune.weights.quantization.layers import PackedLinear

_LENGTHS = (7, 13)
_LONGEST_PROBED_WINDOW = 128
# These keep the probe within the memory that the plan allows for loading, whatever the vocabulary's size.
_LOGITS_AT_ONCE, _COLUMNS_COMPARED = 2**20, 2048
_ROWS_FOR_A_STREAMED_HEAD = 24
# Tied scores can make a few tokens choose other keys. A wrong indexer makes most of them.
_MOST_OTHER_SELECTIONS = 0.25
_FAILED_PASS = RuntimeError, TypeError, ValueError, AttributeError, IndexError
_ODD_HEAD = "logits that differ from ours, from a head that is more than its output embedding"


@torch.no_grad()
@without_tf32()
def probe(network: CausalNetwork, dtype: torch.dtype, longest: int | None) -> None:
    """Raise if the logits differ, or FloatingPointError if they are not finite. `longest` is the context length."""
    others = {module for layer in network.layers for module in layer.modules()}
    others -= {block.conv1d for block in network.recurrent.values()}
    if any(isinstance(module, nn.Conv1d) for module in others):
        raise Unsupported("convolutions along the sequence, which would run from one example into the next")
    example, other = _examples(network, longest)
    if not _lowest_layers_agree(network, dtype, example, other):
        _compare(network, dtype, example, other)


def _lowest_layers_agree(network: CausalNetwork, dtype: torch.dtype, example: Example, other: Example) -> bool:
    """A shortcut where passes are slow: for a streamed model, whose weights each would read again, and on a CPU.

    Only a first check goes through all the layers, and the rest stop soon after the first layer of the last kind. Only
    the whole probe refuses a model.
    """
    streamed = {matrix.layer for matrix in streamed_matrices(network).values()} - {None}
    # In half precision the rounding of all the layers counts, and sharded layers cannot be left out.
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    finite: list[bool] = []
    if streamed or (network.device.type == "cpu" and dtype == torch.float32 and not has_ranks):
        with suppress(Unsupported, InputError, FloatingPointError, *_FAILED_PASS):
            with network.decoder.register_forward_hook(lambda *call: finite.append(bool(call[2][0].isfinite().all()))):
                windows = {call.layer: call.window for call in network.attention_calls}
            kinds = [(windows.get(index), _kind(layer)) for index, layer in enumerate(network.layers)]
            count = max(map(kinds.index, kinds)) + 2
            is_worth_it = count < (len(streamed) or len(kinds) // 2)
            if all(finite) and is_worth_it and (streamed or _agrees_in_one_pass(network, example, other)):
                with _only_lowest(network, count):
                    _compare(network, dtype, example, other)
                return True
    return False


def _agrees_in_one_pass(network: CausalNetwork, example: Example, other: Example) -> bool:
    """Whether an example that is packed behind a shared prefix gets its stock logits, in float32."""
    replay = Replay(network)
    with replay.holding():
        reference = _stock_logits(network, replay, example, torch.float32)
        return _difference(_forked_logits(network, replay, example, other), reference) <= ROUNDING[torch.float32]


def _kind(layer: nn.Module) -> list[object]:
    """What two layers have in common if they run the same code: their modules' paths, switches and sizes."""
    attributes = [item for module in layer.modules() for item in vars(module).items()]
    switches = (value for _, value in attributes if isinstance(value, bool | str))
    numbers = (value for name, value in attributes if type(value) is int and "layer" not in name)  # Not its index.
    return [*(path for path, _ in layer.named_modules()), *switches, *numbers]


@contextmanager
def _only_lowest(network: CausalNetwork, count: int) -> Iterator[None]:
    lists = (module for module in network.module.modules() if isinstance(module, nn.ModuleList))
    stack = next(each for each in lists if list(each) == list(network.layers))
    del stack[count:]
    try:
        yield
    finally:
        stack.extend(network.layers[count:])


def _compare(network: CausalNetwork, dtype: torch.dtype, example: Example, other: Example) -> None:
    replay = Replay(network)
    with replay.holding():
        _compare_logits(network, replay, dtype, example, other)


def _compare_logits(
    network: CausalNetwork, replay: Replay, dtype: torch.dtype, example: Example, other: Example
) -> None:
    is_half = dtype != torch.float32
    # Stock attention holds its unscaled scores in the model's dtype. They can overflow where our kernels' do not.
    with in_float32(network.device) if is_half else nullcontext():
        reference = _stock_logits(network, replay, example, torch.float32)
    if not reference.isfinite().all():
        raise FloatingPointError
    ours = _our_logits(network, replay, example, other)
    if network.indexers:
        with in_float32(network.device) if is_half else nullcontext():
            _check_selections(network, replay, example)
    fault = _mismatch(ours, reference, dtype)
    # A difference is only rounding if stock code in the same dtype has it too.
    if not fault or (is_half and not _mismatch(ours, _stock_logits(network, replay, example, dtype), dtype)):
        return
    if is_half:
        with in_float32(network.device):
            is_reproduced = not _mismatch(_our_logits(network, replay, example, other), reference, torch.float32)
        if is_reproduced:
            name = str(dtype).removeprefix("torch.")
            raise InputError(
                f"This model is right in float32, but in {name} it has {fault}.",
                "Use --dtype bfloat16 or float32." if dtype == torch.float16 else "Use --dtype float32.",
            )
    raise Unsupported(fault)


def _our_logits(network: CausalNetwork, replay: Replay, example: Example, other: Example) -> dict[str, list[Tensor]]:
    """Return each case's logits. All are of `example` or its prefixes, so one stock pass checks them."""
    start = len(other)
    run = partial(_logits, network, replay)
    try:
        replay.start_pass(slice(2))
        _check_attention_calls(network)
        packed, choices = run([_part(example, slice(start)), example]), replay.own_choices
        beside_other, choices_beside_other = run([other, example]), replay.own_choices
        forked = _forked_logits(network, replay, example, other)
        # Scattered slots, so that the last token takes the kernel of a decoding batch.
        whole = CachePath(KVCache(len(example)), np.roll(np.arange(len(example)), 1))
        alone = run([_part(example, slice(-1))], replace(whole, slots=whole.slots[:-1]))
        decoded = run([_part(example, slice(-1, None))], whole)
    except _FAILED_PASS as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise Unsupported(f"a forward pass that fails on packed examples ({first_line(error)})") from error
    if not all(each.isfinite().all() for each in (packed, beside_other, forked, alone, decoded)):
        raise FloatingPointError
    # The same shapes round the same way, so this is strict in half precision too.
    if not (difference := _difference(beside_other[start:], packed[start:])) <= ROUNDING[torch.float32]:
        raise Unsupported(_describe("when a neighbouring example changes", difference))
    if not all(a[start:].equal(b[start:]) for a, b in zip(choices, choices_beside_other, strict=True)):
        raise Unsupported("a choice of experts or keys that changes when a neighbouring example does")
    return {
        "for one example alone": [alone],
        "for packed examples": [packed[:start], packed[start:]],
        "behind a shared prefix": [forked],
        "when decoding from a cache": [torch.cat([alone, decoded])],
    }


def _forked_logits(network: CausalNetwork, replay: Replay, example: Example, other: Example) -> Tensor:
    """The logits of `example`, when it shares a prefix with a sibling that is packed before it."""
    start, fork = len(other), max(len(other) - 2, 0)  # An odd place, so that it is inside a pool of keys.
    sibling = replace(other, input_ids=np.concatenate([example.input_ids[:fork], other.input_ids[fork:]]))
    logits = _logits(network, replay, [sibling, replace(example, shared=fork)])
    return torch.cat([logits[:fork], logits[start:]])


def _check_selections(network: CausalNetwork, replay: Replay, example: Example) -> None:
    """Compare our indexers with transformers'. The logits cannot, since the replay overrides their choices."""
    _logits(network, replay, [example])
    if replay.selections_differ and torch.cat(replay.selections_differ).float().mean() > _MOST_OTHER_SELECTIONS:
        raise Unsupported("an indexer that chooses other keys than ours")


def _mismatch(ours: dict[str, list[Tensor]], stock: Tensor, dtype: torch.dtype) -> str | None:
    """Describe the first case that differs from `stock` by more than rounding in `dtype`."""
    for case, parts in ours.items():
        difference = _difference(torch.cat(parts), torch.cat([stock[: len(part)] for part in parts]))
        if not difference <= ROUNDING[dtype]:
            return _describe(case, difference)
    return None


def _examples(network: CausalNetwork, longest: int | None) -> list[Example]:
    short, long = _LENGTHS
    window = declared_window(network.config)
    if window and window <= _LONGEST_PROBED_WINDOW:
        long = max(long, window + short)
    long = max([long, *(3 * probed_budget(indexer) for indexer in network.indexers)])
    generator = torch.Generator().manual_seed(0)
    ids = min(network.config.vocab_size, 10_000)  # Low ids are ordinary text.
    lengths = [min(length, longest or length) for length in (long, short)]
    return [causal_example(torch.randint(ids, (n,), generator=generator).tolist(), [False] * n) for n in lengths]


def _check_attention_calls(network: CausalNetwork) -> None:
    calls = network.attention_calls
    attending = [layer for layer in range(len(network.layers)) if layer not in network.recurrent]
    if attending and not calls:
        raise Unsupported("attention that transformers does not let us replace")
    if [call.layer for call in calls] != attending:
        raise Unsupported("layers that do not each attend exactly once")
    # A real window is too long for the logits to show, so check that the right layers ask for it.
    window, asked = declared_window(network.config), [call.window for call in calls]
    if layer_types := getattr(network.config, "layer_types", None):
        agrees = [bool(window) and layer_types[n] == "sliding_attention" for n in attending] == list(map(bool, asked))
    else:
        agrees = bool(window) == any(asked)
    if not agrees:
        raise Unsupported("a sliding window that its layers do not pass to their attention")


def _stock_logits(network: CausalNetwork, replay: Replay, example: Example, dtype: torch.dtype) -> Tensor:
    """Run the stock model. To save memory its head gets only the last position, and ours the rest if they agree."""
    ids = torch.from_numpy(example.input_ids).long().to(network.device)[None]
    head_inputs: list[Tensor] = []

    def keep_last(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        head_inputs.append(inputs[0])
        return inputs[0][..., -1:, :]

    replay.start_pass(slice(None))
    with network.as_stock(), ExitStack() as stack:
        if head := network.module.get_output_embeddings():
            stack.enter_context(head.register_forward_pre_hook(keep_last))
        output = network.module(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0]
    if not head_inputs or not output.isfinite().all():
        return _sample(output).expand(len(example), -1)
    hidden = head_inputs[-1].flatten(0, -2)
    if _difference(network.logits(hidden[-1:]).float(), output.float()) > ROUNDING[dtype]:
        raise Unsupported(_ODD_HEAD)
    return torch.cat([_sampled_logits(network, hidden[:-1]), _sample(output)])


def _logits(network: CausalNetwork, replay: Replay, examples: list[Example], path: CachePath | None = None) -> Tensor:
    batch = Batch.of(examples, network.device)
    replay.start_pass(batch.positions[0])
    attention = CachedAttention(batch.segments, [path], network.device) if path else SegmentAttention(batch.segments)
    return _sampled_logits(network, network.hidden_states(batch, attention))


def _sampled_logits(network: CausalNetwork, hidden: Tensor) -> Tensor:
    is_streamed = isinstance(head := network.head, PackedLinear) and head.matrix.is_streamed  # Each call reads it.
    rows = max(_LOGITS_AT_ONCE // network.config.vocab_size, _ROWS_FOR_A_STREAMED_HEAD if is_streamed else 1)
    return torch.cat([_sample(network.logits(chunk)) for chunk in hidden.split(rows)])


def _sample(logits: Tensor) -> Tensor:
    """Take evenly spaced columns, in float32. A row is NaN if any of its columns is not finite."""
    columns = logits[:, :: -(-logits.shape[1] // _COLUMNS_COMPARED)].float()
    return columns.where(logits.isfinite().all(dim=1, keepdim=True), torch.nan)


def _part(example: Example, span: slice) -> Example:
    return replace(
        example,
        input_ids=example.input_ids[span],
        target_ids=example.target_ids[span],
        positions=example.positions[:, span],
    )


def _difference(ours: Tensor, stock: Tensor) -> float:
    if ours.shape != stock.shape:
        raise Unsupported(_ODD_HEAD)
    return float((ours - stock).square().mean().sqrt() / stock.std().clamp(min=1e-6))


def _describe(case: str, difference: float) -> str:
    return f"logits that differ from ours {case}, by {difference:.2%} of their spread"
