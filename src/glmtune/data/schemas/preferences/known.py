"""The preference layouts recognized by column names. The first that fits wins."""

from dataclasses import replace
from functools import lru_cache
from itertools import product

from glmtune.data.formats.records import Fields
from glmtune.data.schemas.columns import Match
from glmtune.data.schemas.known_layouts import as_trained, named_layouts, reasoning_fields, unanswered_layouts
from glmtune.data.schemas.layouts import Columns, Layout, Messages
from glmtune.data.schemas.messages.roles import is_message_list
from glmtune.data.schemas.preferences.layouts import Labelled, Pair, may_hold_prompt, prompt_layout
from glmtune.data.schemas.values import unpacked
from glmtune.data.settings import ReadSettings

_REPLIES = ("response", "output", "answer", "completion")
_CHINESE = (("优选", "拒绝"), ("偏好", "拒绝"), ("采纳", "拒绝"), ("好", "差"), ("好", "坏"), ("更好", "更差"))
_PAIRS = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    *((f"chosen_{word}", f"rejected_{word}") for word in (*_REPLIES, "messages")),
    *((f"{word}_chosen", f"{word}_rejected") for word in (*_REPLIES, "text")),
    *(("chosen", "reject"), ("accepted", "rejected"), ("preferred", "rejected"), ("preferred", "dispreferred")),
    ("response_j", "response_k"),
    *((good + word, bad + word) for good, bad in _CHINESE for word in ("", "回答", "回复", "答案", "的回答", "的回复")),
    # In ms-swift's layout, the chosen reply is where a supervised record has its own.
    *(("response", "rejected_response"), ("messages", "rejected_response"), ("messages", "rejected_messages")),
)
_LABELS = ("kto_tag", "label", "标签")


def preference_layouts(settings: ReadSettings) -> list[Layout]:
    """The layouts to try in turn: with the names of the result's training, then with the user's or the known ones."""
    ways = [as_trained(settings), settings] if settings.trained else [settings]
    return [layout for each in dict.fromkeys(ways) for layout in _layouts(each)]


def pair_prompt_layouts(settings: ReadSettings) -> list[Layout]:
    """The layouts that find the prompt of a pair, to be answered. None if one column was named as the one to learn."""
    named = as_trained(settings)
    if settings.response_column or (named.response_column and not named.chosen_column) or named.text_column:
        return []
    layouts = preference_layouts(replace(settings, judged="pairs"))
    return [each for each in layouts if isinstance(each, Pair) and len(each.replies) > 1]


def holds_its_replies(match: Match, fields: Fields, first: Match | None = None) -> bool:
    """Whether a record is what its column names allow. `first` is the layout of its file's first record."""
    if not isinstance(layout := match.layout, Pair):
        return True
    listed = unpacked(fields[match.columns[layout.replies[0]]])
    if len(layout.replies) > 1:
        # Among records that have a prompt column, one without it has lost its prompt.
        lacks_prompt = not layout.prompt and first and prompt_layout(first.layout)
        return not lacks_prompt or may_hold_prompt(listed)
    return isinstance(listed, list) and len(listed) > 1 and not is_message_list(listed[:1])


@lru_cache(maxsize=16)
def _layouts(settings: ReadSettings) -> list[Layout]:
    if settings.judged == "pairs":
        return [*_pairs(settings)]
    labels = (settings.label_column,) if settings.label_column else _LABELS
    supervised = [each for each in named_layouts(settings) if isinstance(each, Columns | Messages)]
    labelled = [Labelled(each, label) for label, each in product(labels, supervised) if label not in each.required]
    return [*labelled, *([] if settings.label_column or settings.response_column else _pairs(settings))]


def _pairs(settings: ReadSettings) -> list[Pair]:
    chosen, rejected = settings.chosen_column, settings.rejected_column
    names: list[tuple[str, ...]] = [(chosen or one, rejected or other) for one, other in _PAIRS]
    if rejected and not chosen:
        names += [(word, rejected) for word in _REPLIES]
    lists = [] if chosen or rejected else [(word,) for word in _REPLIES]  # LLaMA-Factory's first layout.
    prompts = unanswered_layouts(replace(settings, response_column=None, text_column=None))
    implicit = [] if settings.prompt_column or settings.history_column else [None]
    found = [*product(dict.fromkeys(names), [*prompts, *implicit]), *product(lists, prompts)]
    pairs = [Pair(_beside(prompt, replies), replies, reasoning_fields(settings)) for replies, prompt in found]
    return [pair for pair in pairs if len(set(pair.required)) == len(pair.required)]


def _beside(prompt: Columns | Messages | None, replies: tuple[str, ...]) -> Columns | Messages | None:
    return replace(prompt, response=replies[0]) if isinstance(prompt, Columns) else prompt
