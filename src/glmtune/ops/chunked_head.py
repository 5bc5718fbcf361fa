"""Log-probabilities a chunk of targets at a time, so that no [tokens, vocabulary] tensor exists."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from glmtune.ops.kernels import Draw, Operation, Sizes
from glmtune.ops.triton.registration import triton_kernel

_LOGITS_IN_FLOAT32 = 2**24
"""The most that are widened at once. The memory estimate traces this form, so it must stay near the kernel's."""

Backward = Callable[[Tensor, Tensor, list[Tensor]], None]
"""Propagates an output's gradient to the trainable parameters, and to the other leaves that are listed."""
Weights = Tensor | Callable[[Tensor], Tensor]
"""One for each target, or a function that gives them from the targets' log-probabilities."""
Score = Callable[[Tensor, Tensor, Tensor | None, float, float], tuple[Tensor, Tensor | None]]


def scaled(weights: Weights, scale: float) -> Weights:
    return weights * scale if isinstance(weights, Tensor) else lambda logprobs: weights(logprobs) * scale


def weights_for(weights: Weights, logprobs: Tensor) -> Tensor:
    return weights if isinstance(weights, Tensor) else weights(logprobs.detach())


def plain_backward(output: Tensor, gradient: Tensor, leaves: list[Tensor]) -> None:
    output.backward(gradient)


@dataclass(frozen=True)
class ChunkedHead:
    """A language-model head. Its methods take hidden states, [targets, hidden size], and the target ids."""

    logits: Callable[[Tensor], Tensor]
    chunks: int | list[int]
    """The most targets in a chunk, or how many are in each."""
    label_smoothing: float = 0.0
    """The share of each log-probability that is replaced by the mean over the vocabulary."""
    is_frozen: bool = False
    """Whether it has no trainable weights."""
    temperature: float = 1.0

    @torch.no_grad()
    def logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        chunks = self._split(hidden, targets)
        return torch.cat([self._score(self.logits(rows), ids, None)[0] for rows, ids in chunks])

    def backward(
        self, hidden: Tensor, targets: Tensor, weights: Weights, backward: Backward = plain_backward
    ) -> Tensor:
        """Add the gradient of `sum(weights * logprobs)` to every trainable parameter, and return the logprobs.

        Each chunk goes back through the head as soon as it is scored, so its logits are neither kept nor recomputed.
        """
        if not isinstance(weights, Tensor) and not self.is_frozen:
            weights = weights(self.logprobs(hidden, targets))
        # Through a frozen head a row's gradient is linear in its weight, so that may be applied afterwards.
        at_first = weights if isinstance(weights, Tensor) else torch.ones_like(targets, dtype=torch.float32)
        logprobs, gradients = [], []
        for rows, ids, own_weights in self._split(hidden.detach(), targets, at_first):
            logprobs.append(self._backward_chunk(rows.requires_grad_(), ids, own_weights, backward))
            assert rows.grad is not None
            gradients.append(rows.grad)
        if hidden.requires_grad:
            gradient = torch.cat(gradients)
            if not isinstance(weights, Tensor):
                gradient *= weights(torch.cat(logprobs))[:, None]
            backward(hidden, gradient, [])
        return torch.cat(logprobs)

    def checkpointed_logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Differentiable logprobs, for an engine that runs the backward pass itself. That recomputes each chunk."""

        def logprobs(rows: Tensor, ids: Tensor) -> Tensor:
            logits = self.logits(rows) if self.temperature == 1 else self.logits(rows) / self.temperature
            return _pick(logits.log_softmax(dim=1, dtype=torch.float32), ids, self.label_smoothing)

        chunks = self._split(hidden, targets)
        return torch.cat(
            [checkpoint(logprobs, *each, use_reentrant=False, determinism_check="none") for each in chunks]
        )

    def _split(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        return zip(*(tensor.split(self.chunks) for tensor in tensors), strict=True)

    def _backward_chunk(self, rows: Tensor, targets: Tensor, weights: Tensor, backward: Backward) -> Tensor:
        logits = self.logits(rows)
        logprobs, gradient = self._score(logits.detach(), targets, weights)
        backward(logits, gradient, [rows])
        return logprobs

    def _score(self, logits: Tensor, targets: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        return SCORE.run(logits, targets, weights, self.label_smoothing, self.temperature)


def _score(
    logits: Tensor, targets: Tensor, weights: Tensor | None, smoothing: float, temperature: float
) -> tuple[Tensor, Tensor | None]:
    """The targets' logprobs and, with weights, the gradient of their weighted sum. The logits may be overwritten."""
    height = max(_LOGITS_IN_FLOAT32 // logits.shape[1], 1)
    if len(logits) <= height:
        return _score_rows(logits, targets, weights, smoothing, temperature)
    logprobs = logits.new_empty(len(logits), dtype=torch.float32)
    for rows in (slice(start, start + height) for start in range(0, len(logits), height)):
        own, own_weights = logits[rows], None if weights is None else weights[rows]
        logprobs[rows], gradient = _score_rows(own, targets[rows], own_weights, smoothing, temperature)
        if gradient is not None and gradient is not own:
            own.copy_(gradient)
        del gradient
    return logprobs, None if weights is None else logits


def _score_rows(
    logits: Tensor, targets: Tensor, weights: Tensor | None, smoothing: float, temperature: float
) -> tuple[Tensor, Tensor | None]:
    distribution = log_softmax_in_place(logits if temperature == 1 else logits.div_(temperature))
    logprobs = _pick(distribution, targets, smoothing)
    if weights is None:
        return logprobs, None
    # The gradient is the wanted distribution less the predicted one; it takes over the same memory.
    excess = distribution.exp_()
    if smoothing:
        excess -= smoothing / excess.shape[1]
    excess.scatter_add_(1, targets[:, None], excess.new_full((len(targets), 1), smoothing - 1))
    return logprobs, excess.mul_(weights[:, None] / -temperature).to(logits.dtype)


def _pick(distribution: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    picked = distribution.gather(1, targets[:, None]).squeeze(1)
    return (1 - smoothing) * picked + smoothing * distribution.mean(dim=1) if smoothing else picked


def log_softmax_in_place(logits: Tensor) -> Tensor:
    """In float32. It overwrites the logits only where the kernel is known to allow that."""
    if logits.dtype == torch.float32 and logits.is_cpu:
        return torch.log_softmax(logits, dim=1, out=logits)
    return logits.log_softmax(dim=1, dtype=torch.float32)


def _trial(form: Score, draw: Draw, sizes: Sizes) -> list[Tensor]:
    weights = draw(3).float()
    targets = torch.arange(3, device=weights.device) * 4500
    results = [form(draw(3, 9001) * 4, targets, *each) for each in ((weights, 0.1, 0.5), (None, 0.0, 1.0))]
    return [tensor for result in results for tensor in result if tensor is not None]


SCORE: Operation[Score] = Operation(_score, _trial, [triton_kernel("The cross-entropy kernel", "cross_entropy.score")])
