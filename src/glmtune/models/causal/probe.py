"""Check, on the loaded weights, that our path gives the model's stock logits: alone, packed and cached."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from glmtune.core.batch import Batch
from glmtune.core.errors import first_line
from glmtune.core.example import Example, causal_example
from glmtune.models.base import ROUNDING
from glmtune.models.causal.network import CausalNetwork
from glmtune.models.causal.support import Unsupported, declared_window
from glmtune.ops.attention import Cache, SegmentAttention

_LENGTHS = (7, 13)
_LONGEST_PROBED_WINDOW = 128


@torch.no_grad()
def probe(network: CausalNetwork, dtype: torch.dtype, longest: int | None) -> None:
    """`longest` is the model's own limit on length."""
    if any(isinstance(module, nn.Conv1d) for layer in network.layers for module in layer.modules()):
        raise Unsupported("convolutions along the sequence, which would run from one example into the next")
    second, other = _examples(network, longest)
    # Each pass reads every weight. One stock pass serves both examples, as the first is the start of the second.
    first = _part(second, slice(len(other)))
    with network.as_stock():
        stock = _stock_logits(network, second)
    if not stock.isfinite().all():
        raise FloatingPointError
    try:
        _check_attention_calls(network)
        packed = _logits(network, [first, second])
        beside_other = _logits(network, [other, second])
        cache: dict[int, Cache] = {0: {}}
        alone, decoded = (_logits(network, [_part(second, span)], cache) for span in (slice(-1), slice(-1, None)))
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise Unsupported(f"a forward pass that fails on packed examples ({first_line(error)})") from error

    start = len(first)
    _compare(alone, stock[:-1], dtype, "for one example alone")
    _compare(packed, torch.cat([stock[:start], stock]), dtype, "for packed examples")
    _compare(torch.cat([alone, decoded]), stock, dtype, "when decoding from a cache")
    # The same shapes round the same way, so this is strict in half precision too.
    _compare(beside_other[start:], packed[start:], torch.float32, "when a neighbouring example changes")


def _examples(network: CausalNetwork, longest: int | None) -> list[Example]:
    short, long = _LENGTHS
    window = declared_window(network.config)
    if window and window <= _LONGEST_PROBED_WINDOW:
        long = max(long, window + short)
    generator = torch.Generator().manual_seed(0)
    ids = min(network.config.vocab_size, 10_000)  # Low ids are ordinary text.
    lengths = [min(length, longest or length) for length in (long, short)]
    return [causal_example(torch.randint(ids, (n,), generator=generator).tolist(), [False] * n) for n in lengths]


def _check_attention_calls(network: CausalNetwork) -> None:
    calls = network.attention_calls
    if not calls:
        raise Unsupported("attention that transformers does not let us replace")
    if [call.layer for call in calls] != list(range(len(network.layers))):
        raise Unsupported("layers that do not each attend exactly once")
    # A real window is too long for the logits to show, so check that the right layers ask for it.
    window, asked = declared_window(network.config), [call.window for call in calls]
    if layer_types := getattr(network.config, "layer_types", None):
        agrees = [bool(window) and kind == "sliding_attention" for kind in layer_types] == list(map(bool, asked))
    else:
        agrees = bool(window) == any(asked)
    if not agrees:
        raise Unsupported("a sliding window that its layers do not pass to their attention")


def _stock_logits(network: CausalNetwork, example: Example) -> Tensor:
    ids = torch.from_numpy(example.input_ids).long().to(network.device)[None]
    return network.module(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0].float()


def _logits(network: CausalNetwork, examples: list[Example], caches: dict[int, Cache] | None = None) -> Tensor:
    batch = Batch.of(examples, network.device)
    return network.logits(network.hidden_states(batch, SegmentAttention(batch.segments, caches=caches))).float()


def _part(example: Example, span: slice) -> Example:
    return replace(
        example,
        input_ids=example.input_ids[span],
        target_ids=example.target_ids[span],
        positions=example.positions[:, span],
    )


def _compare(ours: Tensor, stock: Tensor, dtype: torch.dtype, case: str) -> None:
    if ours.shape != stock.shape:
        raise Unsupported("a head that is more than its output embedding")
    difference = float((ours - stock).square().mean().sqrt() / stock.std().clamp(min=1e-6))
    if not difference <= ROUNDING[dtype]:
        raise Unsupported(f"logits that differ from ours {case}, by {difference:.2%} of their spread")
