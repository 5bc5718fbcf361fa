"""`glmtune.load`, and `glmtune.predict` without an output: answers that come back as Python values."""

import gc
import logging
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch

from glmtune.builders.data.prompts import Prompts
from glmtune.builders.data.settings import read_settings
from glmtune.builders.hardware import managing_memory
from glmtune.builders.planner import fit
from glmtune.builders.setup import Setup
from glmtune.commands.chat import prompt_shape
from glmtune.commands.predict import data_files, read_prompts
from glmtune.core.config.options import DecodingOptions, ModelOptions, PlanOptions, PredictOptions
from glmtune.core.config.options.prediction import ConstraintOptions, LoadOptions
from glmtune.core.config.resolve import check_names, merge
from glmtune.core.errors import InputError, RunError
from glmtune.core.storage.cells import Column
from glmtune.core.system.progress import Progress
from glmtune.data.in_memory.arguments import name_records
from glmtune.data.in_memory.files import holding
from glmtune.data.in_memory.values import record_of
from glmtune.data.schemas.messages.roles import role_of
from glmtune.data.schemas.prompts import PromptReader
from glmtune.devices import allocator
from glmtune.generation.sampling import warn_of_unused_options
from glmtune.planning.job import Generation
from glmtune.prediction.answers import Answer, AnswerColumns, summarize
from glmtune.prediction.constraint import allowed_answers, constraint_for
from glmtune.prediction.output import OutputFile
from glmtune.prediction.predictor import Predictor
from glmtune.prediction.resident import ResidentModel
from glmtune.prediction.results import ChatReply, Predictions

log = logging.getLogger(__name__)

_LESS_MEMORY = "Give a lower memory_limit or batch_size."
_USUAL_PROMPT_TOKENS = 256
"""The cache holds a batch of such prompts. Longer ones run fewer at a time."""
_FIXED_BY_LOAD = {*ModelOptions.model_fields, *PlanOptions.model_fields, "batch_size"}
_FOR_CHAT = {*DecodingOptions.model_fields, *ConstraintOptions.model_fields, "overflow"}
_CHAT = "The chat"


class LoadedModel:
    """A model that stays in memory until `close`, or the end of a `with` block. Calls from threads take turns."""

    def __init__(self, options: LoadOptions) -> None:
        self._given, self._lock = options.model_dump(exclude_unset=True), threading.Lock()
        warn_of_unused_options(options)
        with managing_memory(options, _LESS_MEMORY):
            self._setup = setup = Setup(self._options({"data": _CHAT}))
            usual = min(_USUAL_PROMPT_TOKENS, setup.max_length)
            longest = prompt_shape(setup, setup.max_length)
            generation = Generation(longest, options.max_new_tokens, options.num_beams, options.batch_size, usual)
            self._fitted = fit(setup.job(generation=generation), options, options.dtype)
            model = setup.load(self._fitted.plan)
        if setup.adapter:
            setup.adapter.close_files()  # Its run may replace them while this model lives.
        self._resident: ResidentModel | None = ResidentModel(
            model, generation.cache_tokens(model.plan), generation.beams
        )

    def chat(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        system: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> ChatReply:
        """Answer a text, or a list of messages in OpenAI's form. The model keeps no history.

        `options` are the decoding options, and `label`, `trained_labels` or `json_schema` to bind the answer.
        """
        if others := sorted(self._for_one_call(options).keys() - _FOR_CHAT):
            raise InputError(f"{others[0]} is an option of predict, not of chat.", "Leave it out.")
        chosen = self._options({"overflow": "truncate"} | self._for_one_call(options) | {"data": _CHAT})
        if tools and not self._setup.template.reply_format.calls:
            raise InputError("tools: this model's chat template has no notation for calls.", "Leave them out.")
        messages = _messages(prompt, system)
        record = record_of({"messages": messages, **({"tools": tools} if tools else {})}, _CHAT)
        if record.problem:
            raise InputError(f"{_CHAT}: {record.problem}.", "Check its messages.")
        if role_of(record.fields["messages"][-1]) == "assistant":
            raise InputError(f"{_CHAT} ends with the assistant's message.", "Add the message to answer.")
        with self._turn(chosen):
            prompts, reader = Prompts(self._setup, chosen, []), PromptReader(read_settings(chosen))
            prompts.add(next(reader.read_records([record], _CHAT)))
            [asked] = prompts.records
            if not asked.conversation:
                raise InputError(f"{_CHAT}: {asked.problem}.", "Check its messages.")
            prompts.report(reader.notes, logging.WARNING)
            earlier = sum(message.role != "system" for message in asked.conversation.messages[:-1])
            [answer] = self._answer(prompts, chosen, earlier)  # Seeded as `glmtune chat` seeds that turn.
        if answer.error and not answer.is_cut_off:
            raise RunError(f"{answer.error}.")
        if answer.is_cut_off:
            log.log(logging.INFO if answer.prediction else logging.WARNING, "The reply reached max_new_tokens.")
        return ChatReply.of(answer)

    def predict(self, data: Any, **options: Any) -> Predictions:
        """Answer records, a frame, a dataset or files, and return the predictions in their order.

        `options` are those of `glmtune.predict`, but for those that `load` has fixed. `output` also writes a table.
        """
        named, sources = name_records(self._for_one_call(options) | {"data": data})
        chosen = self._options(named)
        with self._turn(chosen), holding(sources):
            job = _Job(self._setup, chosen)
            began = time.perf_counter()
            with Progress("predicting", job.prompts.usable) as progress:
                answers = self._answer(job.prompts, chosen, progress=progress)
            return job.finish(answers, time.perf_counter() - began)

    def close(self) -> None:
        """Free the weights and the cache."""
        with self._lock:
            if self._resident:
                self._resident.close()
            self._resident = None
            _free_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        adapter = f" with {self._setup.adapter.folder}" if self._setup.adapter else ""
        state = f"on {self._fitted.plan.device}" if self._resident else "closed"
        return f"<glmtune model {self._setup.family.folder.name}{adapter}, {state}>"

    def _for_one_call(self, given: Mapping[str, Any]) -> dict[str, Any]:
        checked = {name: value for name, value in check_names(PredictOptions, given).items() if value is not None}
        if fixed := sorted(checked.keys() & _FIXED_BY_LOAD):
            raise InputError(f"{fixed[0]} is fixed when the model is loaded.", "Give it to glmtune.load.")
        return checked

    def _options(self, given: dict[str, Any]) -> PredictOptions:
        options = merge(PredictOptions, {}, {}, self._given | given)
        if given.keys() & DecodingOptions.model_fields.keys():
            warn_of_unused_options(options)
        return options

    @contextmanager
    def _turn(self, options: PlanOptions) -> Iterator[None]:
        with self._lock:
            if not self._resident:
                raise InputError("This model has been closed.", "Load it again.")
            with managing_memory(options, _LESS_MEMORY):
                yield

    def _answer(
        self, prompts: Prompts, options: PredictOptions, first_number: int = 0, progress: Progress | None = None
    ) -> list[Answer]:
        assert self._resident
        new_tokens = options.max_new_tokens
        if self._setup.position_limit:  # No reply gets longer.
            new_tokens = min(new_tokens, self._setup.position_limit)
        self._resident.check_holds(prompts.generation.prompt.tokens, new_tokens, options.num_beams)
        predictor = _predictor(self._setup, prompts, options)
        with self._fitted.fastest_allocator():
            return self._resident.answer(
                predictor, list(prompts.records), first_number, progress.update if progress else None
            )


def predict_once(options: PredictOptions) -> dict[str, Any]:
    """Load the model for these very prompts, and return their predictions with the command's counts."""
    warn_of_unused_options(options)
    with managing_memory(options, _LESS_MEMORY):
        setup = Setup(options)
        job = _Job(setup, options)
        predictor, generation = _predictor(setup, job.prompts, options), job.prompts.generation
        fitted = fit(setup.job(generation=generation), options, options.dtype)
        model = setup.load(fitted.plan)
        resident, began = (
            ResidentModel(model, generation.cache_tokens(model.plan), generation.beams),
            time.perf_counter(),
        )
        with fitted.fastest_allocator(), Progress("predicting", job.prompts.usable) as progress:
            answers = resident.answer(predictor, list(job.prompts.records), count=progress.update)
        predictions = job.finish(answers, time.perf_counter() - began)
    return {"predictions": list(predictions), **predictions.details}


class _Job:
    """The records of one `predict` call, read into memory, and any table to write when they are answered."""

    def __init__(self, setup: Setup, options: PredictOptions) -> None:
        self._output = output = OutputFile(Path(options.output), options.overwrite) if options.output else None
        files = data_files(options, output)
        if output and output.journal.path.exists():
            raise InputError(f"{output.path} is unfinished.", "glmtune.predict resumes it. Or choose another output.")
        if output and output.path.exists() and not options.overwrite:
            raise InputError(f"{output.path} exists.", "Choose another output, or pass overwrite=True to replace it.")
        self.prompts = Prompts(setup, options, [])
        self._columns = read_prompts(files, PromptReader(read_settings(options, setup.columns)), self.prompts)
        if output:
            output.table.check_holds(len(self.prompts.records), len(self._columns) + 1)

    def finish(self, answers: list[Answer], seconds: float) -> Predictions:
        pairs = list(zip(self.prompts.records, answers, strict=True))
        names = AnswerColumns(self._columns if self._output else ())
        if self._output:
            cells = list(map(names.cells, answers))
            added = {name: Column(name) for name in names.names.values() if any(name in each for each in cells)}
            rows = [record.row | each for record, each in zip(self.prompts.records, cells, strict=True)]
            self._output.table.write(rows, {**self._columns, **added})
        else:
            names.names["error"] = "errors"  # Where the warning sends the user.
        counts: dict[str, Any] = summarize(pairs, names) | {"truncated": len(self.prompts.truncated)}
        counts |= {"generated_tokens": sum(answer.tokens for answer in answers), "generate_seconds": seconds}
        return Predictions.of(answers, counts)


def _predictor(setup: Setup, prompts: Prompts, options: PredictOptions) -> Predictor:
    constraint = constraint_for(allowed_answers(options, setup.labels), setup.template)
    return Predictor(setup.template, prompts.encode, options, setup.position_limit, constraint)


def _messages(prompt: Any, system: str | None) -> list[Any]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not (isinstance(messages, Sequence) and messages and all(map(_has_role, messages))):
        raise InputError(
            "chat takes a text, or a list of messages with a role and a content each.", "predict answers many prompts."
        )
    return [{"role": "system", "content": system}, *messages] if system else list(messages)


def _has_role(message: Any) -> bool:
    return isinstance(message, Mapping) and "role" in message


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    allocator.give_back_free_memory()
