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
    """Its content spells out calls or tools, so part of it is of no use."""
    reasoning: str = ""
    """In a reply, what the model thinks before it answers, without any markers."""
    inline: bool = False
    """The record had the reasoning in its content, in the model's own markers. Both parts keep their white space."""

    @property
    def text(self) -> str:
        """A reply as it is shown, without its reasoning: a call opens with its tool's name."""
        own = f"{self.metadata}\n{self.content}" if self.metadata else self.content
        return "\n".join(filter(None, [own, *(part for call in self.calls for part in call)]))


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: tuple[Message, ...]
    origin: str = ""
    """Where it came from, as `file:line`."""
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
        """Ends at the reply at `index`, and trains on that one alone."""
        context = tuple(replace(message, trained=False) for message in self.messages[:index])
        return replace(self, messages=(*context, self.messages[index]))

    def framed(self, system: str | None, prompt_prefix: str | None) -> "Conversation":
        """With a system prompt unless it has its own, and a prefix on its first question."""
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
