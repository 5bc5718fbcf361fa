"""Two concurrent micro-batches on a CPU, each on half of the threads.

Threads that share one small operation spend much of their time waiting for each other, or for Python.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import takewhile
from threading import Event
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from glmtune.devices import allocator
from glmtune.engines.gradients import MicroBatches, add_gradients
from glmtune.engines.layerwise import goes_layer_by_layer
from glmtune.engines.routing import StepRouting
from glmtune.methods.tuned import TunedModel
from glmtune.objectives.base import StepLoss

Result = TypeVar("Result")

# One thread for all of a model's passes, because each thread has a heap of its own.
_workers: WeakKeyDictionary[TunedModel, ThreadPoolExecutor] = WeakKeyDictionary()


def is_concurrent(model: TunedModel) -> bool:
    return model.plan.concurrency > 1 and not goes_layer_by_layer(model.plan)


def run_concurrently(
    model: TunedModel, work: Callable[[MicroBatches], Result], first: MicroBatches, second: MicroBatches
) -> tuple[Result, Result]:
    """Do `work` on the first micro-batches in the calling thread, and on the second ones in a worker thread."""
    if model not in _workers:
        _workers[model] = ThreadPoolExecutor(1, "micro-batches", initializer=allocator.ask_for_huge_pages)
    threads, has_failed = torch.get_num_threads(), Event()

    def half(packs: MicroBatches, own_threads: int) -> Result:
        torch.get_num_threads()  # A thread's first call takes the process's number, which would undo the next line.
        torch.set_num_threads(max(own_threads, 1))
        return work(packs)

    other = _workers[model].submit(half, takewhile(lambda _: not has_failed.is_set(), second), threads // 2)
    try:
        own = half(first, threads - threads // 2)
    except BaseException:
        has_failed.set()
        raise
    finally:
        wait([other])
        torch.set_num_threads(threads)
    return own, other.result()


def set_gradients(
    model: TunedModel, first: MicroBatches, second: MicroBatches, loss: StepLoss, scale: float, routing: StepRouting
) -> Tensor:
    """Overwrite each `.grad` with two threads' sum, in a fixed order. Returns the targets' logprobs."""
    weights = list(model.trainable.values())

    def work(packs: MicroBatches) -> tuple[Tensor, list[Tensor]]:
        sums = [torch.zeros_like(weight) for weight in weights]

        def backward(output: Tensor, gradient: Tensor, leaves: list[Tensor]) -> None:
            found = torch.autograd.grad(output, [*weights, *leaves], gradient, allow_unused=True)
            for total, each in zip(sums, found, strict=False):
                if each is not None:
                    total += each
            for leaf, each in zip(leaves, found[len(sums) :], strict=True):
                leaf.grad = each

        return add_gradients(model, packs, loss, scale, routing, backward), sums

    (logprobs, sums), (other_logprobs, other_sums) = run_concurrently(model, work, first, second)
    for weight, own, others in zip(weights, sums, other_sums, strict=True):
        weight.grad = own.add_(others)
    return torch.cat([logprobs, other_logprobs])
