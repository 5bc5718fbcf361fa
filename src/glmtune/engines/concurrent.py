"""Two micro-batches side by side on a CPU, each on half of the threads.

Threads that share one small operation spend much of their time waiting for each other, or for Python.
"""

from concurrent.futures import ThreadPoolExecutor, wait
from itertools import takewhile
from threading import Event

import torch
from torch import Tensor

from glmtune.devices import allocator
from glmtune.engines.gradients import Packs, add_gradients
from glmtune.methods.tuned import TunedModel


class ConcurrentMicroBatches:
    """The first is the calling thread."""

    def __init__(self, model: TunedModel) -> None:
        self._model, self._weights = model, list(model.trainable.values())
        self._second = ThreadPoolExecutor(1, "lane", initializer=allocator.ask_for_huge_pages)

    def set_gradients(self, first: Packs, second: Packs, weight: float, smoothing: float) -> Tensor:
        """As `add_gradients`. Each lane keeps its own sums, so the result does not depend on which is faster."""
        threads, has_failed = torch.get_num_threads(), Event()
        until_failure = takewhile(lambda _: not has_failed.is_set(), second)
        other = self._second.submit(self._lane, until_failure, threads // 2, weight, smoothing)
        try:
            losses, sums = self._lane(first, threads - threads // 2, weight, smoothing)
        except BaseException:
            has_failed.set()
            raise
        finally:
            wait([other])
            torch.set_num_threads(threads)
        other_losses, other_sums = other.result()
        for parameter, own, others in zip(self._weights, sums, other_sums, strict=True):
            parameter.grad = own.add_(others)
        return torch.cat([losses, other_losses])

    def _lane(self, packs: Packs, threads: int, weight: float, smoothing: float) -> tuple[Tensor, list[Tensor]]:
        torch.get_num_threads()  # A thread's first call takes the process's number, which would undo the next line.
        torch.set_num_threads(max(threads, 1))
        sums = [torch.zeros_like(parameter) for parameter in self._weights]

        def backward(output: Tensor, gradient: Tensor, leaves: list[Tensor]) -> None:
            found = torch.autograd.grad(output, [*self._weights, *leaves], gradient, allow_unused=True)
            for total, each in zip(sums, found, strict=False):
                if each is not None:
                    total += each
            for leaf, each in zip(leaves, found[len(sums) :], strict=True):
                leaf.grad = each

        return add_gradients(self._model, packs, weight, smoothing, backward), sums
