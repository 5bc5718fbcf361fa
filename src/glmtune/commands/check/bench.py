"""What the checks share. torch is imported on first use, so that a broken one fails a check and not the command."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glmtune.core.config.options import PlanOptions

if TYPE_CHECKING:
    import torch


@dataclass
class Bench:
    scratch: Path
    wanted_device: Any = "auto"
    wanted_dtype: str = "auto"
    time_limit: float = 120.0

    @cached_property
    def device(self) -> "torch.device":
        from glmtune.builders.hardware import choose_device

        return choose_device(PlanOptions(device=self.wanted_device))

    @cached_property
    def dtype(self) -> "torch.dtype":
        from glmtune.builders.hardware import choose_dtype

        return choose_dtype(self.wanted_dtype, self.device, None)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def model(self, model_type: str, **settings: Any) -> Path:
        """The folder of a random model, written on first use."""
        from glmtune.commands.check.tiny import write_causal

        folder = self.scratch / "-".join([model_type, *map(str, settings.values())])
        if not folder.exists():  # A process that is killed must leave no half of one.
            write_causal(folder.with_name("unfinished"), model_type, **settings).rename(folder)
        return folder
