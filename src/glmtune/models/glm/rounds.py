"""The `[Round i]` text of ChatGLM-6B and ChatGLM2."""

from collections.abc import Sequence

from glmtune.core.chat.conversation import Message


def rounds_text(messages: Sequence[Message], gap: str, first_number: int, bare_without_history: bool) -> str:
    """Render a chat up to the next reply. There is no system role, so system text comes first."""
    parts = [message.content for message in messages if message.role == "system" and message.content]
    rounds: list[tuple[str, str]] = []
    asked: list[str] = []
    for message in messages:
        if message.role == "user":
            asked.append(message.content)
        elif message.role == "assistant":
            rounds.append(("\n".join(asked), message.content))
            asked = []
    if bare_without_history and not rounds:
        return gap.join(parts + asked)
    for number, (question, answer) in enumerate([*rounds, ("\n".join(asked), "")], start=first_number):
        parts.append(f"[Round {number}]{gap}问：{question}{gap}答：{answer}")
    return gap.join(parts)
