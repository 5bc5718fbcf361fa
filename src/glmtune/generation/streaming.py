"""Generate replies a token at a time, so that each can be shown as it grows, joined by others, or abandoned."""

from collections.abc import Sequence

import torch

from glmtune.core.config.options import DecodingOptions
from glmtune.core.example import Example
from glmtune.generation.continuation import Continuation, Reply, constrain, next_logits
from glmtune.generation.decoding import generate, room_for_reply, sample_token, sampling_generator
from glmtune.generation.detokenizer import IncrementalDetokenizer
from glmtune.methods.tuned import TunedModel


class Stream:
    """One reply in the making. It has the tokens that `generate` would give."""

    def __init__(
        self,
        detokenizer: IncrementalDetokenizer,
        prompt: Example,
        options: DecodingOptions,
        position_limit: int | None,
        number: int = 0,
        stop_texts: Sequence[str] = (),
    ) -> None:
        """`number` chooses the sampling's generator. The reply ends before the first of `stop_texts`."""
        self.prompt = prompt
        self.text = ""
        """All that has been handed out. It only grows."""
        self.tokens = 0
        """How many were generated, with the one that ended the reply."""
        self.finished = self.stopped = False
        self._detokenizer, self._options, self._stop_texts = detokenizer.after(prompt), options, stop_texts
        self._position_limit = position_limit
        self.room_for_reply = room_for_reply(prompt, detokenizer.template, options.max_new_tokens, position_limit)
        self.sampling_generator = sampling_generator(options.seed, number)
        self._continuation = Continuation(prompt)

    def _choose(self, scores: torch.Tensor) -> str:
        template, options, ids = self._detokenizer.template, self._options, self._continuation.ids
        constrain(scores, ids, template, options)
        token = sample_token(scores, self.sampling_generator, options) if options.temperature else int(scores.argmax())
        if token in template.stop_ids:
            return self._end(Reply(ids, stopped=True))
        if len(ids) + 1 >= self.room_for_reply:
            return self._end(Reply([*ids, token], stopped=False))
        self._continuation = self._continuation.followed_by(token, template)
        self.tokens += 1
        return self._hand_out(self._detokenizer.settled(self._continuation.ids))

    def _search(self, model: TunedModel) -> str:
        """Any beam may yet win, so there is no text until the end."""
        [reply] = generate(model, self._detokenizer.template, [self.prompt], self._options, self._position_limit)
        return self._end(reply)

    def _end(self, reply: Reply) -> str:
        self.finished, self.stopped, self.tokens = True, reply.stopped, len(reply.ids) + reply.stopped
        self._continuation = Continuation(self.prompt)  # Frees the cache, however slowly the text is read.
        return self._hand_out(
            self._detokenizer.whole(reply.ids) if reply.stopped else self._detokenizer.cut_off(reply.ids)
        )

    def _hand_out(self, text: str) -> str:
        if found := [text.index(stop) for stop in self._stop_texts if stop in text]:
            text, self.finished, self.stopped = text[: min(found)], True, True
        elif not self.finished:
            text = text[: min((_start_of_unfinished(stop, text) for stop in self._stop_texts), default=None)]
        piece = text[len(self.text) :]
        self.text += piece
        return piece


def advance(model: TunedModel, streams: Sequence[Stream]) -> list[str]:
    """One more token for each, in one pass, inside `model.evaluating()`. Returns each one's new text, if it has any."""
    stepping = [stream for stream in streams if stream._options.num_beams == 1]
    rows = iter(next_logits(model, [stream._continuation for stream in stepping]).cpu() if stepping else ())
    return [stream._choose(next(rows)) if stream in stepping else stream._search(model) for stream in streams]


def _start_of_unfinished(stop: str, text: str) -> int:
    """Where the end of the text could be the beginning of `stop`."""
    return next(at for at in range(max(len(text) - len(stop), 0), len(text) + 1) if stop.startswith(text[at:]))
