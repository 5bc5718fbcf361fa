"""Write Ollama's Modelfile, with a Go template built from the text that the Jinja template puts around messages."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jinja2 import TemplateError

from glmtune.core.chat.reasoning import Markers
from glmtune.exporting.gguf.prompts import ChatTemplate
from glmtune.tokenization.jinja.renderer import Entry

# Stand-ins for the system prompt, a message and the number of a round. No template changes or escapes them.
_SYSTEM, _MESSAGE, _ROUND = "Qzsystemzq", "Qzmessagezq", "Qzroundzq"
_ACTIONS = {_SYSTEM: "{{- $.System }}", _ROUND: "{{- len $round }}"}
_LOOP = """\
{{{{- $round := "" }}}}
{{{{- range $i, $message := .Messages }}}}
{{{{- $last := eq (len (slice $.Messages $i)) 1 }}}}
{{{{- if eq .Role "assistant" }}}}
{reply}
{{{{- .Content }}}}
{{{{- else if ne .Role "system" }}}}
{{{{- $round = print $round "." }}}}
{question}
{{{{- .Content }}}}
{{{{- if $last }}}}
{ending}
{{{{- end }}}}
{{{{- end }}}}
{{{{- end }}}}"""


class _Frames(NamedTuple):
    """The text before each kind of message, and after the last."""

    only_question: str
    first_question: str
    next_question: str
    last_question: str
    reply: str
    ending: str

    def around(self, rounds: int) -> str:
        """Return the prompt of a chat with this many questions."""
        questions = [self.first_question, *[self.next_question] * (rounds - 2), self.last_question]
        frames = [self.only_question] if rounds == 1 else questions
        turns = (frame.replace(_ROUND, str(number)) + _MESSAGE for number, frame in enumerate(frames, start=1))
        return (self.reply + _MESSAGE).join(turns) + self.ending


def modelfile(
    chat: ChatTemplate, model_file: str, opening: str, stops: Sequence[str], markers: Markers | None
) -> tuple[str, list[str]]:
    """Return the Modelfile, and how Ollama will differ from training. Ollama itself adds `opening` to each prompt."""
    variants, is_exact = {}, True
    for has_system in (True, False):
        for thinks in (True, False):
            variants[has_system, thinks], fits = _frames(chat, has_system, thinks, opening)
            is_exact &= fits

    def frame(field: str) -> str:
        def for_thinking(thinks: bool) -> str:
            return _choice("$.System", *(_actions(getattr(variants[each, thinks], field)) for each in (True, False)))

        return _choice("and $.IsThinkSet (not $.Think)", for_thinking(False), for_thinking(True))

    first = _choice("$last", frame("only_question"), frame("first_question"))
    later = _choice("$last", frame("last_question"), frame("next_question"))
    reply = frame("reply")
    if markers and not chat.keeps_thinking_off and re.fullmatch(r'[^"{}\s]+', markers.opening + markers.closing):
        # Ollama learns the markers of reasoning from the text beside this field.
        reply += (
            f"\n{{{{- if and $last .Thinking }}}}{markers.opening}{{{{ .Thinking }}}}{markers.closing}{{{{ end }}}}"
        )
    template = _LOOP.format(reply=reply, question=_choice("eq (len $round) 1", first, later), ending=frame("ending"))
    lines = [f"FROM ./{model_file}", f'TEMPLATE """{template}"""']
    system = chat.framing.system
    if system and _survives(system):  # Otherwise the template alone holds it.
        lines.append(f'SYSTEM """{system}"""')
    lines += [
        f'PARAMETER stop """{name}"""' if '"' in name else f'PARAMETER stop "{name}"'
        for name in filter(_survives, stops)
    ]
    lines += ["# Greedy decoding, as in glmtune chat.", "PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    return "\n".join(lines) + "\n", _differences(chat, is_exact)


def _frames(chat: ChatTemplate, has_system: bool, thinks: bool, opening: str) -> tuple[_Frames, bool]:
    """Return the text around the messages, and whether it gives the Jinja template's prompts for longer chats too."""

    def prompt(rounds: int) -> str:
        roles = ["user", *["assistant", "user"] * (rounds - 1)]
        entries: list[Entry] = [{"role": "system", "content": _SYSTEM}] * has_system
        entries += [{"role": role, "content": _MESSAGE} for role in roles]
        return chat.render(entries, enable_thinking=thinks).removeprefix(opening)

    try:
        prompts = {rounds: prompt(rounds) for rounds in range(1, 5)}
    except TemplateError:
        if has_system:  # As in Gemma 2. It is better to put it before the question than to lose it.
            plain, fits = _frames(chat, False, thinks, opening)
            before = {name: f"{getattr(plain, name)}{_SYSTEM}\n\n" for name in ("only_question", "first_question")}
            return plain._replace(**before), fits
        only, ending = prompt(1).split(_MESSAGE, 1)
        return _Frames(only, only, only, only, ending, ending), False
    only, _, ending = prompts[1].partition(_MESSAGE)
    parts = prompts[4].split(_MESSAGE)
    if len(parts) != 8:  # The template drops or repeats messages.
        return _Frames(only, only, only, only, ending, ending), False
    first, reply, second, _, third, _, last, _ = parts
    if second != third:  # ChatGLM2 numbers its rounds.
        second, last = _numbered(second, third, 2), _numbered(last, prompts[3].split(_MESSAGE)[-2], 4)
    frames = _Frames(only, first, second, last, reply, ending)
    return frames, all(frames.around(rounds) == text for rounds, text in prompts.items())


def _numbered(frame: str, other: str, number: int) -> str:
    """Mark where a frame has its round's number, and another round's frame differs."""
    return "".join(
        _ROUND if a != b and a == str(number) else a for a, b in zip(frame, other.ljust(len(frame)), strict=False)
    )


def _choice(condition: str, then: str, otherwise: str) -> str:
    if then == otherwise:
        return then
    return f"{{{{- if {condition} }}}}\n{then}\n{{{{- else }}}}\n{otherwise}\n{{{{- end }}}}"


def _actions(frame: str) -> str:
    """Write text as Go's string constants, in which braces, quotes and white space mean nothing."""
    parts = filter(None, re.split(f"({_SYSTEM}|{_ROUND})", frame))
    return "".join(_ACTIONS.get(part) or f"{{{{- {_go_string(part)} }}}}" for part in parts)


def _go_string(text: str) -> str:
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in quoted)


def _survives(text: str) -> bool:
    """Whether a Modelfile can quote a text. It has no escapes, and its parser drops what is not printable."""
    return '"""' not in text and text.replace("\n", "").replace("\t", "").isprintable()


def _differences(chat: ChatTemplate, is_exact: bool) -> list[str]:
    def prompt(content: str, **kwargs: Any) -> str:
        return chat.render([{"role": "user", "content": content}], **kwargs)

    found = []
    if not is_exact:
        found.append(
            "The Modelfile's template gives training's prompt only for a single question. llama.cpp has the full one."
        )
    if prompt(f"{_MESSAGE} \n") == prompt(_MESSAGE):
        found.append("The chat template trims white space around a message, and the Modelfile's cannot.")
    if chat.framing.usage.tools not in ("none", "unknown"):
        found.append("It was trained with tools, and the Modelfile's template has none. Use llama-server for tools.")
    return found
