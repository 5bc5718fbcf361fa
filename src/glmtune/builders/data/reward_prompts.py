"""GRPO's data: prompts to sample replies for, each with the columns that its rewards need."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from glmtune.builders.data.settings import read_settings
from glmtune.builders.setup import PromptTooLong, Setup
from glmtune.core.chat.columns import PromptColumns
from glmtune.core.chat.usage import PromptSettings
from glmtune.core.config.options import DataOptions
from glmtune.core.config.options.objective import SAMPLING_DEFAULTS
from glmtune.core.errors import BadRecord, InputError, Tally, first_few, first_line
from glmtune.core.example import Example
from glmtune.core.reward_names import parse_reward
from glmtune.core.storage.cells import cell_json
from glmtune.core.storage.spool import Spool
from glmtune.data.batching.mixing import Mix
from glmtune.data.batching.order import endless_shuffle, held_out
from glmtune.data.dataset import Dataset, Examples, LazySequence, RecordStats
from glmtune.data.formats.records import Notes
from glmtune.data.preprocessing.special_tokens import ControlTokenCount
from glmtune.data.preprocessing.template_input import adapt
from glmtune.data.report import DataReport, Omission
from glmtune.data.sources import Source
from glmtune.data.store.building import log_notes, progress_bar
from glmtune.evaluation.cases import cases_of
from glmtune.rewards.built_in import built_in_reward
from glmtune.rewards.records import AskedRecord, Prompt, RewardReader
from glmtune.tokenization.replies import tools_of

log = logging.getLogger(__name__)

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class PromptDataset(Dataset):
    """Its examples are prompts, without targets."""

    prompts: Sequence[Prompt] = ()
    columns: tuple[str, ...] = ()
    """Every column that any of its records has."""
    name: str = ""


class _Store:
    """The prompts of some sources, read once and kept in a temporary file."""

    def __init__(self, sources: Sequence[Source], options: DataOptions, setup: Setup) -> None:
        self._options, self._setup = options, setup
        self._reply_tokens = getattr(options, "max_new_tokens", None) or SAMPLING_DEFAULTS["max_new_tokens"]
        specs = list(map(parse_reward, getattr(options, "reward", ())))
        self._built_in = [built_in_reward(spec.name, spec.argument) for spec in specs if spec.is_built_in]
        self._has_only_built_in = bool(specs) and len(self._built_in) == len(specs)
        self._lacking = {each.name: Tally() for each in self._built_in}
        self._call_reward = next((each for each in self._built_in if each.name == "tool_call"), None)
        self._expects_a_call = False
        self._notes, self._controls, self._read = Notes(), ControlTokenCount(), 0
        self.name = ", ".join(source.name for source in sources)
        self.prompt_limit = setup.prompt_limit(self._reply_tokens)
        self.prompts = Spool[Prompt].temporary()
        self.facts: list[_Facts] = []
        self.omissions: list[Omission] = []
        self.columns: dict[str, None] = {}
        self.layouts: dict[PromptColumns, None] = {}
        self.usage: PromptSettings | None = None
        self.ends = [self._add_source(source) for source in sources]
        log_notes([*self._notes.lines(), *self._controls.lines()])
        self._check_answers()
        if not options.skip_bad_records:
            DataReport.of(self.omissions).refuse_bad_records()

    def _add_source(self, source: Source) -> int:
        if source.prefixes:
            raise InputError(f"{source.prefixes[0]} is a tokenized corpus, with no prompts.", "Give a file of records.")
        reader = RewardReader(read_settings(self._options, self._setup.columns), source.files)
        with progress_bar(sum(file.path.stat().st_size for file in source.files)) as show:
            for number, file in enumerate(source.files):
                for record in reader.read_asked(file):
                    omission = self._add(record) if isinstance(record, AskedRecord) else record
                    self.omissions += [omission] if omission else []
                    show((number + reader.share_done()) / len(source.files))
        log_notes(reader.notes.lines())
        self.layouts |= reader.layouts
        return len(self.facts)

    def _add(self, record: AskedRecord) -> Omission | None:
        setup, origin, overflow = self._setup, record.conversation.origin, self._options.overflow
        record = self._at_its_call(record) if self._call_reward else record
        whole = replace(record.conversation, messages=(*record.conversation.messages, *record.replies))
        try:
            framed = record.conversation.framed(setup.system, None)
            conversation, usage, warnings = adapt(framed, setup.template, setup.thinking)
            example, is_long = setup.prompt(conversation, self._reply_tokens)
        except PromptTooLong:
            if overflow == "error":
                raise
            return Omission(origin, f"what cannot be cut is over the {self.prompt_limit} tokens that a prompt may have")
        except (BadRecord, InputError) as error:
            return Omission(origin, first_line(error).removeprefix(f"{origin}: ").removesuffix("."), is_bad=True)
        if is_long and overflow != "truncate":
            problem = f"longer than the {self.prompt_limit} tokens that a prompt may have"
            if overflow == "error":
                raise InputError(f"{origin} is {problem}.", "Raise --max-length, or use --overflow truncate or skip.")
            return Omission(origin, problem)
        answer = cases_of([whole], setup.template, ())[0].reference if record.replies else None
        tools = tools_of(conversation) or tools_of(whole)
        prompt = Prompt(example, conversation, record.prompt, record.columns, answer, tools)
        self._read += 1
        wanted = {each.name: each.wanted(prompt) for each in self._built_in}
        if reply := wanted.get("tool_call"):
            self._expects_a_call |= bool(reply.calls)
        self.columns |= dict.fromkeys(record.columns)
        lacking = {each.name: each.needs for each in self._built_in if wanted[each.name] is None}
        for name in lacking:
            self._lacking[name].add(origin)
        if self._has_only_built_in and len(lacking) == len(self._lacking):
            return Omission(origin, f"no --reward applies, since it lacks {' or '.join(lacking.values())}", True)
        for warning in warnings:
            self._notes.count(warning, origin, logging.WARNING)
        self._controls.count(conversation, setup.template)
        self.usage = usage.shared_with(self.usage)
        self.prompts.append(prompt)
        ids = example.input_ids.astype("<i4").tobytes()
        written = cell_json(record.columns).encode(errors="surrogatepass")
        self.facts.append(_Facts(len(example), is_long, _digest(ids), _digest(ids + written)))
        return None

    def _at_its_call(self, record: AskedRecord) -> AskedRecord:
        """A whole tool loop ends with the answer in words, for which `tool_call` would reward only not calling."""
        cases = cases_of([record.dialogue], self._setup.template, ()) if record.dialogue else []
        if len(cases) < 2:
            return record
        self._notes.count(
            "A dialogue that goes on after its last call is asked at that call", record.conversation.origin
        )
        return record.at(len(cases[-1].asked.messages))

    def _check_answers(self) -> None:
        for reward in {each.name: each for each in self._built_in}.values():
            lacking = self._lacking[reward.name]
            if lacking and len(lacking) == self._read:
                raise InputError(
                    f"--reward {reward.name} needs {reward.needs}, and no record of {self.name} has that. "
                    f"The columns are {first_few(list(self.columns), 12)}.",
                    reward.remedy,
                )
            if lacking and len(self._lacking) + (not self._has_only_built_in) > 1:
                log.warning("--reward %s does not apply to records without %s: %s.", reward.name, reward.needs, lacking)
        if self._call_reward and self._read and not self._expects_a_call:
            log.warning(
                "No answer in %s calls one of its record's tools, so --reward tool_call rewards only not calling. %s",
                *(self.name, self._call_reward.remedy),
            )


class _Facts(NamedTuple):
    length: int
    is_cut: bool
    prompt_digest: int
    digest: int


@dataclass(frozen=True)
class PromptSelection:
    """Some of the prompts of several sources. It is divided and mixed as a `Selection` of examples is."""

    store: _Store
    chosen: Indices
    is_held_out: bool = False

    @classmethod
    def load(cls, sources: Sequence[Source], options: DataOptions, setup: Setup) -> "PromptSelection":
        store = _Store(sources, options, setup)
        return cls(store, np.arange(len(store.facts)))

    @property
    def records(self) -> int:
        return len(self.chosen)

    @property
    def sizes(self) -> list[int]:
        return np.diff(np.searchsorted(self.chosen, [0, *self.store.ends])).tolist()

    def divide(self, fraction: float, seed: int) -> tuple["PromptSelection", "PromptSelection"]:
        held = held_out(len(self.chosen), fraction, seed)
        return PromptSelection(self.store, self.chosen[~held]), PromptSelection(self.store, self.chosen[held], True)

    def report(self) -> DataReport:
        report = DataReport.of([] if self.is_held_out else self.store.omissions)
        cut = self.chosen[self._column("is_cut").astype(bool)]
        report.truncated = LazySequence(len(cut), lambda index: self._at(cut[index]).origin)
        return report

    def dataset(self, report: DataReport) -> PromptDataset:
        return self._dataset(report, len(self.chosen), lambda index: index, is_mix=False)

    def announce(self, dataset: Dataset, purpose: str, setup: Setup) -> Dataset:
        """Log what this selection's `dataset` holds, or refuse it if that is nothing."""
        report, count = dataset.report, len(dataset.examples)
        if not count:
            cause = f"{self.store.name}: the {purpose.lower()} data has no prompts."
            raise InputError("\n".join([cause, *report.skip_summaries()]), "It needs one that fits in --max-length.")
        counts = count, dataset.tokens, len(report.truncated), report.skipped_count
        log.info(
            "%s data: %d prompts, %d tokens; %d cut, %d skipped. Template: %s.", purpose, *counts, setup.template.name
        )
        report.log_summary(count, self.store.prompt_limit)
        return dataset

    def mixed(self, report: DataReport, weights: Sequence[float], seed: int, until: str = "first") -> PromptDataset:
        mix, starts = Mix(weights), [0, *accumulate(self.sizes)]
        orders = [endless_shuffle(size, seed, source) for source, size in enumerate(self.sizes)]

        def place(index: int) -> int:
            source, drawn = mix.locate(index)
            return starts[source] + orders[source](drawn)

        return self._dataset(report, mix.length_for(self.sizes, until), place, is_mix=True)

    def _dataset(self, report: DataReport, length: int, place: Callable[[int], int], is_mix: bool) -> PromptDataset:
        store, chosen, lengths = self.store, self.chosen, self._column("length").astype(np.int64)
        prompts = LazySequence(length, lambda index: self._at(chosen[place(index)]), endless=is_mix)

        def longest(count: int) -> list[Example]:
            return [self._at(number).example for number in chosen[np.argsort(-lengths, kind="stable")[:count]]]

        def fingerprint() -> str:
            """Of the prompts alone, so that a column on which a reward failed can be mended before resuming."""
            sizes = str(self.sizes if is_mix else "").encode()
            return hashlib.sha256(sizes + self._column("prompt_digest").astype("<u8").tobytes()).hexdigest()[:16]

        return PromptDataset(
            Examples(length, lambda index: prompts[index].example, longest, endless=is_mix),
            LazySequence(len(chosen), lambda index: self._at(chosen[index]).conversation),
            report,
            lambda: (round(length * lengths.mean()), 0),
            fingerprint,
            lambda: RecordStats(lengths, self._column("digest"), self._column("prompt_digest")),
            store.usage,
            tuple(store.layouts),
            prompts=prompts,
            columns=tuple(store.columns),
            name=store.name,
        )

    def _at(self, number: int) -> Prompt:
        return self.store.prompts[int(number)]

    def _column(self, name: str) -> NDArray[np.uint64]:
        return np.array([getattr(self.store.facts[number], name) for number in self.chosen], dtype=np.uint64)


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())
