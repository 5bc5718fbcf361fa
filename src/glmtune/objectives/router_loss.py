"""The loss that balances a mixture's experts. Each example has its own, so no split of a step changes it.

For one example, let f[l, e] be the share of its tokens that layer l sends to expert e, and p[l, e] the mean probability
that the router gives that expert. With E experts, of which a token gets K:

- a softmax router has transformers' loss, E * sum_e(mean_l(f) * mean_l(p)), which is K in perfect balance;
- a sigmoid router has DeepSeek-V3's sequence-wise loss, averaged over the layers: E / K * mean_l(sum_e(f * p)), which
  is 1 in perfect balance. Its probabilities are a token's scores over their sum.
"""

import torch
from torch import Tensor

from glmtune.core.errors import InputError
from glmtune.models.routing import Scoring


class RouterLoss:
    """One micro-batch's router loss. Give it each layer's choices and scores, then call `finish`."""

    def __init__(self, members: Tensor, experts: int) -> None:
        """`members` is [examples, tokens]: whether an example has a token, which in a shared prefix several do."""
        self._members, self._experts = members.float(), experts
        self._counts: dict[int, Tensor] = {}  # By layer, [examples, experts], like the next two.
        self._probabilities: dict[int, Tensor] = {}
        self._derivatives: dict[int, Tensor] = {}
        self._scorings: dict[int, Scoring] = {}

    def add_choices(self, layer: int, choices: Tensor) -> None:
        chosen = self._members.new_zeros(len(choices), self._experts).scatter_(1, choices.long(), 1.0)
        self._counts[layer] = _matmul(self._members, chosen)

    def add_scores(self, layer: int, scores: Tensor, scoring: Scoring) -> None:
        self._scorings[layer] = scoring
        self._probabilities[layer] = _matmul(self._members, scoring.probabilities(scores))

    def finish(self, scale: float) -> Tensor:
        """Return each example's loss. `score_gradient` will be that of their sum, times `scale`."""
        layers = list(self._counts)
        if self._probabilities.keys() != set(layers):
            raise InputError(
                "--router-loss: this model's routers do not give a score for each expert.", "Leave it out."
            )
        counts = torch.stack([self._counts.pop(layer) for layer in layers])
        probabilities = torch.stack([self._probabilities.pop(layer) for layer in layers])
        tokens = self._members.sum(dim=1, keepdim=True).clamp_(min=1)
        if any(scoring.is_sigmoid for scoring in self._scorings.values()):
            shares = counts / counts.sum(dim=2, keepdim=True).clamp_(min=1)
        else:
            shares = counts.mean(dim=0, keepdim=True) / tokens
        # The choices have no gradient, so the loss is linear in the summed probabilities.
        derivatives = shares * (self._experts / len(layers) / tokens)
        self._derivatives = dict(zip(layers, (derivatives * scale).expand_as(counts), strict=True))
        return (derivatives * probabilities).sum(dim=(0, 2))

    def score_gradient(self, layer: int, scores: Tensor) -> Tensor:
        with torch.enable_grad():
            probabilities = self._scorings[layer].probabilities(scores.requires_grad_())
        return torch.autograd.grad(probabilities, scores, _matmul(self._members.T, self._derivatives[layer]))[0]


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    with torch.autocast(left.device.type, enabled=False):
        return left @ right
