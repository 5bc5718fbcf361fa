"""Tokenize preference data. The replies of a pair get the same prompt tokens, and are kept or skipped together."""

from dataclasses import replace

import numpy as np

from glmtune.core.chat.conversation import Conversation, Judged
from glmtune.core.errors import BadRecord
from glmtune.core.example import NO_TARGET, Example
from glmtune.data.preprocessing.long_records import Clipper, size_of
from glmtune.data.preprocessing.record_tokenizer import Encoded, RecordTokenizer, last_turn_length, whole_length
from glmtune.data.preprocessing.template_input import Adapted
from glmtune.data.preprocessing.truncation import Fitted, shorten_together
from glmtune.data.report import Omission


def adapt_judged(tokenizer: RecordTokenizer, record: Judged) -> list[Adapted]:
    """Adapt each reply's conversation. If one reply reasons, the prompt of both asks for that."""
    sides = [tokenizer.adapt(each) for each in record.conversations]
    if len({side.conversation.thinks for side in sides}) == 1:
        return sides
    thinking = replace(tokenizer, thinking="on")
    return [thinking.adapt(each) for each in record.conversations]


def encode_judged(tokenizer: RecordTokenizer, adapted: Judged) -> list[Encoded] | Omission:
    """Give an example for each reply, with its label as its reward. Raises `BadRecord`."""
    template, limit, origin = tokenizer.template, tokenizer.max_length, adapted.origin
    whole = [each.framed(None, tokenizer.prompt_prefix) for each in adapted.conversations]
    sides = [_clipped(each, Clipper(template, limit)) for each in whole]
    if any(last_turn_length(side) > limit for side in sides):
        most = max(len(side.messages) for side in sides)
        return tokenizer.too_long(origin, most, "over ") or tokenizer.no_room(origin)
    if not all(map(template.is_one_sequence, sides)):
        raise BadRecord(
            "has a reply of several turns, which this chat template cannot write as one sequence; "
            "end each reply with its first turn"
        )
    fitted = [Fitted(template.encode(side)) for side in sides]
    if _are_equal(fitted):
        return Omission(origin, "its replies are equal once tokenized")
    shares = [_size(side) / max(_size(uncut), 1) for side, uncut in zip(sides, whole, strict=True)]
    lengths = [whole_length(len(each.example), share) for each, share in zip(fitted, shares, strict=True)]
    if any(len(each.example) > limit for each in fitted):
        if omission := tokenizer.too_long(origin, max(lengths), "about " * (min(shares) < 1)):
            return omission
        if not (fitted := shorten_together(sides, template.encode, template.split_text, limit)):
            return tokenizer.no_room(origin)
        if _are_equal(fitted):
            return Omission(origin, f"its replies are equal once cut to --max-length {limit}")
    if len({_prompt_ids(each.example) for each in fitted}) > 1:
        raise BadRecord("the chat template writes its prompt differently for each reply")
    return [
        Encoded(replace(each.example, reward=float(label)), length, each.reply_cut)
        for each, length, label in zip(fitted, lengths, adapted.labels, strict=True)
    ]


def _clipped(conversation: Conversation, clipper: Clipper) -> Conversation:
    """Clip the prompt apart from the reply, so that what is left of it does not depend on the reply."""
    start = conversation.trained_indices[0]
    prompt = clipper.conversation(conversation.before(start))
    reply = clipper.texts(replace(conversation, messages=conversation.messages[start:]))
    return replace(conversation, messages=prompt.messages + reply.messages)


def _size(conversation: Conversation) -> int:
    return sum(map(size_of, conversation.messages))


def _are_equal(sides: list[Fitted]) -> bool:
    return len(sides) > 1 and np.array_equal(sides[0].example.input_ids, sides[1].example.input_ids)


def _prompt_ids(example: Example) -> bytes:
    if not example.target_count:
        raise BadRecord("the chat template leaves out a reply")
    return example.input_ids[: np.argmax(example.target_ids != NO_TARGET) + 1].tobytes()
