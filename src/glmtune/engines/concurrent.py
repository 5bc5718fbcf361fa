"""Two concurrent micro-batches on a CPU, each on half of the threads.

Threads that share one small operation spend much of their time waiting for each other, or for Python.
"""

from concurrent.futures import ThreadPoolExecutor, wait
from itertools import takewhile
from threading import Event

import torch
from torch import Tensor

from glmtune.devices import allocator
from glmtune.engines.gradients import MicroBatches, add_gradients
from glmtune.engines.routing import StepRouting
from glmtune.methods.tuned import TunedModel
from glmtune.objectives.base import StepLoss


class ConcurrentMicroBatches:
    """Runs one half of a step on the calling thread, and the other on a worker thread."""

    def __init__(self, model: TunedModel) -> None:
        self._model, self._weights = model, list(model.trainable.values())
        self._worker = ThreadPoolExecutor(1, "micro-batches", initializer=allocator.ask_for_huge_pages)

    def set_gradients(
        self, first: MicroBatches, second: MicroBatches, loss: StepLoss, scale: float, routing: StepRouting
    ) -> Tensor:
        """Overwrite each `.grad` with the two threads' sum, in a fixed order. Returns the targets' logprobs."""
        threads, has_failed = torch.get_num_threads(), Event()
        until_failure = takewhile(lambda _: not has_failed.is_set(), second)
        other = self._worker.submit(self._run_half, until_failure, loss, threads // 2, scale, routing)
        try:
            logprobs, sums = self._run_half(first, loss, threads - threads // 2, scale, routing)
        except BaseException:
            has_failed.set()
            raise
        finally:
            wait([other])
            torch.set_num_threads(threads)
        other_logprobs, other_sums = other.result()
        for parameter, own, others in zip(self._weights, sums, other_sums, strict=True):
            parameter.grad = own.add_(others)
        return torch.cat([logprobs, other_logprobs])

    def _run_half(
        self, packs: MicroBatches, loss: StepLoss, threads: int, scale: float, routing: StepRouting
    ) -> tuple[Tensor, list[Tensor]]:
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

        return add_gradients(self._model, packs, loss, scale, routing, backward), sums
