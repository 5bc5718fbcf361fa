"""Prompts of plain text, with no chat template."""

from glmtune.core.chat.conversation import Conversation, Message
from glmtune.core.chat.template import Template
from glmtune.core.example import Example, causal_example


class PlainText:
    """Builds prompts with only the tokens that the tokenizer adds to any text."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self.is_continued = len(template.position_step) == 1
        """Whether the model continues the text, rather than filling a blank."""

    def prompt(self, text: str, origin: str) -> Example:
        if not self.is_continued:  # These formats add nothing but the blank to a lone question.
            return self._template.prompt(Conversation((Message("user", text),), origin))
        ids = [*self._template.text_format.opening, *self._template.encode_texts([text])[0]]
        return causal_example(ids, [False] * len(ids), origin)
