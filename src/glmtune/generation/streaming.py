"""Stream a reply's text as it is generated."""

from glmtune.core.chat.template import Template
from glmtune.core.config.options import DecodingOptions
from glmtune.core.example import Example
from glmtune.generation.continuation import Reply
from glmtune.generation.request import Request
from glmtune.tokenization.replies import ReplyStream


class Stream(Request):
    """A request that is detokenized at every step. Its text has any reasoning first, between markers."""

    def __init__(
        self, template: Template, prompt: Example, options: DecodingOptions, position_limit: int | None, number: int = 0
    ) -> None:
        super().__init__(template, prompt, options, position_limit, number)
        self._reader = ReplyStream(template, prompt, inline=True)
        self.delta = ""
        """What the latest step added to the text."""
        self.tokens = 0
        """Including the stop token."""

    @property
    def text(self) -> str:
        return self._reader.reply.text

    @property
    def stopped(self) -> bool:
        return self.reply is not None and self.reply.stopped

    def accept(self, reply: Reply | None) -> None:
        super().accept(reply)
        if source := reply or self.sampler:  # Any beam may yet win, so beams give no text until the end.
            self.delta = self._reader.push(source.ids[self.tokens :]).text
            self.delta += self._reader.finish(reply.stopped).text if reply else ""
            self.tokens = len(source.ids) + self.stopped
