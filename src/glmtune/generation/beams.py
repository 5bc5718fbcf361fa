"""Beam search, scored as GLM's own decoder scores it."""

from collections.abc import Sequence

import torch

from glmtune.core.chat.template import Template
from glmtune.core.config.options import DecodingOptions
from glmtune.core.example import Example
from glmtune.generation.continuation import Continuation, Reply, constrain, next_logits
from glmtune.methods.tuned import TunedModel


def search_together(
    model: TunedModel, template: Template, prompts: Sequence[Example], rooms: Sequence[int], options: DecodingOptions
) -> list[Reply]:
    """The searches share their forward passes, and nothing else."""
    searches = [_Search(prompt, room, template, options) for prompt, room in zip(prompts, rooms, strict=True)]
    while live := [search for search in searches if search.beams]:
        logits = next_logits(model, [beam for search in live for _, beam in search.beams])
        for search, own in zip(live, logits.split([len(search.beams) for search in live]), strict=True):
            search.advance(own.log_softmax(dim=1))
    return [search.finished[0][1] for search in searches]


class _Search:
    def __init__(self, prompt: Example, room: int, template: Template, options: DecodingOptions) -> None:
        self._room, self._template, self._options = room, template, options
        self.beams = [(0.0, Continuation(prompt))]
        """With their summed log-probabilities. Empty once the search is over."""
        self.finished: list[tuple[float, Reply]] = []
        """Best first."""

    def advance(self, scores: torch.Tensor) -> None:
        """By one token, given each beam's log-probabilities."""
        template, width = self._template, self._options.num_beams
        for row, (total, beam) in zip(scores, self.beams, strict=True):
            constrain(row, beam.ids, template, self._options)
            row += total
        # Enough that `width` go on even if every beam's best choices all end it.
        totals, places = torch.topk(scores.flatten(), min((1 + len(template.stop_ids)) * width, scores.numel()))
        parents, self.beams = self.beams, []
        for rank, (total, place) in enumerate(zip(totals.tolist(), places.tolist(), strict=True)):
            parent, token = parents[place // scores.shape[1]][1], place % scores.shape[1]
            if token not in template.stop_ids:
                self.beams.append((total, parent.followed_by(token, template)))
            elif rank < width:
                self._finish(total, Reply(parent.ids, stopped=True))
            if len(self.beams) == width:
                break
        length = len(parents[0][1].ids)
        if len(self.finished) == width and self.finished[-1][0] >= self._per_token(float(totals[0]), length):
            self.beams = []
        elif length + 1 >= self._room:
            for total, beam in self.beams:
                self._finish(total, Reply(beam.ids, stopped=False))
            self.beams = []

    def _finish(self, total: float, reply: Reply) -> None:
        entries = [*self.finished, (self._per_token(total, len(reply.ids)), reply)]
        self.finished = sorted(entries, key=lambda entry: -entry[0])[: self._options.num_beams]

    def _per_token(self, total: float, length: int) -> float:
        return total / max(length, 1) ** self._options.length_penalty
