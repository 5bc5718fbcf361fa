"""TensorBoard, Weights & Biases and SwanLab. Each gets the logged metrics, and none of the data's text."""

import os
import secrets
import signal
from pathlib import Path
from typing import Any

from glmtune.core.system.extras import import_extra

# SwanLab would upload the terminal's output, git's state and a description of the machine.
_SWANLAB_SETTINGS = {
    "probe": dict.fromkeys(["hardware", "runtime", "requirements", "git", "monitor"], False),
    "terminal": {"proxy_type": "none"},
}


def import_tensorboard() -> Any:
    import_extra("tensorboard", "tensorboard", "--tensorboard")
    from torch.utils import tensorboard

    return tensorboard


def import_wandb() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # Its own telemetry.
    return import_extra("wandb", "wandb", "--wandb")


def import_swanlab() -> Any:
    return import_extra("swanlab", "swanlab", "--swanlab")


class TensorBoard:
    def __init__(self, folder: Path, suffix: str, step: int) -> None:
        # The purge hides the steps that an interrupted run logged after its last checkpoint.
        self._writer = import_tensorboard().SummaryWriter(
            str(folder), purge_step=step + 1, flush_secs=10, filename_suffix=suffix
        )

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def close(self, finished: bool) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, folder: Path, project: str, config: dict[str, Any], step: int) -> None:
        """Start a W&B run, or resume it under the same id."""
        wandb = import_wandb()
        # By default it would also upload the terminal's output, the code, and a description of the machine.
        settings = wandb.Settings(console="off", save_code=False, disable_git=True, x_disable_meta=True)
        self._run = wandb.init(
            project=project,
            name=folder.resolve().name,
            id=_run_id(folder / "wandb", step, secrets.token_hex(8)),
            resume="allow",
            dir=str(folder),
            config=config,
            settings=settings,
        )
        # Its own counter cannot go back to a checkpoint's step.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step, **values})

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=0 if finished else 1)


class SwanLab:
    def __init__(self, folder: Path, project: str, mode: str | None, config: dict[str, Any], step: int) -> None:
        """Start an experiment in `[WORKSPACE/]PROJECT`, or resume it under the same id."""
        self._swanlab, logs = import_swanlab(), folder / "swanlog"
        workspace, _, project = project.rpartition("/")
        settings, on_interrupt = self._swanlab.Settings(**_SWANLAB_SETTINGS), signal.getsignal(signal.SIGINT)
        self._swanlab.init(
            project=project,
            workspace=workspace or None,
            name=folder.resolve().name,
            id=_run_id(logs, step, secrets.token_hex(8)),
            resume="allow" if (mode or os.environ.get("SWANLAB_MODE") or "cloud") in ("cloud", "online") else None,
            log_dir=str(logs),
            mode=mode,
            config=config,
            settings=settings,
        )
        if on_interrupt and signal.getsignal(signal.SIGINT) != on_interrupt:
            signal.signal(signal.SIGINT, on_interrupt)  # Ctrl-C must save a checkpoint, not end the experiment first.

    def log(self, step: int, values: dict[str, float]) -> None:
        self._swanlab.log(values, step=step)

    def close(self, finished: bool) -> None:
        if finished:
            self._swanlab.finish()
        else:
            self._swanlab.finish("crashed", error="The run did not finish.")


def _run_id(logs: Path, step: int, new: str) -> str:
    """The id that a resumed run has had in a tracker. A run that starts again gets the new one."""
    file = logs / "glmtune-run-id"
    if not step or not file.is_file():
        logs.mkdir(exist_ok=True)
        file.write_text(new, encoding="utf-8")
    return file.read_text(encoding="utf-8")


Tracker = TensorBoard | WeightsAndBiases | SwanLab
