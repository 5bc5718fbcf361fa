"""Fine-tune language models so that the run fits, is right, and finishes.

The names in `__all__` are the public API. Every submodule is private and may change in any release.

Each function takes an optional YAML file and any of its command's options as keyword arguments, which win over the
file. It returns what the command prints under `--json`. Torch is imported only when one is called.

Given a training file, `evaluate`, `chat`, `export` and `serve` use the result of its run.
"""

import os as _os
from typing import Any as _Any

from glmtune.core.config import options as _options
from glmtune.core.config.command_options import command_options as _resolve
from glmtune.core.errors import GlmtuneError, InputError, RunError, Stopped
from glmtune.core.system.messages import make_log_records_inert as _make_log_records_inert
from glmtune.core.version import VERSION as _VERSION

__version__ = _VERSION
__all__ = [
    "GlmtuneError",
    "InputError",
    "RunError",
    "Stopped",
    "__version__",
    "chat",
    "evaluate",
    "export",
    "inspect",
    "plan",
    "prepare",
    "serve",
    "train",
]

_Config = str | _os.PathLike[str] | None

# huggingface_hub reports library versions with each download unless this is set.
_os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
_make_log_records_inert()


def train(config: _Config = None, **options: _Any) -> dict[str, _Any]:
    """Fine-tune into `output`, or resume the run that is there. Returns the contents of `summary.json`."""
    chosen = _resolve(_options.TrainOptions, config, options)
    from glmtune.commands.train import run

    return run(chosen)


def plan(config: _Config = None, **options: _Any) -> dict[str, _Any]:
    """Whether and how a training job fits. Takes the options of `train`, and loads no weights."""
    chosen = _resolve(_options.PlanCommandOptions, config, options)
    from glmtune.commands.plan import run

    return run(chosen)


def evaluate(config: _Config = None, **options: _Any) -> dict[str, _Any]:
    """The loss on `data`, and with `generate=True` the text metrics too.

    Given a training file, it scores that run's result on the data that the run held out.
    """
    chosen = _resolve(_options.EvalOptions, config, options)
    from glmtune.commands.evaluate import run

    return run(chosen)


def inspect(config: _Config = None, **options: _Any) -> dict[str, _Any]:
    """Counts and rows of what the model will see. Reads no weights."""
    chosen = _resolve(_options.InspectOptions, config, options)
    from glmtune.commands.inspect import run

    return run(chosen)


def prepare(config: _Config = None, **options: _Any) -> dict[str, _Any]:
    """Tokenise a corpus into `output`.bin and `output`.idx, in Megatron's format. Reads no weights."""
    chosen = _resolve(_options.PrepareOptions, config, options)
    from glmtune.commands.prepare import run

    return run(chosen)


def chat(config: _Config = None, **options: _Any) -> dict[str, _Any]:
    """Answer `prompt` once. Returns `{"reply": text}`."""
    chosen = _resolve(_options.ChatOptions, config, options)
    from glmtune.commands.chat import run

    return run(chosen)


def export(config: _Config = None, **options: _Any) -> dict[str, _Any]:
    """Write a stand-alone model to `output`, and check it against the trained one. Returns what the check found."""
    chosen = _resolve(_options.ExportOptions, config, options)
    from glmtune.commands.export import run

    return run(chosen)


def serve(config: _Config = None, **options: _Any) -> dict[str, _Any]:
    """Answer OpenAI's API over HTTP until Ctrl-C or SIGTERM. Returns how much was generated."""
    chosen = _resolve(_options.ServeOptions, config, options)
    from glmtune.commands.serve import run

    return run(chosen)
