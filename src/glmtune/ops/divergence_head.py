"""The KL divergence from a teacher's distribution to a student's, a chunk of targets at a time.

The two vocabularies may be padded to different sizes. The teacher's distribution is taken over the ids that the
student has, and gives no mass to those that only the student has.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from glmtune.ops.chunked_head import Backward, ChunkedHead, Weights, log_softmax_in_place, plain_backward

SCORES = ("loss", "divergence", "cross_entropy", "agreement")


@dataclass(frozen=True, kw_only=True)
class DivergenceHead(ChunkedHead):
    """A head that gives, in place of each target's log-probability, minus its distillation loss.

    With T the temperature and s the share of cross-entropy, that loss is
    (1 - s) T² KL(teacher at T ‖ student at T) + s cross-entropy. T² keeps the gradient's size as T changes.
    """

    teacher_logits: Callable[[Tensor], Tensor]
    teacher_states: Tensor
    """[targets, the teacher's hidden size]"""
    temperature: float = 1.0
    cross_entropy_share: float = 0.0

    @torch.no_grad()
    def logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        chunks = self._split(hidden, targets, self.teacher_states)
        return torch.cat([self.value_and_gradient(self.logits(rows), ids, taught)[0] for rows, ids, taught in chunks])

    def backward(
        self, hidden: Tensor, targets: Tensor, weights: Weights, backward: Backward = plain_backward
    ) -> Tensor:
        assert isinstance(weights, Tensor)
        values, gradients = [], []
        for rows, ids, taught, own_weights in self._split(hidden.detach(), targets, self.teacher_states, weights):
            logits = self.logits(rows.requires_grad_())
            value, gradient = self.value_and_gradient(logits.detach(), ids, taught)
            backward(logits, gradient.mul_(own_weights[:, None]).to(logits.dtype), [rows])
            del logits, gradient  # Or they would last through the next chunk.
            assert rows.grad is not None
            values.append(value)
            gradients.append(rows.grad)
        if hidden.requires_grad:
            backward(hidden, torch.cat(gradients), [])
        return torch.cat(values)

    def checkpointed_logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        def values(rows: Tensor, ids: Tensor, taught: Tensor) -> Tensor:
            return _Value.apply(self.logits(rows), ids, taught, self)

        chunks = self._split(hidden, targets, self.teacher_states)
        return torch.cat([checkpoint(values, *each, use_reentrant=False, determinism_check="none") for each in chunks])

    @torch.no_grad()
    def value_and_gradient(self, logits: Tensor, targets: Tensor, taught: Tensor) -> tuple[Tensor, Tensor]:
        """Minus one chunk's losses, and their float32 derivatives by `logits`, which may be overwritten."""
        temperature, share = self.temperature, self.cross_entropy_share
        student = _at_temperature(logits, temperature)
        teacher = _at_temperature(self._taught_logits(taught, logits.shape[1]), temperature)
        wanted = teacher.exp()
        loss = _divergence(wanted, teacher, student) * ((1 - share) * temperature**2)
        del teacher
        plain = _at_temperature(student.clone(), 1 / temperature) if share else None
        gradient = student.exp_().neg_()
        gradient[:, : wanted.shape[1]] += wanted
        if share or temperature != 1:
            gradient *= (1 - share) * temperature
        if plain is not None:
            loss -= share * plain.gather(1, targets[:, None]).squeeze(1)
            gradient.sub_(plain.exp_(), alpha=share)
            gradient.scatter_add_(1, targets[:, None], gradient.new_full((len(targets), 1), share))
        return -loss, gradient

    def _taught_logits(self, taught: Tensor, student_ids: int) -> Tensor:
        return self.teacher_logits(taught)[:, :student_ids].contiguous()


class ScoringHead(DivergenceHead):
    """For evaluation, a head that gives each target a row of `SCORES`, negated as a log-probability is a negated loss.

    All but the loss are at a temperature of 1. Agreement is 1 where both models find the same token likeliest.
    """

    @torch.no_grad()
    def logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return -torch.cat([self._scores(*each) for each in self._split(hidden, targets, self.teacher_states)])

    def _scores(self, rows: Tensor, targets: Tensor, taught: Tensor) -> Tensor:
        temperature, share = self.temperature, self.cross_entropy_share
        student = log_softmax_in_place(self.logits(rows))
        teacher = log_softmax_in_place(self._taught_logits(taught, student.shape[1]))
        cross_entropy = -student.gather(1, targets[:, None]).squeeze(1)
        agreement = (student.argmax(dim=1) == teacher.argmax(dim=1)).float()
        if temperature == 1:
            softened = divergence = _divergence(teacher.exp(), teacher, student)
        else:
            divergence = (teacher - student[:, : teacher.shape[1]]).mul_(teacher.exp()).sum(dim=1)
            student, teacher = (_at_temperature(each, temperature) for each in (student, teacher))
            softened = _divergence(teacher.exp(), teacher, student) * temperature**2
        return torch.stack([(1 - share) * softened + share * cross_entropy, divergence, cross_entropy, agreement], 1)


class _Value(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, taught: Tensor, head: DivergenceHead) -> Tensor:
        value, gradient = head.value_and_gradient(logits.detach(), targets, taught)
        ctx.save_for_backward(gradient)
        return value

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * weights[:, None], None, None, None


def _at_temperature(logits: Tensor, temperature: float) -> Tensor:
    """Float32 log-probabilities. The logits may be overwritten."""
    return log_softmax_in_place(logits if temperature == 1 else logits.float().div_(temperature))


def _divergence(wanted: Tensor, teacher: Tensor, student: Tensor) -> Tensor:
    """Each row's KL from the two log-probabilities, of which the teacher's is overwritten. `wanted` is its exp."""
    return teacher.sub_(student[:, : teacher.shape[1]]).mul_(wanted).sum(dim=1)
