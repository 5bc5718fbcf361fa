"""Fine-tune language models so that the run fits, is right, and finishes.

The names in `__all__` are the public API. Every submodule is private and may change in any release.

Each function takes an optional YAML file and any of its command's options as keyword arguments, which override the
file. It returns what the command prints under `--json`. Torch is imported only when one is called.

`data` and `eval_data` also take a list of records, a pandas frame or a `datasets.Dataset`.

Given a training file, `evaluate`, `predict`, `load`, `chat`, `export` and `serve` use the result of its run.
The file may be one of LLaMA-Factory's.
"""

import os as _os
from collections.abc import Iterator as _Iterator
from collections.abc import Sequence as _Sequence
from contextlib import contextmanager as _contextmanager
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from glmtune.core.callbacks import Callback, Event
from glmtune.core.config import options as _options
from glmtune.core.config.command_options import command_options as _resolve
from glmtune.core.config.mistakes import Mistakes as _Mistakes
from glmtune.core.config.options.prediction import LoadOptions as _LoadOptions
from glmtune.core.errors import GlmtuneError, InputError, RunError, Stopped
from glmtune.core.system.messages import make_log_records_inert as _make_log_records_inert
from glmtune.core.version import VERSION as _VERSION

if _TYPE_CHECKING:
    from glmtune.commands.load import LoadedModel

__version__ = _VERSION
__all__ = [
    "Callback",
    "Event",
    "GlmtuneError",
    "InputError",
    "RunError",
    "Stopped",
    "__version__",
    "chat",
    "check",
    "compare",
    "evaluate",
    "export",
    "inspect",
    "load",
    "plan",
    "predict",
    "prepare",
    "serve",
    "train",
    "ui",
]

_Path = str | _os.PathLike[str]
_Config = _Path | None

# huggingface_hub reports library versions with each download unless this is set.
_os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
_os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # Or `datasets` reports each use to another host.
_make_log_records_inert()


def _jobs(kind: type[_options.Options], config: _Config, given: dict[str, _Any]) -> list[_Any]:
    """The options of a call's job. A LLaMA-Factory file may ask for an evaluation after training, or in its place."""
    if config is not None:
        from glmtune.cli.compat.llama_factory.arguments import from_python
        from glmtune.cli.compat.translate import checked_jobs

        command = next((name for name, each in _options.COMMANDS.items() if each is kind), "chat")
        if translation := from_python(command, config, given):
            return [options for _, options in checked_jobs(translation, _options.COMMANDS | {command: kind})]
    return [_resolve(kind, config, given, _Mistakes())]


@_contextmanager
def _call(kind: type[_options.Options], config: _Config, given: dict[str, _Any]) -> _Iterator[list[_Any]]:
    """Check a call's options, before the slow import of torch, and hold any records among them until it ends."""
    from glmtune.builders.preflight import preflight
    from glmtune.data.in_memory.arguments import name_records
    from glmtune.data.in_memory.files import holding

    named, sources = name_records(given)
    jobs = _jobs(kind, config, named)
    with holding(sources):
        preflight(jobs[0])
        yield jobs


def _run(module: str, kind: type[_options.Options], config: _Config, given: dict[str, _Any]) -> dict[str, _Any]:
    with _call(kind, config, given) as [options]:
        return _import_module(f"glmtune.commands.{module}").run(options)


def train(config: _Config = None, *, callbacks: _Sequence[object] = (), **options: _Any) -> dict[str, _Any]:
    """Fine-tune into `output`, or resume the run that is there. Returns the contents of `summary.json`.

    Each of `callbacks` is a function that takes each step's `Event`, or an object with some of `Callback`'s hooks.
    """
    with _call(_options.TrainOptions, config, options) as jobs:
        result, *later = (
            _import_module("glmtune.commands.train").run_with_callbacks(job, callbacks)
            if isinstance(job, _options.TrainOptions)
            else _import_module("glmtune.commands.evaluate").run(job)
            for job in jobs
        )
    return result | ({"evaluations": later} if later else {})


def plan(config: _Config = None, **options: _Any) -> dict[str, _Any]:
    """Report whether and how a training job fits, and its time. Takes `gpu` and `train`'s options; loads no weights."""
    return _run("plan", _options.PlanCommandOptions, config, options)


def evaluate(config: _Config = None, **options: _Any) -> dict[str, _Any]:
    """Measure the loss on `data`, and with `generate=True` the metrics that fit its replies too.

    Given a training file, it scores that run's result on the data that the run held out.
    """
    return _run("evaluate", _options.EvalOptions, config, options)


def predict(config: _Config = None, **options: _Any) -> dict[str, _Any]:
    """Answer each record of `data` into the file `output`, or resume that job. Returns the counts and the time.

    Without `output`, the result also has the lists `predictions`, `reasoning`, `tool_calls` and `errors`.
    """
    with _call(_options.PredictOptions, config, options) as [checked]:
        if checked.output is None:
            return _import_module("glmtune.commands.load").predict_once(checked)
        return _import_module("glmtune.commands.predict").run(checked)


def load(config: _Config = None, **options: _Any) -> "LoadedModel":
    """Load a model once, for any number of calls to its `chat` and `predict`. `close` frees it.

    It takes the options of `chat` but for `prompt`, and `batch_size`.
    """
    [checked] = _jobs(_LoadOptions, config, options)
    _import_module("glmtune.builders.preflight").preflight(checked)
    return _import_module("glmtune.commands.load").LoadedModel(checked)


def inspect(config: _Config = None, **options: _Any) -> dict[str, _Any]:
    """Return counts and examples of what the model will see. Reads no weights."""
    return _run("inspect", _options.InspectOptions, config, options)


def compare(*named: _Path | _Sequence[_Path], config: _Config = None, **options: _Any) -> dict[str, _Any]:
    """Set runs side by side, given one by one, as a list, or as `runs`. `output` names a page for their curves.

    The result's `runs` has the `state` and the `results` of each, and its values of the `options` that differ.
    """
    if named:
        groups = [*named, options.get("runs", [])]
        options["runs"] = [run for each in groups for run in (each if isinstance(each, list | tuple) else [each])]
    return _run("compare", _options.CompareOptions, config, options)


def prepare(config: _Config = None, **options: _Any) -> dict[str, _Any]:
    """Tokenize a corpus into `output`.bin and `output`.idx, in Megatron's format. Reads no weights."""
    return _run("prepare", _options.PrepareOptions, config, options)


def chat(config: _Config = None, **options: _Any) -> dict[str, _Any]:
    """Answer `prompt` once. Returns `{"reply": text}`."""
    return _run("chat", _options.ChatOptions, config, options)


def export(config: _Config = None, **options: _Any) -> dict[str, _Any]:
    """Write a stand-alone model to `output`, and check it against the trained one. Returns what the check found."""
    return _run("export", _options.ExportOptions, config, options)


def serve(config: _Config = None, **options: _Any) -> dict[str, _Any]:
    """Serve an OpenAI-compatible API until Ctrl-C or SIGTERM. Returns how much was generated."""
    return _run("serve", _options.ServeOptions, config, options)


def check(config: _Config = None, **options: _Any) -> dict[str, _Any]:
    """Test this machine, in other processes. Returns the `checks`, and whether all `passed`. No failure is raised."""
    return _run("check", _options.CheckOptions, config, options)


def ui(config: _Config = None, **options: _Any) -> dict[str, _Any]:
    """Serve the web page for the current folder until Ctrl-C or SIGTERM. Its jobs go on afterwards."""
    return _import_module("glmtune.web.server").run(_resolve(_options.UiOptions, config, options))
