"""Tell whether a data set's replies are a small set of short labels."""

from collections import Counter
from collections.abc import Iterable

from glmtune.core.chat.conversation import Conversation
from glmtune.core.chat.reasoning import Markers, split_reasoning

MAX_LABELS, MAX_LABEL_CHARACTERS = 256, 64


def labels_of(conversations: Iterable[Conversation], markers: Markers | None) -> list[str]:
    """The distinct replies, sorted, if they are single short lines and some repeat. Otherwise none."""
    counts: Counter[str] = Counter()
    for reply in (message for each in conversations for message in each.messages if message.trained):
        label = (reply.content if reply.reasoning else split_reasoning(reply.content, markers).text).strip()
        counts[label] += 1
        is_label = 0 < len(label) <= MAX_LABEL_CHARACTERS and "\n" not in label and not (reply.calls or reply.metadata)
        if not is_label or len(counts) > MAX_LABELS:
            return []
    return sorted(counts) if counts.total() > len(counts) > 1 else []
