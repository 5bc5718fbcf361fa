"""What a chat format writes around an answer, such as a header and any reasoning. It is read off probe replies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import NamedTuple
from weakref import WeakKeyDictionary

from glmtune.core.chat.conversation import Conversation, Message
from glmtune.core.chat.template import Template
from glmtune.core.errors import BadRecord
from glmtune.core.example import NO_TARGET, Example
from glmtune.generation.constraints import lark
from glmtune.generation.vocabulary import Vocabulary

_QUESTION = Message("user", "what")
_ANSWER, _REASONING = "sampleanswer", "samplereason"
_PROMPT_TAIL = 32
_KNOWN: WeakKeyDictionary[Template, list["Frame"]] = WeakKeyDictionary()


class Lead(NamedTuple):
    """Where in a reply its answer or its calls begin."""

    header: str
    """The spelling of what a plain answer starts with there."""
    after_reasoning: bool


@dataclass(frozen=True)
class Frame:
    """What surrounds an answer under one setting of the thinking switch, as `Vocabulary` spellings."""

    prompt_tail: tuple[int, ...]
    """The end of the generation prompt, last token first."""
    header: str | None
    """What precedes an answer without reasoning, or None if the format always writes a block for it."""
    reasoning: tuple[str, str, str] | None
    """What precedes reasoning, its closing marker, and what stands between that and the answer."""
    trailer: str
    """What stands between an answer and its stop token."""

    @property
    def end_of_reasoning(self) -> str:
        return self.reasoning[1] if self.reasoning else ""

    def around(self, rules: lark.Rules, body: Callable[[Lead], str]) -> str:
        """Return a whole reply's grammar. `body` gives that of what follows any reasoning."""
        ways = [] if self.header is None else [body(Lead(self.header, False))]
        if self.reasoning:
            before, marker, header = self.reasoning
            rest = body(Lead(header, True)) if header.strip() else f"{lark.GAP} {body(Lead('', True))}"
            ways.append(f"{lark.literal(before.rstrip())} {rules.text_until(marker)} {rest}")
        return f"{lark.either(ways)} ({lark.literal(self.trailer)})?"


def find_frames(template: Template) -> list[Frame]:
    if template not in _KNOWN:
        settings = (None, True, False) if template.can_stop_thinking else (None,)
        _KNOWN[template] = list(dict.fromkeys(_frame(template, thinks) for thinks in settings))
    return _KNOWN[template]


def frame_for(prompt: Example, frames: Sequence[Frame]) -> Frame:
    """Choose the frame whose prompt ends most like this one."""
    tail = _tail(prompt)
    return max(frames, key=lambda frame: len(commonprefix([tail, frame.prompt_tail])))  # noqa: RUF071  Not paths.


def _frame(template: Template, thinks: bool | None) -> Frame:
    vocabulary = Vocabulary.of(template)

    def written(reply: Message) -> str:
        ids = template.encode(Conversation((_QUESTION, reply), thinks=thinks)).target_ids
        return vocabulary.spell_ids(ids[ids != NO_TARGET].tolist())

    answer = Message("assistant", _ANSWER, trained=True)
    header, found, ending = written(answer).partition(_ANSWER)
    tail = _tail(template.prompt(Conversation((_QUESTION,), thinks=thinks)))
    plain = Frame(tail, header if found else "", None, ending[:-1])
    if not template.markers:
        return plain
    try:
        before, _, rest = written(replace(answer, reasoning=_REASONING)).partition(_REASONING)
    except BadRecord:  # The prompt has closed the block.
        return plain
    _, marker, after = rest.partition(_ANSWER)[0].partition(vocabulary.spell(template.markers.closing))
    if not marker:
        return plain
    return replace(plain, header=None if marker in header else header, reasoning=(before, marker, after))


def _tail(prompt: Example) -> tuple[int, ...]:
    return tuple(prompt.input_ids[: -_PROMPT_TAIL - 1 : -1].tolist())
