"""TensorBoard and Weights & Biases. Each gets the logged metrics, and none of the data's text."""

import os
import secrets
from pathlib import Path
from typing import Any

from glmtune.core.system.extras import import_extra


def import_tensorboard() -> Any:
    import_extra("tensorboard", "tensorboard", "--tensorboard")
    from torch.utils import tensorboard

    return tensorboard


def import_wandb() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # Its own telemetry.
    return import_extra("wandb", "wandb", "--wandb")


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
        wandb, id_file = import_wandb(), folder / "wandb" / "glmtune-run-id"
        if not step or not id_file.is_file():
            id_file.parent.mkdir(exist_ok=True)
            id_file.write_text(secrets.token_hex(8), encoding="utf-8")
        # By default it would also upload the terminal's output, the code, and a description of the machine.
        settings = wandb.Settings(console="off", save_code=False, disable_git=True, x_disable_meta=True)
        self._run = wandb.init(
            project=project,
            name=folder.resolve().name,
            id=id_file.read_text(encoding="utf-8"),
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


Tracker = TensorBoard | WeightsAndBiases
