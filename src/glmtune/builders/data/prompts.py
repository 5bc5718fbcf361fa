"""Read and check the prompts that `predict` answers."""

import hashlib
import logging

from glmtune.builders.setup import Setup
from glmtune.core.chat.conversation import Conversation
from glmtune.core.chat.reasoning import ThinkingMode
from glmtune.core.config.options import PredictOptions
from glmtune.core.errors import BadRecord, InputError, Tally, first_line
from glmtune.core.example import Example
from glmtune.core.storage.cells import cell_json
from glmtune.core.storage.spool import Spool
from glmtune.data.formats.records import Notes
from glmtune.data.preprocessing.special_tokens import ControlTokenCount
from glmtune.data.preprocessing.template_input import adapt
from glmtune.data.schemas.prompts import PromptRecord
from glmtune.data.store.building import log_notes
from glmtune.planning.job import Generation
from glmtune.planning.workload import ExampleSize

log = logging.getLogger(__name__)


class Prompts:
    """Records that are ready to be answered. Those that the model cannot take have their `problem` set."""

    def __init__(self, setup: Setup, options: PredictOptions, store: Spool[PromptRecord] | list[PromptRecord]) -> None:
        self._setup, self._options, self.records = setup, options, store
        self.usable, self.truncated, self._failed = 0, Tally(), Tally()
        self._tokens, self._longest = 0, ExampleSize(0, 1, 0)
        self._notes, self._controls = Notes(), ControlTokenCount()
        self._rows, self._prompts = hashlib.sha256(), hashlib.sha256()

    def add(self, record: PromptRecord) -> None:
        if record.conversation:
            record = self._checked(record, record.conversation)
        if record.problem and not self._options.skip_bad_records:
            raise InputError(f"{record.origin}: {record.problem}.", "Fix it, or leave out --no-skip-bad-records.")
        if record.problem:
            self._failed.add(f"{record.origin}: {record.problem}")
        self._rows.update(cell_json([record.row, bool(record.problem)]).encode(errors="surrogatepass"))
        self.records.append(record)

    def report(self, notes: Notes, level: int = logging.INFO) -> None:
        """Log the reader's `notes` and what was found here, from `level` up. Refuse data that has nothing to answer."""
        lines = [*notes.lines(), *self._notes.lines(), *self._controls.lines()]
        log_notes(line for line in lines if line[0] >= level)
        if not self.usable:
            raise InputError(f"No record can be answered: {self._failed}.", "Check the data, and --prompt-column.")
        if self.truncated:
            log.warning("%d prompts are shortened to fit --max-length: %s.", len(self.truncated), self.truncated)

    def encode(self, conversation: Conversation) -> Example:
        return self._setup.prompt(conversation, self._options.max_new_tokens)[0]

    @property
    def generation(self) -> Generation:
        """The work to plan memory for."""
        options, mean = self._options, -(-self._tokens // self.usable)
        replies = min(options.batch_size, self.usable)
        return Generation(self._longest, options.max_new_tokens, options.num_beams, replies, mean_prompt_tokens=mean)

    @property
    def fingerprints(self) -> dict[str, str]:
        return {"data": self._rows.hexdigest()[:16], "prompts": self._prompts.hexdigest()[:16]}

    def _checked(self, record: PromptRecord, conversation: Conversation) -> PromptRecord:
        setup, options = self._setup, self._options
        mode: ThinkingMode | None = None if setup.usage.thinks is None else "on" if setup.usage.thinks else "off"
        try:
            conversation, _, warnings = adapt(conversation.framed(setup.system, None), setup.template, mode)
            prompt, is_long = setup.prompt(conversation, options.max_new_tokens)
        except (BadRecord, InputError) as error:
            problem = first_line(error).removeprefix(f"{record.origin}: ").removesuffix(".")
            return record._replace(conversation=None, problem=problem)
        if is_long and options.overflow != "truncate":
            problem = f"the prompt is longer than the limit of {setup.prompt_limit(options.max_new_tokens)} tokens"
            if options.overflow == "error":
                raise InputError(f"{record.origin}: {problem}.", "Raise --max-length, or use --overflow truncate.")
            return record._replace(conversation=None, problem=f"{problem} (see --max-length and --overflow)")
        if is_long:
            self.truncated.add(record.origin)
        for warning in warnings:
            self._notes.count(warning, record.origin, logging.WARNING)
        self._controls.count(conversation, setup.template)
        self.usable, self._tokens = self.usable + 1, self._tokens + len(prompt)
        self._longest = max(self._longest, ExampleSize.of(prompt), key=lambda size: size.tokens)
        self._prompts.update(len(prompt).to_bytes(4) + prompt.input_ids.astype("<i4").tobytes())
        return record._replace(conversation=conversation)
