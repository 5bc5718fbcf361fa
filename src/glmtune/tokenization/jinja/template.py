"""The `Template` for a Jinja chat template. Targets are what follows each generation prompt."""

import hashlib
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from itertools import pairwise
from typing import Any

from glmtune.core.chat.conversation import Conversation
from glmtune.core.chat.parsing.notation import ReplyFormat
from glmtune.core.chat.template import Template, TextFormat
from glmtune.core.chat.tools import as_text
from glmtune.core.errors import BadRecord
from glmtune.core.example import Example, causal_example
from glmtune.tokenization.jinja.renderer import QUESTION, opening_ids
from glmtune.tokenization.jinja.reply_format import find_reply_format
from glmtune.tokenization.jinja.thinking import SWITCHES, thinking_asked
from glmtune.tokenization.jinja.writer import Writer
from glmtune.tokenization.replies import reply_text

_TAIL_IDS = 32
_TURN_ENDS = (
    "After text beside a call, the chat template closes the model's turn, so the next reply is trained outside any turn"
)


class JinjaTemplate(Template):
    position_step = (1,)

    def __init__(self, name: str, tokenizer: Any, declared_stops: set[int], today: date) -> None:
        self.name = name
        self.tokenizer = tokenizer
        self._size = len(tokenizer)
        self.writer = writer = Writer(tokenizer, declared_stops, today)
        self._encoder = writer.encoder
        self.stop_ids = writer.endings.stop_ids
        closing = writer.endings.terminator if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        self.text_format = TextFormat(tuple(opening_ids(tokenizer)), closing)
        self.control_names = writer.encoder.control_pattern
        self.markers = writer.notation.markers if writer.notation else None
        self.has_tool_format = writer.tools.exists
        self.has_thinking_switch = bool(writer.switch and not writer.switch.is_budget)
        self.can_stop_thinking = bool(writer.switch)
        self._opens_by_default = bool(
            writer.notation and writer.notation.state_after(writer.renderer.render([QUESTION], True)) == "open"
        )

    def allow_special_tokens(self) -> None:
        self.allows_special_tokens = self._encoder.reads_control_names = True

    def encode(self, conversation: Conversation) -> Example:
        sections = self._sections(conversation)
        if sections is None:
            raise BadRecord("the chat template rewrites earlier replies")
        return self._example(sections, conversation)

    def prompt(self, conversation: Conversation) -> Example:
        chat = self.writer.prepared(conversation)
        self.writer.check_prompt(chat, prompt := self.writer.prompt(chat))
        return self._example([prompt], conversation)

    def is_one_sequence(self, conversation: Conversation) -> bool:
        return len(conversation.trained_indices) == 1 or self._sections(conversation) is not None

    def with_tools(self, conversation: Conversation) -> Conversation:
        if self.has_tool_format:
            return self.writer.tools.adapt(conversation)
        return as_text(conversation, self.writer.keeps_system)

    def format_warnings(self, conversation: Conversation) -> list[str]:
        has_both = any(message.calls and message.content.strip() for message in conversation.messages[:-1])
        return [_TURN_ENDS] if has_both and self.writer.ends_turn_at_text_beside_a_call else []

    def thinking_asked(self, kwargs: Mapping[str, Any]) -> bool | None:
        return thinking_asked(kwargs)

    def unused_kwargs(self, kwargs: Mapping[str, Any]) -> list[str]:
        # Any template's name for the switch sets this one's. Without one, a model that never reasons is off already.
        is_obeyed = self.writer.switch or (not self.markers and thinking_asked(kwargs) is False)
        switches = {switch.name for switch in SWITCHES} if is_obeyed else set()
        return [name for name in kwargs if name not in switches and not self.writer.renderer.mentions(name)]

    def expects_reasoning(self, thinks: bool | None) -> bool:
        if self.markers is None or (thinks is False and self.can_stop_thinking):
            return False
        return bool(thinks) or self._opens_by_default

    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        return self._encoder.encode_texts(texts)

    def fingerprint(self) -> str:
        renderer, tokenizer = self.writer.renderer, self.tokenizer
        settings = [renderer.source, renderer.clock, tokenizer.special_tokens_map, sorted(self.stop_ids)]
        settings += [self.writer.endings.of_answer, self.text_format, self.allows_special_tokens, self.learns_turn_end]
        return hashlib.sha256((repr(settings) + tokenizer.backend_tokenizer.to_str()).encode()).hexdigest()

    def round_trip(self, text: str) -> str:
        return self.decode(self._encoder.encode_text(text))

    @cached_property
    def reply_format(self) -> ReplyFormat:
        return find_reply_format(self.writer, self.tokenizer)

    def opens_reasoning(self, prompt: Example) -> bool:
        notation, end = self.writer.notation, prompt.input_ids[-_TAIL_IDS:].tolist()
        return bool(notation and notation.state_after(self.decode(end, show_special=True)) == "open")

    def reply_text(self, ids: Sequence[int], opened: bool = False) -> str:
        return reply_text(self, ids, opened)

    def split_text(self, text: str) -> list[str]:
        return self._encoder.split(text)

    def decode(self, ids: Sequence[int], show_special: bool = False) -> str:
        known = [token for token in ids if token < self._size]
        return self.tokenizer.backend_tokenizer.decode(known, skip_special_tokens=not show_special)

    def token_names(self) -> list[str]:
        return [self.tokenizer.backend_tokenizer.id_to_token(token) or "" for token in range(self._size)]

    def _example(self, sections: list[str], conversation: Conversation) -> Example:
        parts = self._encoder.encode(sections)
        if not parts[0]:
            raise BadRecord("the chat template puts nothing before the reply")
        learnt = [index % 2 == 1 for index, part in enumerate(parts) for _ in part]
        return causal_example([token for part in parts for token in part], learnt, conversation.origin)

    def _sections(self, conversation: Conversation) -> list[str] | None:
        """Return alternating context and replies, or None if the template rewrites history."""
        writer, chat = self.writer, self.writer.prepared(conversation)
        text, cuts = "", [0]
        for index in chat.trained_indices:
            prompt = writer.prompt(chat.before(index))
            if not prompt.startswith(text):
                return None
            following = next(iter(chat.messages[index + 1 :]), None)
            text = prompt + writer.reply(chat.before(index + 1), prompt, following)
            if self.learns_turn_end and text.endswith(writer.endings.of_answer):
                text += writer.endings.space_after
            cuts += [len(prompt), len(text)]
        writer.check_prompt(chat.before(index), prompt)  # The last has all the earlier ones in it.
        return [text[start:stop] for start, stop in pairwise(cuts)]
