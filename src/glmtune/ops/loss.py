"""Cross-entropy a chunk of targets at a time, so that no [tokens, vocabulary] tensor exists."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Head = Callable[[Tensor], Tensor]
"""From hidden states to logits."""


Backward = Callable[[Tensor, Tensor, list[Tensor]], None]
"""From an output and its gradient, to the trainable parameters and these other leaves."""

Chunks = int | list[int]
"""The most targets in one, or how many are in each."""


def plain_backward(output: Tensor, gradient: Tensor, leaves: list[Tensor]) -> None:
    output.backward(gradient)


@torch.no_grad()
def token_losses(hidden: Tensor, head: Head, targets: Tensor, chunk: Chunks) -> Tensor:
    """The loss of each target, from its row of `hidden`."""
    chunks = zip(hidden.split(chunk), targets.split(chunk), strict=True)
    return torch.cat([_losses(_into_log_probabilities(head(rows)), wanted, 0.0) for rows, wanted in chunks])


def backward_token_losses(
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    chunk: Chunks,
    weight: float,
    smoothing: float = 0.0,
    backward: Backward = plain_backward,
) -> Tensor:
    """The loss of each target. Adds the gradient of `weight` times their sum to every trainable parameter.

    Each chunk goes back through the head as soon as it is scored, so its logits are neither kept nor recomputed.
    """
    losses, gradients = [], []
    for rows, wanted in zip(hidden.detach().split(chunk), targets.split(chunk), strict=True):
        rows.requires_grad_()
        losses.append(_backward_chunk(rows, head, wanted, weight, smoothing, backward))
        assert rows.grad is not None
        gradients.append(rows.grad)
    if hidden.requires_grad:
        backward(hidden, torch.cat(gradients), [])
    return torch.cat(losses)


def recomputed_token_losses(hidden: Tensor, head: Head, targets: Tensor, chunk: Chunks, smoothing: float) -> Tensor:
    """For an engine that must run the one backward pass itself. There, each chunk's logits are computed again."""

    def losses(rows: Tensor, wanted: Tensor) -> Tensor:
        return _losses(_log_probabilities(head(rows)), wanted, smoothing)

    chunks = zip(hidden.split(chunk), targets.split(chunk), strict=True)
    return torch.cat([checkpoint(losses, *each, use_reentrant=False, determinism_check="none") for each in chunks])


def _backward_chunk(
    rows: Tensor, head: Head, targets: Tensor, weight: float, smoothing: float, backward: Backward
) -> Tensor:
    logits = head(rows)
    log_probabilities = _into_log_probabilities(logits.detach())
    losses = _losses(log_probabilities, targets, smoothing)
    # The gradient is the predicted distribution less the wanted one; it takes over the same memory.
    gradient = log_probabilities.exp_()
    if smoothing:
        gradient -= smoothing / gradient.shape[1]
    gradient.scatter_add_(1, targets[:, None], gradient.new_full((len(targets), 1), smoothing - 1))
    backward(logits, gradient.mul_(weight).to(logits.dtype), [rows])
    return losses


def _log_probabilities(logits: Tensor) -> Tensor:
    return logits.log_softmax(dim=1, dtype=torch.float32)


def _into_log_probabilities(logits: Tensor) -> Tensor:
    """Over the logits themselves, where the kernel is known to allow it."""
    if logits.dtype == torch.float32 and logits.is_cpu:
        return torch.log_softmax(logits, dim=1, out=logits)
    return _log_probabilities(logits)


def _losses(log_probabilities: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    losses = -log_probabilities.gather(1, targets[:, None]).squeeze(1)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * log_probabilities.mean(dim=1)
    return losses
