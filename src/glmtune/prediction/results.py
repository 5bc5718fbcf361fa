"""What a loaded model's `chat` and `predict` return."""

from collections.abc import Sequence
from typing import Any

from glmtune.prediction.answers import Answer


class ChatReply(str):
    """A reply's text, without its reasoning and its tool calls, which are attributes."""

    reasoning: str
    tool_calls: list[dict[str, Any]]
    """Each has a `name` and `arguments`."""
    is_cut_off: bool
    """Whether it reached `max_new_tokens`."""

    @classmethod
    def of(cls, answer: Answer) -> "ChatReply":
        reply = cls(answer.prediction or "")
        reply.reasoning, reply.tool_calls = answer.reasoning, answer.tool_calls or []
        reply.is_cut_off = answer.is_cut_off
        return reply

    @property
    def message(self) -> dict[str, Any]:
        """The whole reply as a message, to append to the dialogue."""
        calls = [{"type": "function", "function": call} for call in self.tool_calls]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": str(self)} | {name: value for name, value in more.items() if value}


class Predictions(list[str | None]):
    """Each record's prediction, in order, or None where it failed."""

    details: dict[str, Any]
    """The counts that the command gives, and the lists `reasoning`, `tool_calls` and `errors`."""

    @classmethod
    def of(cls, answers: Sequence[Answer], counts: dict[str, Any]) -> "Predictions":
        made = cls(answer.prediction for answer in answers)
        made.details = counts | {
            "reasoning": [answer.reasoning or None for answer in answers],
            "tool_calls": [answer.tool_calls for answer in answers],
            "errors": [answer.error or None for answer in answers],
        }
        return made
