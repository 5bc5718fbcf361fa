"""A LLaMA-Factory job's keys, taken one by one, with what there is to say about them."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from glmtune.cli.compat.llama_factory.keys import RENAMED, TRANSLATED
from glmtune.cli.compat.llama_factory.untranslated import REFUSED, UNNEEDED, Refusal
from glmtune.core.config.mistakes import Mistakes
from glmtune.core.config.options import COMMANDS, canonical_name
from glmtune.core.config.options.fields import Count, Index
from glmtune.core.config.suggestions import typo_of

KEYS = {*TRANSLATED, *RENAMED, *UNNEEDED, *REFUSED}
NATIVE_FIELDS = {name: field for kind in COMMANDS.values() for name, field in kind.model_fields.items()}

_LENIENT = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)
# Any other null or empty text asks for the default.
_MEANINGFUL_BLANKS = (("enable_thinking", None), ("default_system", ""))


class FactoryJob:
    def __init__(
        self, values: Mapping[str, Any], places: Mapping[str, str], flags: Mapping[str, Any], mistakes: Mistakes
    ) -> None:
        """A key without a place is an override. `flags` are glmtune's own options, which go on top."""
        self.mistakes, self._places = mistakes, {RENAMED.get(name, name): at for name, at in places.items()}
        self.flags = dict(flags)
        self.own_keys: dict[str, Any] = {}
        """glmtune's options in the file."""
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self._values: dict[str, Any] = {}
        self._taken: set[str] = set()
        self._unneeded: dict[str, list[str]] = {}
        if values.get("stage") == "orpo":  # It was a stage of its own in earlier releases.
            values = {**values, "stage": "dpo", "pref_loss": "orpo"}
        for name, value in values.items():
            if (name, value) == ("split", "train"):  # Earlier releases' default. glmtune's --split is another thing.
                self._unneeded.setdefault("dataset_info.json has it", []).append(name)
            elif name in KEYS:
                self._read(RENAMED.get(name, name), value)
            elif (own := canonical_name(name)) in NATIVE_FIELDS:
                (self.own_keys if name in places else self.flags).setdefault(own, value)
            else:
                likely = typo_of(name, KEYS) or typo_of(name, NATIVE_FIELDS)
                remedy = f"Did you mean {likely}?" if likely else "Neither LLaMA-Factory 0.9.5 nor glmtune has it."
                mistakes.add(f"{self._place(name)}unknown key {name[:200]}.", remedy)

    def _read(self, name: str, value: Any) -> None:
        if value in (None, "") and (name, value) not in _MEANINGFUL_BLANKS:
            return
        kind = TRANSLATED[name][0] if name in TRANSLATED else Any
        if (
            kind in (Count, Index, int)
            and isinstance(value, str)
            and re.fullmatch(r"[0-9]{1,9}(\.[0-9]{0,9})?e\+?[0-9]", value)
        ):
            value = float(value)  # LLaMA-Factory's YAML reader takes 1e5 for a number.
        try:
            self._values[name] = TypeAdapter(kind, config=_LENIENT).validate_python(value)
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input should", "should")
            self.mistakes.add(f"{self._place(name)}{name} is {repr(value)[:200]}: {cause}.")

    def _place(self, name: str) -> str:
        return f"{self._places[name]}: " if name in self._places else ""

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def is_override(self, name: str) -> bool:
        return name in self and name not in self._places

    def take(self, name: str) -> Any:
        """A key's value, or LLaMA-Factory's default."""
        self._taken.add(name)
        return self.peek(name)

    def peek(self, name: str) -> Any:
        """As `take`, but the key is still listed as not needed unless it is taken elsewhere."""
        return self._values.get(name, TRANSLATED[name][1])

    def native(self, name: str) -> Any:
        """The value of one of glmtune's options, if the user gave it."""
        return self.flags.get(name, self.own_keys.get(name))

    def drop(self, names: Collection[str], reason: str) -> None:
        """List these keys as not needed, and go on as if they were absent."""
        for name in [name for name in self._values if name in names]:
            del self._values[name]
            self._unneeded.setdefault(reason, []).append(name)

    def refuse(self, name: str, cause: str, remedy: str = "Leave it out.", about: str | None = None) -> None:
        """`about` is the native option that is unknown as a result."""
        self.mistakes.add(f"{self._place(name)}{name} cannot be honoured: {cause}.", remedy, about)

    def refuse_any(self, refusals: Mapping[str, Refusal]) -> None:
        for name in [name for name in self._values if name in refusals]:
            cause, remedy, harmless = refusals[name]
            if self._values[name] not in harmless:
                self.refuse(name, cause, remedy)
            self.drop([name], "as glmtune does anyway")

    def list_unneeded(self) -> list[str]:
        """The note on every key that was not translated."""
        for name in [name for name in self._values if name not in self._taken]:
            self.drop([name], UNNEEDED.get(name, "no part in this job"))
        groups = [f"{', '.join(names)} ({reason})" for reason, names in self._unneeded.items()]
        return [f"No longer needed: {'; '.join(groups)}."] if groups else []
