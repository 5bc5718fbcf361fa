"""The prompt settings that all training records shared, which generation must repeat."""

import json
from dataclasses import replace
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from glmtune.core.chat.conversation import Conversation

ToolForm = Literal["none", "unknown", "bare", "typed", "mixed"]
"""A bare tool is a function's schema alone. A typed one wraps it, as OpenAI does: `{"type": "function", ...}`."""


class PromptSettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    thinks: bool | None = None
    """Whether thinking was on. None if the records differed, or left it to the chat template."""
    template_kwargs: dict[str, str | bool | int | float] = {}
    """The `chat_template_kwargs`, except the thinking switch."""
    tools: ToolForm = "none"

    def applied_to(self, conversation: Conversation) -> Conversation:
        """Apply to a generation prompt, whose own `chat_template_kwargs` win."""
        kwargs = self.template_kwargs | json.loads(conversation.template_kwargs or "{}")
        thinks = conversation.thinks if self.thinks is None else self.thinks
        return replace(
            conversation, thinks=thinks, template_kwargs=json.dumps(kwargs, ensure_ascii=False) if kwargs else ""
        )

    def shared_with(self, other: Self | None) -> "PromptSettings":
        if other is None or other == self:
            return self
        return PromptSettings(
            thinks=self.thinks if self.thinks == other.thinks else None,
            template_kwargs=dict(
                pair for pair in self.template_kwargs.items() if pair in other.template_kwargs.items()
            ),
            tools=_both(self.tools, other.tools),
        )

    def after(self, earlier: Self) -> Self:
        """Combine two trainings: the later one's thinking, and the tools of both."""
        return self.model_copy(update={"tools": _both(self.tools, earlier.tools)})


def _both(one: ToolForm, other: ToolForm) -> ToolForm:
    if one in ("none", other) or other == "none":
        return other if one == "none" else one
    return other if one == "unknown" else one if other == "unknown" else "mixed"
