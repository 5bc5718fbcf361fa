"""How `--reward` names a reward: a built-in one with its argument, or a function of the user's own."""

import re
from pathlib import Path
from typing import NamedTuple

from glmtune.core.config.user_code import absolute_reference, split_reference
from glmtune.core.errors import nearest

BUILT_IN_REWARDS = ("exact_match", "number", "pattern", "json", "tool_call")
REWARD_CHOICES = "FILE.py:NAME, exact_match, number, pattern=REGEX, json, json=SCHEMA.json or tool_call"


class RewardSpec(NamedTuple):
    name: str
    argument: str = ""
    """A built-in reward's pattern or schema file."""
    is_built_in: bool = True


def parse_reward(text: str) -> RewardSpec:
    """Parse one `--reward`. Raises `ValueError`, worded for an option's error."""
    word, _, argument = text.partition("=")
    if (name := word.replace("-", "_")) not in BUILT_IN_REWARDS:
        try:
            return RewardSpec(split_reference(text)[1], is_built_in=False)
        except ValueError:
            match = None if ".py" in text else nearest(name, BUILT_IN_REWARDS)
            raise ValueError(f"should be {REWARD_CHOICES}" + f"; {match} is the closest" * bool(match)) from None
    if argument and name not in ("pattern", "json"):
        raise ValueError(f"should be just {name}; --response-column names the column of the answers")
    if name == "pattern" and not argument:
        raise ValueError("should give its regular expression, as in pattern=^yes$")
    try:
        re.compile(argument if name == "pattern" else "")
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"has no valid regular expression ({error})") from None
    return RewardSpec(name, argument)


def absolute_reward(text: str) -> str:
    """The reward with any file that it names made absolute, for run.yaml."""
    spec = parse_reward(text)
    if not spec.is_built_in:
        return absolute_reference(text)
    return f"json={Path(spec.argument).absolute()}" if spec.name == "json" and spec.argument else text


def reward_identity(texts: list[str]) -> str | None:
    """What a resumed run must keep of its rewards. Their files may move, and may be mended."""
    specs = map(parse_reward, texts)
    return ", ".join(f"pattern={each.argument}" if each.name == "pattern" else each.name for each in specs) or None
