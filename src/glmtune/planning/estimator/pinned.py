"""Estimate pinned host memory. torch rounds each allocation up to a power of two, and never frees it."""

from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

from glmtune.core.parallel_layout import ParallelLayout

ZERO_BUCKET_BYTES = 4 * 2**24


def pinned_bytes(weights: Sequence[Tensor], trained: Sequence[Tensor], layout: ParallelLayout) -> int:
    """What one rank pins for weights and gradients. The optimizer's moments are in ordinary memory."""
    ways = layout.replicas
    if layout.engine == "fsdp":  # An allocation for each weight's rows, and for each gradient's.
        return _rounded(
            -(-len(each) // ways) * (each.nbytes // len(each)) for each in (*weights, *trained) if each.ndim
        )

    def part(weight: Tensor) -> int:
        return -(-weight.numel() // ways) * weight.itemsize

    # DeepSpeed flattens the optimizer's two groups: the matrices, and the rest.
    groups = [[part(weight) for weight in trained if (weight.ndim > 1) == matrices] for matrices in (True, False)]
    flat = [sum(group) for group in groups]
    if layout.zero_stage < 3:  # Master weights, a buffer to send them from, gradients, and their running sum.
        return 4 * _rounded(flat) + _rounded([max((weight.nbytes for weight in trained), default=0)])
    # Each weight's part, the trained ones again in flat buffers, their gradients' running sum, and then master weights
    # and gradients by sub-group.
    sub_groups = [size for group in groups for size in _sub_groups(group)]
    return _rounded(map(part, weights)) + _rounded([*flat, sum(flat)]) + 2 * _rounded(sub_groups)


def _rounded(sizes: Iterable[int]) -> int:
    return sum(1 << (size - 1).bit_length() for size in sizes if size)


def _sub_groups(parts: list[int]) -> Iterator[int]:
    size = 0
    for part in parts:
        size += part
        if size >= ZERO_BUCKET_BYTES:
            yield size
            size = 0
    yield size
