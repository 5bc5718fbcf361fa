"""Stream a reply's text as it is generated."""

from glmtune.core.config.options import DecodingOptions
from glmtune.core.example import Example
from glmtune.generation.continuation import Reply
from glmtune.generation.detokenizer import IncrementalDetokenizer
from glmtune.generation.request import Request


class Stream(Request):
    """A request that is detokenized at every step."""

    def __init__(
        self,
        detokenizer: IncrementalDetokenizer,
        prompt: Example,
        options: DecodingOptions,
        position_limit: int | None,
        number: int = 0,
    ) -> None:
        super().__init__(detokenizer.template, prompt, options, position_limit, number)
        self._detokenizer = detokenizer.after(prompt)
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
        self.delta = text[len(self.text) :]
        self.text += self.delta
