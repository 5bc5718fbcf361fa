"""PyYAML's safe loader, with limits on what a small file can expand to."""

from typing import Any

import yaml

MAX_BYTES = 2**22
_MAX_VALUES, _MAX_LEVELS, _MAX_DIGITS = 50_000, 64, 1000


class OverLimit(yaml.MarkedYAMLError):
    """The file may be valid YAML, but is too large to be options."""


class LimitedLoader(yaml.SafeLoader):
    """A loader that counts each alias as a full copy, which is what walking the value costs."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._values = self._characters = self._level = self._deepest = 0
        self._extents: dict[int, tuple[int, int, int]] = {}
        """The values, characters and levels in each finished node."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = self._level = self._level + 1
        self._check(mark)
        node = super().compose_node(parent, index)
        self._level -= 1
        if not is_alias:
            self._values += 1
            self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
            self._extents[id(node)] = self._values - values, self._characters - characters, self._deepest - self._level
        elif extent := self._extents.get(id(node)):
            self._values, self._characters = values + extent[0], characters + extent[1]
            self._deepest = self._level + extent[2]
        else:
            raise OverLimit(problem="has an alias inside the value that it names", problem_mark=mark)
        self._deepest = max(self._deepest, deepest)
        self._check(mark)
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if node.tag.endswith((":int", ":float")) and len(node.value) > _MAX_DIGITS:
            raise OverLimit(problem=f"has a number over {_MAX_DIGITS:,} digits long", problem_mark=node.start_mark)
        try:
            return super().construct_object(node, deep)
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:  # As for `!!bool x`.
            problem = f"the value is no valid {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from error

    def _check(self, mark: Any) -> None:
        for count, limit, unit in (
            (self._values, _MAX_VALUES, "values"),
            (self._characters, MAX_BYTES, "characters"),
            (self._deepest, _MAX_LEVELS, "levels"),
        ):
            if count > limit:
                problem = f"is over the limit of {limit:,} {unit}, where an alias counts as all that it names"
                raise OverLimit(problem=problem, problem_mark=mark)
