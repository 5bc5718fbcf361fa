"""The layouts recognized by column names. The first that fits wins."""

from dataclasses import replace
from itertools import product
from typing import Any

from glmtune.data.schemas.columns import plain
from glmtune.data.schemas.layouts import Columns, Layout, Messages, Text
from glmtune.data.schemas.messages.reasoning import REASONING_FIELDS
from glmtune.data.settings import ReadSettings

_PROMPTS = ("instruction", "question", "prompt", "query", "input")
_REPLIES = ("answer", "response", "output", "completion")
_RARER_PROMPTS = ("problem", "inputs", "input_text", "question_text", "user_input", "user_prompt")
_RARER_REPLIES = ("target", "solution", "reply", "targets", "outputs", "target_text", "output_text", "answer_text")
_OTHER_PAIRS = (
    *(("src", "tgt"), ("src", "trg"), ("source_text", "target_text"), ("context", "response")),
    *product(("human", "user"), ("assistant", "gpt", "bot")),
    *product(("text", "article", "document", "dialogue"), ("summary",)),
    ("article", "highlights"),
)
# Alone, these are the prompt. Beside another prompt, they are more likely its background, or where it is from.
_LONE_PROMPTS = {"input": 1, "text": 2, "content": 2, "user": 3, "context": 4, "src": 5, "source": 5}


def _question(prompt: str, reply: str) -> Columns:
    """Make a prompt/reply layout with optional context columns."""
    before = ("context",) if prompt in _PROMPTS else ("instruction", "context")
    after = ("question", "input") if prompt == "instruction" else ("input",)
    # A prompt made from a pattern often has these in it. Stored runs have the others joined in any case.
    always = ("context", "input") if prompt == "instruction" else ("context",)
    quoted = tuple(name for name in (*before, *after) if name not in always)
    return Columns(f"{prompt}/{reply}", (prompt,), reply, before, after, quoted)


def _task(name: str, prompt: str, reply: str, yields_to: tuple[str, ...] = ()) -> Columns:
    """Make a text-to-text layout with an optional instruction."""
    return Columns(name, (prompt,), reply, ("instruction",), unless_quoted=("instruction",), yields_to=yields_to)


# New layouts go last: a file that an earlier one fits must keep its tokens, or its runs could not be resumed.
_KNOWN: tuple[Columns | Messages, ...] = (
    Messages("messages", ("messages",)),
    replace(_question("instruction", "output"), name="Alpaca", unless_quoted=("context", "question")),
    replace(_question("prompt", "response"), unless_quoted=("context", "input")),
    _task("ADGEN", "content", "summary"),
    _task("context/target", "context", "target", yields_to=("question", "prompt", "query", "input", "problem")),
    _task("source/target", "source", "target", yields_to=("question", "query", "input", "problem")),
    Messages("ShareGPT", ("conversations",)),
    Messages("paragraph", ("paragraph",)),
    *(_question(*pair) for pair in product(_PROMPTS, _REPLIES)),
    *(_question(*pair) for pair in product(_PROMPTS, _RARER_REPLIES)),
    # Beside a worked `solution`, the `answer` to a `problem` is only its last line.
    *(_question(*pair) for pair in product(_RARER_PROMPTS, dict.fromkeys(("solution", *_REPLIES, *_RARER_REPLIES)))),
    *(_question(*pair) for pair in _OTHER_PAIRS),
    replace(_question("q", "a"), never_with=("b",)),  # There, A is an exam's first choice.
    *(Messages(name, (name,)) for name in ("dialog", "dialogue", "turns")),
)


def candidate_layouts(settings: ReadSettings) -> list[Layout]:
    """The layouts to try in turn: those of the result's training, then the known ones, with the user's names."""
    known = named_layouts(settings)
    if not (trained := settings.trained) or not trained.options:
        return known
    layouts = list(dict.fromkeys([*named_layouts(as_trained(settings)), *known]))
    if any(plain(name) == "text" for name in trained.prompt_column):  # Without its reply, that is not plain text.
        return [each for each in layouts if not (isinstance(each, Text) and each.alone and settings.is_sft)]
    return layouts


def as_trained(settings: ReadSettings) -> ReadSettings:
    """Take the column options that are not given from the result's training."""
    remembered: dict[str, Any] = settings.trained.options if settings.trained else {}
    if settings.text_column:
        remembered = {}
    elif settings.prompt_column or settings.response_column:
        remembered.pop("text_column", None)
    unset = {name: value for name, value in remembered.items() if getattr(settings, name) in (None, (), [])}
    return replace(settings, **unset)


def prompt_layouts(settings: ReadSettings) -> tuple[list[Layout], list[Layout], list[Layout]]:
    """The layouts of prompts, best first: as named or as trained, known ones with a reply, known ones without."""
    named, pairs = as_trained(settings), settings.trained.layouts if settings.trained else ()
    columns = [each for each in named_layouts(named) if isinstance(each, Columns)]
    used = [each for pair in pairs for each in columns if (each.prompt, each.response) == (pair.prompt, pair.response)]
    first: list[Layout] = [*_unanswered(columns if named.prompt_column else used)]
    if named.text_column:
        first = [Text((named.text_column,)), *(first if not settings.text_column else ())]
    if settings.prompt_column or settings.text_column:
        return first, [], []
    known = [*named_layouts(settings), *(each for each in _KNOWN if isinstance(each, Messages))]
    whole: list[Layout] = [each for each in known if not isinstance(each, Text)]
    # With the reply's column named, no layout takes that for a prompt, or joins it to one.
    lone = unanswered_layouts(replace(settings, response_column=named.response_column))
    return first, whole, [each for each in lone if isinstance(each, Columns)]


def unanswered_layouts(settings: ReadSettings) -> list[Columns | Messages]:
    """The layouts of a prompt that has no reply beside it, the likeliest first."""
    known = named_layouts(settings)
    ranked = [each for each in known if isinstance(each, Columns)]
    ranked.sort(key=lambda each: _LONE_PROMPTS.get(each.prompt[0], 0))
    lists = [each for each in known if isinstance(each, Messages)]
    usual = [each for each in lists if each.required[0] in ("messages", "conversations")]
    return [*usual, *_unanswered(ranked), *(each for each in lists if each not in usual)]


def reasoning_fields(settings: ReadSettings) -> tuple[str, ...]:
    column = settings.reasoning_column
    return REASONING_FIELDS if column is None else (column,) * bool(column)


def _unanswered(layouts: list[Columns]) -> list[Columns]:
    """The first layout for each prompt, with no need of a reply."""
    first: dict[tuple[str, ...], Columns] = {}
    for layout in layouts:
        first.setdefault(layout.prompt, replace(layout, needs_response=False, yields_to=()))
    return list(first.values())


def named_layouts(settings: ReadSettings) -> list[Layout]:
    texts: list[Layout] = [Text((settings.text_column,))] if settings.text_column else []
    if not settings.is_sft:
        return texts or [Text(("text",)), Text(("content",), alone=True)]
    named: dict[str, Any] = {}
    if settings.prompt_column:
        named |= {"name": "named columns", "prompt": tuple(settings.prompt_column), "before": (), "after": ()}
        named |= {"yields_to": ()}
    if settings.response_column:
        named |= {"name": "named columns", "response": settings.response_column, "never_with": ()}
    if settings.history_column:
        named |= {"history": settings.history_column, "needs_history": True}
    known = [replace(layout, **named) for layout in _KNOWN if isinstance(layout, Columns)] if named else list(_KNOWN)
    if not (settings.prompt_column and settings.response_column):
        known = [layout for layout in known if len(set(layout.required)) == len(layout.required)]
    dialogues = dict.fromkeys(_with_reasoning_column(layout, reasoning_fields(settings)) for layout in known)
    return [*dialogues, *texts] if named else [*texts, *dialogues, Text(("text",), alone=True)]


def _with_reasoning_column(layout: Columns | Messages, reasoning: tuple[str, ...]) -> Columns | Messages:
    """Apply `--reasoning-column`, and give no column two roles."""
    layout = replace(layout, reasoning=tuple(name for name in reasoning if name not in layout.required))
    if isinstance(layout, Messages):
        return layout
    taken = (*layout.required, *reasoning)
    before, after = (tuple(name for name in names if name not in taken) for names in (layout.before, layout.after))
    quoted = tuple(name for name in layout.unless_quoted if name in (*before, *after))
    return replace(layout, before=before, after=after, unless_quoted=quoted)
