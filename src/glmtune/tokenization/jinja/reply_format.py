"""Work out a chat template's `ReplyFormat`, from the replies that it writes."""

import json
from dataclasses import replace
from typing import Any

from glmtune.core.chat.conversation import Call, Conversation, Message
from glmtune.core.chat.parsing.notation import HERMES, CallNotation, ReplyFormat
from glmtune.core.chat.parsing.parser import ReplyParser
from glmtune.core.chat.parsing.scanner import Scanner
from glmtune.core.chat.reasoning import THINK
from glmtune.core.errors import BadRecord
from glmtune.tokenization.jinja.call_notation import SAMPLE_CALL, find_notations
from glmtune.tokenization.jinja.renderer import REPLY
from glmtune.tokenization.jinja.tool_format import ASKED, OFFER
from glmtune.tokenization.jinja.writer import Writer

_TEXT = REPLY["content"]
_ANSWER = Message("assistant", _TEXT)


def find_reply_format(writer: Writer, tokenizer: Any) -> ReplyFormat:
    own = [writer.notation.markers] if writer.notation else []
    header, *others = dict.fromkeys(_written(writer, _ANSWER, thinks).partition(_TEXT)[0] for thinks in (False, None))
    opening = writer.notation.before.lstrip() if writer.notation else ""
    form = ReplyFormat((), tuple(dict.fromkeys([*own, THINK])), opening, header, other_headers=tuple(others))
    if writer.tools.calls:
        calls = find_notations(lambda *calls: _written_calls(writer, calls, header))
        form = replace(form, calls=calls, turn_header=_turn_header(writer, calls[0]) if calls else "")
    if any("<|channel|>commentary" in each.opening for each in form.calls):  # gpt-oss's text before a call.
        form = replace(form, other_headers=(*others, "<|channel|>commentary<|message|>"))
    form = _with_tokens(form, writer, tokenizer)
    if not writer.tools.exists:
        # The tags were trained as ordinary text, but a tokenizer that has a token for one may yet give that.
        added = tokenizer.get_added_vocab()
        tags = {added[tag]: tag for tag in ("<tool_call>", "</tool_call>") if added.get(tag) in form.respelled}
        return replace(form, calls=HERMES, respelled={**form.respelled, **tags})
    return form if _reads_back(form, _written_calls(writer, (SAMPLE_CALL,), header)) else replace(form, calls=())


def _written(writer: Writer, reply: Message, thinks: bool | None = False) -> str:
    """Return a reply as the model would write it, less an empty block of reasoning and the stop token."""
    offer = [OFFER] if reply.calls and writer.tools.tools else []
    try:
        chat = writer.prepared(Conversation((*offer, ASKED, reply), thinks=thinks))
        whole = writer.reply(chat, writer.prompt(chat.before(-1)))
    except BadRecord:
        return ""
    text, _ = writer.endings.split(whole)
    return writer.notation.without_empty_block(text) if writer.notation else text


def _written_calls(writer: Writer, calls: tuple[Call, ...], header: str) -> str:
    text = _written(writer, Message("assistant", "", calls=calls))
    return text.removeprefix(header) if header.isspace() else text


def _turn_header(writer: Writer, notation: CallNotation) -> str:
    """Find what stands between a text and a call, beyond the call's own opening."""
    gap, name, _ = (
        _written(writer, replace(_ANSWER, calls=(SAMPLE_CALL,))).partition(_TEXT)[2].partition(SAMPLE_CALL.name)
    )
    gap = gap.removeprefix(writer.notation.markers.closing) if writer.notation else gap
    opening = notation.opening.strip()
    return gap.strip().removesuffix(opening).strip() if name and gap.strip().endswith(opening) else ""


def _with_tokens(form: ReplyFormat, writer: Writer, tokenizer: Any) -> ReplyFormat:
    """Add the control tokens that the format uses, and drop the others from replies."""
    frames = [frame for each in form.calls for frame in each.frames] + form.headers
    frames += [marker for each in form.markers[: bool(writer.notation)] for marker in (each.opening, each.closing)]
    pattern = writer.encoder.control_pattern
    controls = {writer.encoder.control_id(name): name for frame in frames for name in pattern.findall(frame)}
    # Where a header is a control token, so is its counterpart after the text, even if neither is flagged as special.
    hides_all = any(map(pattern.search, [form.header, *form.other_headers]))
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder().items()
    hidden = (token for token, each in added if each.special or (hides_all and pattern.fullmatch(each.content)))
    return replace(form, controls=controls, respelled={token: "" for token in hidden if token not in controls})


def _reads_back(form: ReplyFormat, written: str) -> bool:
    """Whether the notation is understood. If not, it is better to offer no tools than to misread calls."""
    parser = ReplyParser(form, False, "[]")
    deltas = [parser.feed(Scanner(form.controls.values()).split(written)), parser.finish(True)]
    calls = [(call.name, json.loads(call.arguments)) for delta in deltas for call in delta.calls]
    return calls == [(SAMPLE_CALL.name, json.loads(SAMPLE_CALL.arguments))]
