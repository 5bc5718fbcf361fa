"""The delta rule over the segment tree in plain torch, for any device.

It goes through the tokens a span at a time, so its working memory does not grow with their number. For the backward
pass it keeps only its inputs and the states that cross from one span to another, and computes each span again.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from glmtune.compat.torch import is_fake
from glmtune.core.batch import Segment
from glmtune.ops.recurrent.footprint import Footprint, claim
from glmtune.ops.recurrent.layout import Span, cut_into_spans
from glmtune.ops.recurrent.rule import DeltaInputs
from glmtune.ops.recurrent.span import run_span

CHUNK_SIZE = 64
"""A power of two."""
SPAN_VALUES = 2**23
"""The most values in one of a span's tensors. With 32 heads of 128, a span is then 1024 tokens."""


def chunked_delta_rule(
    inputs: DeltaInputs, segments: Sequence[Segment], initial: Mapping[int, Tensor], wanted: Sequence[int]
) -> tuple[Tensor, Sequence[Tensor]]:
    """A `DeltaRule`."""
    heads, key_size, value_size = inputs.state_shape
    size = min(CHUNK_SIZE, 1 << (max(segment.length for segment in segments) - 1).bit_length())
    span_chunks = max(SPAN_VALUES // (heads * max(key_size, size) * max(value_size, size)), 1)
    spans, final = cut_into_spans(segments, initial, wanted, size, span_chunks)
    if is_fake(inputs.value):
        return claim(inputs, wanted, _footprint(inputs, spans))
    states = {~index: state for index, state in initial.items()}
    return _Spans.apply(spans, states, *inputs), [states[number] for number in final]


class _Spans(torch.autograd.Function):
    """Adds the spans' exported states to `states`."""

    @staticmethod
    def forward(ctx: Any, spans: list[Span], states: dict[int, Tensor], *tensors: Tensor) -> Tensor:
        inputs = DeltaInputs(*tensors)
        output = inputs.value.new_empty(inputs.value.shape)
        with torch.autocast(output.device.type, enabled=False):
            for span in spans:
                own = DeltaInputs(*(each[span.tokens] for each in inputs))
                output[span.tokens], exported = run_span(span, own, _stacked(states, span.imports, inputs))
                states.update(zip(span.exports, exported.unbind(), strict=True))
        ctx.spans, ctx.numbers = spans, list(states)
        ctx.save_for_backward(*inputs, *states.values())
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(DeltaInputs._fields)
        inputs, states = DeltaInputs(*saved[:count]), dict(zip(ctx.numbers, saved[count:], strict=True))
        grad_inputs = [each.new_empty(each.shape) for each in inputs]
        grad_states: dict[int, Tensor] = {}
        with torch.autocast(gradient.device.type, enabled=False):
            for span in reversed(ctx.spans):
                own = DeltaInputs(*(each[span.tokens].detach().requires_grad_() for each in inputs))
                imported = _stacked(states, span.imports, inputs).requires_grad_()
                with torch.enable_grad():
                    results = run_span(span, own, imported)
                arriving = gradient[span.tokens], _stacked(grad_states, [*span.exports], inputs)
                *grad_own, grad_imported = torch.autograd.grad(results, [*own, imported], arriving)
                for whole, part in zip(grad_inputs, grad_own, strict=True):
                    whole[span.tokens] = part
                grad_states = {number: each for number, each in grad_states.items() if number not in span.exports}
                for place, number in enumerate(span.imports):
                    if number is not None:
                        grad_states[number] = grad_imported[place] + grad_states.get(number, 0)
                del results, grad_own, grad_imported, part
        return None, None, *grad_inputs


def _stacked(states: Mapping[int, Tensor], numbers: Sequence[int | None], inputs: DeltaInputs) -> Tensor:
    """Zeros stand for the states that are not there."""
    stack = inputs.value.new_zeros(len(numbers), *inputs.state_shape, dtype=torch.float32)
    for place, number in enumerate(numbers):
        if number is not None and number in states:
            stack[place] = states[number]
    return stack


def _footprint(inputs: DeltaInputs, spans: Sequence[Span]) -> Footprint:
    """Count the float32 tensors of each shape that the largest span has at once. A test holds this to a real trace."""
    heads, key_size, value_size = inputs.state_shape
    size, chunks, state = spans[0].chunk_size, spans[0].chunks, 4 * math.prod(inputs.state_shape)
    keys, values, scores = (4 * chunks * heads * size * width for width in (key_size, value_size, size))
    edges = max(len(span.imports) + len(span.exports) for span in spans) * state
    if inputs.decay.shape[-1] == 1:
        forward = 3 * keys + 4 * values + 4 * scores + chunks * state + edges
        backward = 12 * keys + 5 * values + 12 * scores + 4 * chunks * state + 2 * edges
    else:
        forward = 6 * keys + 4 * values + 5 * scores + chunks * state + edges
        backward = 36 * keys + 6 * values + 9 * scores + 5 * chunks * state + edges
    return Footprint(sum(len(span.exports) for span in spans) * state, forward, backward)
