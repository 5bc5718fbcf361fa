"""Beam search, scored as GLM's own decoder scores it."""

import torch

from glmtune.core.chat.template import Template
from glmtune.core.config.options import DecodingOptions
from glmtune.generation.continuation import Continuation, Reply
from glmtune.generation.sampling import apply_penalties


class BeamSearch:
    def __init__(self, template: Template, options: DecodingOptions, max_new_tokens: int) -> None:
        self._template, self._options, self._max_new_tokens = template, options, max_new_tokens
        self.restart()

    def restart(self) -> None:
        self._totals = [0.0]  # Each beam's summed log-probability.
        self._finished: list[tuple[float, Reply]] = []  # Best first.

    def advance(self, beams: list[Continuation], logits: torch.Tensor) -> list[Continuation] | Reply:
        template, width, scores = self._template, self._options.num_beams, logits.log_softmax(dim=1)
        for row, total, beam in zip(scores, self._totals, beams, strict=True):
            apply_penalties(row, beam.ids, template, self._options)
            row += total
        # Enough candidates that `width` go on even if each beam's best ones are all stop tokens.
        totals, places = torch.topk(scores.flatten(), min((1 + len(template.stop_ids)) * width, scores.numel()))
        children: list[Continuation] = []
        self._totals = []
        for rank, (total, place) in enumerate(zip(totals.tolist(), places.tolist(), strict=True)):
            parent, token = divmod(place, scores.shape[1])
            if token not in template.stop_ids:
                children.append(beams[parent].followed_by(token))
                self._totals.append(total)
            elif rank < width:
                self._finish(total, Reply(beams[parent].ids, stopped=True))
            if len(children) == width:
                break
        length = len(beams[0].ids)
        if len(self._finished) == width and self._finished[-1][0] >= self._score(float(totals[0]), length):
            return self._finished[0][1]
        if children and length + 1 < self._max_new_tokens:
            return children
        for total, child in zip(self._totals, children, strict=True):
            self._finish(total, Reply(child.ids, stopped=False))
        return self._finished[0][1]

    def _finish(self, total: float, reply: Reply) -> None:
        entries = [*self._finished, (self._score(total, len(reply.ids)), reply)]
        self._finished = sorted(entries, key=lambda entry: -entry[0])[: self._options.num_beams]

    def _score(self, total: float, length: int) -> float:
        return total / max(length, 1) ** self._options.length_penalty
