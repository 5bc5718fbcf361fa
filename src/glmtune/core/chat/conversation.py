"""A record as a dialogue, before any model's template is applied."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

Role = Literal["system", "user", "assistant", "observation"]


class Call(NamedTuple):
    name: str
    arguments: str
    """A JSON object. For a template that names a call by its `metadata`, it may be any text."""


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: str
    trained: bool = False
    metadata: str = ""
    """In a reply, the name of the tool that it calls."""
    tools: str = ""
    """In a system message, the tools on offer, as a JSON list."""
    calls: tuple[Call, ...] = ()
    """In a reply, what it calls after its content. GLM's templates take `metadata` instead."""
    uncut: bool = False
    """Whether the content holds calls or tools, and so must not be truncated."""
    reasoning: str = ""
    """In a reply, what the model thinks before it answers, without any markers."""
    inline: bool = False
    """Whether the reasoning came from the content. Both then keep their white space."""

    @property
    def text(self) -> str:
        """The reply as displayed: no reasoning, and each call after its tool's name."""
        own = f"{self.metadata}\n{self.content}" if self.metadata else self.content
        return "\n".join(filter(None, [own, *(part for call in self.calls for part in call)]))


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: tuple[Message, ...]
    origin: str = ""
    """The record's `file:line`."""
    template_kwargs: str = ""
    """The record's `chat_template_kwargs`, as a JSON object."""
    thinks: bool | None = None
    """Whether thinking is on, unless `template_kwargs` say. None leaves it to the template."""

    @property
    def trained_indices(self) -> list[int]:
        return [index for index, message in enumerate(self.messages) if message.trained]

    @property
    def uses_tools(self) -> bool:
        return any(each.tools or each.calls or each.metadata or each.role == "observation" for each in self.messages)

    def before(self, index: int) -> "Conversation":
        return replace(self, messages=self.messages[:index])

    def only_reply(self, index: int) -> "Conversation":
        """Cut after the reply at `index`, and train on that reply alone."""
        context = tuple(replace(message, trained=False) for message in self.messages[:index])
        return replace(self, messages=(*context, self.messages[index]))

    def framed(self, system: str | None, prompt_prefix: str | None) -> "Conversation":
        """Add a system prompt if there is none, and prefix the first question."""
        messages = list(self.messages)
        roles = [message.role for message in messages]
        if prompt_prefix and "user" in roles:
            first = roles.index("user")
            messages[first] = replace(messages[first], content=prompt_prefix + messages[first].content)
        if system and "system" not in roles:
            messages.insert(0, Message("system", system))
        elif system and messages[0].tools and not messages[0].content:
            messages[0] = replace(messages[0], content=system)
        return replace(self, messages=tuple(messages))


class Judged(NamedTuple):
    """A record of preference data: a chosen and then a rejected reply, or one reply with its label."""

    conversations: tuple[Conversation, ...]
    """The prompt with each reply. Only the reply is trained."""
    labels: tuple[bool, ...]
    """Whether each reply is desirable."""

    @property
    def origin(self) -> str:
        return self.conversations[0].origin
