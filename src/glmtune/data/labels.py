"""Tell whether a data set's replies are a small set of short labels."""

from collections import Counter
from collections.abc import Iterable, Sequence

from glmtune.core.chat.conversation import Conversation, Message
from glmtune.core.chat.reasoning import Markers, split_reasoning

MAX_LABELS, MAX_LABEL_CHARACTERS = 256, 64
_FEW_LABELS = 10


def labels_of(conversations: Sequence[Conversation], markers: Markers | None) -> list[str]:
    """The labels that the trained replies give, as `find_labels` tells them.

    They are saved with the weights. So many replies that seldom repeat, such as names, are not taken for labels.
    """
    labels = find_labels(
        _answer(message, markers) for each in conversations for message in each.messages if message.trained
    )
    return labels if len(labels) <= max(_FEW_LABELS, len(conversations) / 2) else []


def find_labels(texts: Iterable[str]) -> list[str]:
    """The distinct texts, sorted, if they are single short lines and some repeat. Otherwise none."""
    counts: Counter[str] = Counter()
    for text in texts:
        counts[text] += 1
        if not may_be_label(text) or len(counts) > MAX_LABELS:
            return []
    return sorted(counts) if counts.total() > len(counts) > 1 else []


def may_be_label(text: str) -> bool:
    return 0 < len(text) <= MAX_LABEL_CHARACTERS and "\n" not in text


def _answer(reply: Message, markers: Markers | None) -> str:
    if reply.calls or reply.metadata:
        return ""
    return (reply.content if reply.reasoning else split_reasoning(reply.content, markers).text).strip()
