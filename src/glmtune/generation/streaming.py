"""Stream a reply's text as it is generated."""

from collections.abc import Sequence

from glmtune.core.config.options import DecodingOptions
from glmtune.core.example import Example
from glmtune.generation.continuation import Reply
from glmtune.generation.detokenizer import IncrementalDetokenizer
from glmtune.generation.request import Request


class Stream(Request):
    """A request that is detokenized at every step, and ends before the first of its stop strings."""

    def __init__(
        self,
        detokenizer: IncrementalDetokenizer,
        prompt: Example,
        options: DecodingOptions,
        position_limit: int | None,
        number: int = 0,
        stop_strings: Sequence[str] = (),
    ) -> None:
        super().__init__(detokenizer.template, prompt, options, position_limit, number)
        self._detokenizer, self._stop_strings = detokenizer.after(prompt), stop_strings
        self.text = self.delta = ""  # The text so far, which only grows, and what the latest step added to it.
        self.tokens = 0  # Including the stop token.

    @property
    def stopped(self) -> bool:
        return self.reply is not None and self.reply.stopped

    def accept(self, reply: Reply | None) -> None:
        super().accept(reply)
        if self.reply:
            ids = self.reply.ids
            text = self._detokenizer.whole(ids) if self.stopped else self._detokenizer.truncated(ids)
        elif self.sampler:
            text = self._detokenizer.settled(ids := self.sampler.ids)
        else:  # Any beam may yet win, so there is no text until the end.
            return
        self.tokens = len(ids) + self.stopped
        if found := [text.index(stop) for stop in self._stop_strings if stop in text]:
            text, self.reply = text[: min(found)], Reply(ids, stopped=True)
        elif not self.reply:
            text = text[: min((_partial_match(stop, text) for stop in self._stop_strings), default=None)]
        self.delta = text[len(self.text) :]
        self.text += self.delta


def _partial_match(stop: str, text: str) -> int:
    """Return the index from which the rest of `text` could be the beginning of `stop`."""
    return next(at for at in range(max(len(text) - len(stop), 0), len(text) + 1) if stop.startswith(text[at:]))
