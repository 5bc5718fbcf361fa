"""Build a run's callback, which writes the report, generates sample replies and feeds the trackers."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

from glmtune.builders.sample_replies import ReplySampler, abridged
from glmtune.builders.setup import Setup
from glmtune.core.config.options import TrainOptions
from glmtune.core.errors import GlmtuneError, InputError, Stopped, first_line
from glmtune.core.expert_load import ExpertLoad
from glmtune.core.storage.files import json_text, read_json_object, write_atomically
from glmtune.data.dataset import Dataset
from glmtune.methods.tuned import TunedModel
from glmtune.planning.estimator.phases import MemoryEstimate
from glmtune.reporting import page, trackers
from glmtune.reporting.facts import DataFacts, RunFacts, SampleReply
from glmtune.reporting.findings import find_problems
from glmtune.reporting.status import status_text
from glmtune.training.batch_source import BatchSource
from glmtune.training.best import EVAL_SET
from glmtune.training.callback import Callback
from glmtune.training.checkpoint.run_folder import EVENTS_SUFFIX, RunFolder
from glmtune.training.schedule import Schedule

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_PAGES = 5.0
_MIN_TRAINING_RATIO = 200
"""Between two reports, train at least this many times as long as one took to write."""
_LENGTHS_CHARTED = 2000
_RECORDS_LISTED = 20


def check_callbacks(options: TrainOptions, held_out: Dataset | None) -> None:
    """Check the options and import the trackers. Call it before planning, which must count their memory."""
    if (options.keep_best or options.patience) and not held_out:
        raise InputError(
            f"{'--patience' if options.patience else '--keep-best'} goes by the evaluation loss, and there is none.",
            "Give --eval-data or --eval-fraction.",
        )
    if options.tensorboard:
        trackers.import_tensorboard()
    if options.wandb:
        trackers.import_wandb()
    if options.swanlab:
        trackers.import_swanlab()


def make_callback(
    setup: Setup,
    model: TunedModel,
    schedule: Schedule,
    data: Dataset,
    held_out: Dataset | None,
    folder: RunFolder,
    estimate: MemoryEstimate | None,
    batches: BatchSource,
    is_main: bool,
) -> Callback:
    """Make this rank's callback. Every rank generates sample replies, and only the main one reports."""
    options, plan = schedule.options, model.plan.as_json()
    asked = () if options.task == "grpo" else (held_out or data).exemplary  # GRPO's steps have replies to show.
    sampler = ReplySampler(setup, model, schedule, asked, estimate)
    if not is_main:
        return sampler
    settings = {
        "Model": setup.family.folder.name,
        "Task": options.task,
        "Method": options.method + (f" on {setup.quantization}" if setup.quantization else ""),
        "Batch size": str(options.batch_size),
        "Peak learning rate": f"{options.learning_rate:g}",
        "Computed on": f"{plan['device']}, in {plan['dtype']}",
    }
    predicted = {name: phase.total for name, phase in estimate.phases.items()} if estimate else {}
    facts = RunFacts(folder.path.resolve().name, settings, schedule.total, setup.max_length, predicted)
    facts.task, facts.keeps_best = options.task, options.keeps_best
    routers = {mixture.router for mixture in model.network.mixtures}
    facts.expert_layers = [
        number for number, layer in enumerate(model.network.layers) for module in layer.modules() if module in routers
    ]
    datasets = {"Training data": data} | ({"Evaluation data": held_out} if held_out else {})
    return _ReportCallback(sampler, batches, facts, datasets, folder, options)


class _ReportCallback(Callback):
    def __init__(
        self,
        sampler: ReplySampler,
        batches: BatchSource,
        facts: RunFacts,
        data: dict[str, Dataset],
        folder: RunFolder,
        options: TrainOptions,
    ) -> None:
        self._sampler, self._facts, self._datasets = sampler, facts, data
        self._folder, self._options, self._batches = folder, options, batches
        self._trackers: dict[str, trackers.Tracker] = {}
        self._failed: set[str] = set()
        self._next_page = 0.0

    @contextmanager
    def train_context(self, step: int, rows: Sequence[dict[str, Any]]) -> Iterator[None]:
        facts = self._facts
        for row in rows:
            facts.history.add(row)
        del rows  # A long run has many.
        if step:
            self._restore_first_replies()
        self._write_status()
        self._open_trackers(step)
        try:
            yield
        except BaseException as error:
            facts.state = "stopped" if isinstance(error, Stopped | KeyboardInterrupt) else "failed"
            facts.error = str(error) if isinstance(error, GlmtuneError) else first_line(error)
            self._write_page()
            raise
        finally:
            for name, tracker in self._trackers.items():
                with self._warn_on_error(name):
                    tracker.close(facts.state == "finished")

    def on_expert_load(self, load: ExpertLoad) -> None:
        self._facts.expert_load = load

    def on_log(self, row: dict[str, Any], peak_bytes: int) -> None:
        self._facts.history.add(row)
        self._facts.peak_bytes = peak_bytes
        values = {name: value for name, value in row.items() if name not in ("step", EVAL_SET) and value is not None}
        for name, tracker in self._trackers.items():
            if name not in self._failed:
                with self._warn_on_error(name):
                    tracker.log(row["step"], values)
        if time.monotonic() >= self._next_page:
            self._write_page()

    def on_step_end(self, step: int, is_last: bool) -> None:
        if step == 1 and (groups := self._latest_groups()):
            self._facts.first_groups = groups
            with self._warn_on_error(str(self._folder.samples)):
                write_atomically(self._folder.samples, json_text({"step": step, "samples": [], "groups": groups}))
        if self._sampler.is_due(step, is_last):
            self._sampler.on_step_end(step, is_last)
            samples = [asdict(sample) for sample in self._sampler.samples]
            with self._warn_on_error(str(self._folder.samples)):
                write_atomically(self._folder.samples, json_text({"step": self._sampler.step, "samples": samples}))

    def on_train_end(self, summary: dict[str, Any]) -> None:
        facts = self._facts
        facts.state, facts.summary, facts.peak_bytes = "finished", summary, summary["peak_bytes"]
        if self._write_page():
            titles = "; ".join(finding.title.lower() for finding in find_problems(facts))
            log.info("The report is %s.%s", self._folder.report, f" It warns: {titles}." if titles else "")

    def _write_page(self) -> bool:
        facts, sampler, started, written = self._facts, self._sampler, time.monotonic(), False
        with self._warn_on_error(str(self._folder.report)):
            if is_first := not facts.data:  # Only now, so that the first step did not wait for it.
                facts.data = [_data_facts(name, dataset) for name, dataset in self._datasets.items()]
            facts.samples, facts.sampled_step, facts.samples_note = sampler.samples, sampler.step, sampler.note
            facts.latest_groups = self._latest_groups()
            write_atomically(self._folder.report, page.render(facts))
            written = True
        self._write_status()
        now = time.monotonic()
        self._next_page = now + max(_SECONDS_BETWEEN_PAGES, 0 if is_first else _MIN_TRAINING_RATIO * (now - started))
        return written

    def _write_status(self) -> None:
        with self._warn_on_error(str(self._folder.report)):  # One warning covers both files.
            write_atomically(self._folder.status, status_text(self._facts))

    def _latest_groups(self) -> list[dict[str, Any]]:
        groups = self._batches.samples(self._options.sample_replies)
        return [group | {"prompt": abridged(group["prompt"])} for group in groups]

    def _restore_first_replies(self) -> None:
        """Read back the replies from before training, whose weights a resumed run may no longer have."""
        with suppress(InputError, KeyError, TypeError):
            content = read_json_object(self._folder.samples)
            self._facts.first_groups = list(content.get("groups", []))
            stored = {each["prompt"]: each["before"] for each in content["samples"]}
            for sample in self._sampler.samples:
                if before := stored.get(sample.prompt):
                    sample.before = SampleReply(**before)

    def _open_trackers(self, step: int) -> None:
        options, folder = self._options, self._folder
        openers: dict[str, Callable[[], trackers.Tracker]] = {}
        if options.tensorboard:
            openers["TensorBoard"] = lambda: trackers.TensorBoard(folder.tensorboard, EVENTS_SUFFIX, step)
        if project := options.wandb:
            config = options.model_dump()
            openers["Weights & Biases"] = lambda: trackers.WeightsAndBiases(folder.path, project, config, step)
        if experiments := options.swanlab:
            mode, config = options.swanlab_mode, options.model_dump()
            openers["SwanLab"] = lambda: trackers.SwanLab(folder.path, experiments, mode, config, step)
        for name, opener in openers.items():
            with self._warn_on_error(name):
                self._trackers[name] = opener()

    @contextmanager
    def _warn_on_error(self, place: str) -> Iterator[None]:
        """Turn an error into one warning, since reporting must not end the run."""
        try:
            yield
        except Exception as error:
            if place not in self._failed:
                log.warning("Could not write to %s: %s. The run goes on.", place, first_line(error).rstrip("."))
            self._failed.add(place)


def _data_facts(name: str, dataset: Dataset) -> DataFacts:
    total, report = len(dataset.examples), dataset.report
    charted = min(total, _LENGTHS_CHARTED)
    lengths = [len(dataset.examples[number * total // charted]) for number in range(charted)]
    lines = report.lines()[:_RECORDS_LISTED]
    counts = len(report.truncated), report.cut_replies, report.skipped_count
    return DataFacts(name, total, lengths, *counts, lines, are_pairs=dataset.group_size == 2)
