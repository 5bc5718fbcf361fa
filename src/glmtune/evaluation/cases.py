"""The records to answer, each with its reference reply and the kind of task that this shows."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from glmtune.core.chat.conversation import Conversation, Message
from glmtune.core.chat.parsing.parser import ReplyParser
from glmtune.core.chat.parsing.reply import ParsedReply
from glmtune.core.chat.parsing.scanner import Scanner
from glmtune.core.chat.reasoning import split_reasoning
from glmtune.core.chat.template import Template
from glmtune.data.labels import find_labels, may_be_label
from glmtune.evaluation.structured import is_json
from glmtune.tokenization.replies import tools_of

Kind = Literal["labels", "json", "calls", "prose"]

# Among prose, a short reply is a label if it comes this often, and if such replies make up this share.
_MIN_REPEATS, _MIN_SHARE = 3, 0.2


@dataclass(frozen=True)
class Case:
    asked: Conversation
    """The record up to the reply that is to be generated."""
    reference: ParsedReply
    tools: str
    """What to parse the reply with."""
    kind: Kind
    is_last: bool = True
    """Whether the reply ends its record. An earlier one is scored only as a call."""

    @property
    def question(self) -> str:
        return self.asked.messages[-1].text if self.asked.messages else ""


def cases_of(conversations: Sequence[Conversation], template: Template, trained_labels: Collection[str]) -> list[Case]:
    """Split each record's last reply off, and tell its kind. After these cases come those of earlier calls."""
    cases = [_case(each, template) for each in conversations]
    loops = [each for each, case in zip(conversations, cases, strict=True) if case.tools and case.kind != "calls"]
    cases += [call for each in loops if (call := _last_call(each, template))]
    labels = _labels([case.reference.text.strip() for case in cases if case.kind == "prose"], set(trained_labels))
    return [
        replace(case, kind="labels") if case.kind == "prose" and case.reference.text.strip() in labels else case
        for case in cases
    ]


def _last_call(conversation: Conversation, template: Template) -> Case | None:
    """A record of a whole tool loop ends with the answer in words, which shows nothing of how the model calls."""
    messages = conversation.messages
    for end in range(len(messages), 1, -1):
        if messages[end - 1].trained:
            case = _case(replace(conversation, messages=messages[:end]), template)
            if case.kind == "calls":
                return replace(case, is_last=False)
    return None


def _case(conversation: Conversation, template: Template) -> Case:
    messages, start, tools = conversation.messages, -1, tools_of(conversation)
    # In ChatGLM3 each call is a message of its own, but the model writes a whole turn at once.
    while messages[start].metadata and len(messages) > -start and messages[start - 1].role == "assistant":
        start -= 1
    parts = [_reference(message, template, tools) for message in messages[start:]]
    reference = replace(ParsedReply.joined(parts), text="\n".join(filter(None, (part.text for part in parts))))
    kind: Kind = "calls" if reference.calls else "json" if is_json(reference.text) else "prose"
    return Case(conversation.before(start), reference, tools, kind)


def _reference(reply: Message, template: Template, tools: str) -> ParsedReply:
    """Read a record's reply as a generated one is read, without its reasoning."""
    answer = reply.content.lstrip() if reply.reasoning else split_reasoning(reply.content, template.markers).text
    reply = replace(reply, content=answer)
    if reply.calls and all(is_json(call.arguments) for call in reply.calls):
        return ParsedReply(text=answer, calls=reply.calls)
    if tools and not reply.calls:  # It may have calls in the model's notation.
        form = template.reply_format
        parser = ReplyParser(form, False, tools)
        header = form.header if form.header.isspace() and not reply.metadata else ""
        controls = form.controls.values() if template.allows_special_tokens else ()
        parsed = ParsedReply.joined([parser.feed(Scanner(controls).split(header + reply.text)), parser.finish(True)])
        if parsed.calls:
            return parsed
    return ParsedReply(text=reply.text)


def _labels(texts: list[str], trained: set[str]) -> set[str]:
    """Pick the texts that are labels: all of them, those of a trained classifier, or the frequent ones among prose."""
    if labels := find_labels(texts):
        return set(labels)
    short = Counter(filter(may_be_label, texts))
    if 2 * sum(short[label] for label in trained) > short.total():  # A small test set need not repeat any.
        return set(short)
    frequent = [text for text in short.elements() if short[text] >= _MIN_REPEATS]
    return set(find_labels(frequent)) if len(frequent) >= _MIN_SHARE * len(texts) else set()
