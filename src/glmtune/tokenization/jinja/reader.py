"""Turn the tokens that a model generated after a chat prompt into the text of its reply."""

from collections.abc import Callable, Sequence

from glmtune.core.chat.conversation import Conversation, Message
from glmtune.core.chat.reasoning import THINK
from glmtune.tokenization.jinja.renderer import REPLY
from glmtune.tokenization.jinja.tool_format import ASKED
from glmtune.tokenization.jinja.writer import Writer

_TAIL_IDS = 32


class Reader:
    """Decodes replies, keeping reasoning. Control-token markers are shown as `<think>`."""

    def __init__(self, writer: Writer, decode: Callable[[Sequence[int], bool], str]) -> None:
        self._decode, self._notation, self._controls = decode, writer.notation, writer.encoder.control_pattern
        self._headers: dict[bool, set[str]] = {False: set(), True: set()}
        """What the model writes before a plain answer, by whether its prompt opened the reasoning."""
        for thinks in (None, True, False) if writer.switch else (None,):
            chat = writer.prepared(Conversation((ASKED, Message("assistant", REPLY["content"])), thinks=thinks))
            prompt = writer.prompt(chat.before(-1))
            self._headers[self._opens(prompt)].add(writer.reply(chat, prompt).partition(REPLY["content"])[0])
        headers = self._headers[False] | self._headers[True]
        self._sees_controls = writer.has_control_markers or any(map(self._controls.search, headers))
        self._translations: dict[str, str] = {}
        if writer.notation and writer.has_control_markers:
            own = writer.notation.markers
            closings = dict.fromkeys((own.closing + own.answer_header, own.closing), THINK.closing)
            self._translations = {own.opening: THINK.opening} | closings

    def opens_reasoning(self, prompt_ids: Sequence[int]) -> bool:
        return self._opens(self._decode(prompt_ids[-_TAIL_IDS:], True))

    def may_be_header(self, ids: Sequence[int], opened: bool) -> bool:
        text = self._decode(ids, self._sees_controls)
        return any(header.startswith(text) for header in self._headers[opened] if header)

    def text(self, ids: Sequence[int], opened: bool) -> str:
        text = self._decode(ids, self._sees_controls)
        header = max(filter(text.startswith, self._headers[opened]), key=len, default="")
        if header:
            text = text.removeprefix(header)
        elif opened and self._notation:
            text = self._notation.before.lstrip() + text
        if not self._sees_controls:
            return text
        # A marker of several tokens shows nothing until it is whole, so that streamed text only grows.
        starts = (match.start() for match in self._controls.finditer(text))
        unfinished = (at for at in starts if any(_is_start_of(text[at:], marker) for marker in self._translations))
        text = text[: next(unfinished, None)]
        for marker, shown in self._translations.items():
            text = text.replace(marker, shown)
        return self._controls.sub(lambda match: match[0] if match[0] in self._translations.values() else "", text)

    def _opens(self, prompt: str) -> bool:
        return bool(self._notation and self._notation.state_after(prompt) == "open")


def _is_start_of(text: str, marker: str) -> bool:
    return text != marker and marker.startswith(text)
