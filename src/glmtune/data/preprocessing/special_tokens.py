"""Count control token names in the data, which are plain text by default."""

import logging
from dataclasses import dataclass

from glmtune.core.chat.conversation import Conversation, Judged
from glmtune.core.chat.template import Template
from glmtune.data.schemas.conversations import Document


@dataclass
class ControlTokenCount:
    names: int = 0
    records: int = 0
    first: str = ""
    """The first name found, and where."""

    def count(self, item: Conversation | Judged | Document, template: Template) -> None:
        if template.allows_special_tokens:
            return
        if isinstance(item, Judged):  # The prompt counts once.
            first, *others = item.conversations
            replies = (message for side in others for message in side.messages[side.trained_indices[0] :])
            item = Conversation((*first.messages, *replies), item.origin)
        texts = [item.text] if isinstance(item, Document) else [each.text + each.reasoning for each in item.messages]
        found = [name for text in texts for name in template.control_names.findall(text) if name != template.mask_token]
        if found:
            self.add(ControlTokenCount(len(found), 1, f"{found[0]} at {item.origin}"))

    def add(self, other: "ControlTokenCount") -> None:
        self.names += other.names
        self.records += other.records
        self.first = self.first or other.first

    def lines(self) -> list[tuple[int, str]]:
        if not self.names:
            return []
        names = f"{self.names} control token{'s' * (self.names > 1)}"
        records = f"{self.records} record{'s' * (self.records > 1)}"
        text = (
            f"The data spells out {names} in {records}, such as {self.first}. They are read as ordinary text. "
            "If it is formatted for this model already, --allow-special-tokens reads them as tokens."
        )
        return [(logging.WARNING, text)]
