"""Read an export back, and compare its logits with the trained model's."""

from collections.abc import Sequence
from pathlib import Path

import torch

from glmtune.core.errors import InputError, RunError
from glmtune.core.example import Example
from glmtune.exporting.checks.choices import HeldChoices
from glmtune.exporting.checks.streamed import StreamedModel
from glmtune.methods.adapter import read_adapter
from glmtune.models.registry import open_family

# Relative to the largest logit, since rounding errors grow with it. benchmarks/export.py measures them.
_RELATIVE_TOLERANCE = {"auto": 2e-5, "float32": 2e-5, "float16": 1e-2, "bfloat16": 5e-2}
_MIN_TOLERANCE = 1e-4
# Rounding changes only near ties, and a wrong router or indexer most of a layer's choices.
_CHANGED_CHOICES = {"auto": 0.02, "float32": 0.02, "float16": 0.25, "bfloat16": 0.25}


class LogitCheck:
    def __init__(self, trained: StreamedModel, prompts: Sequence[Example], dtype: str, tolerance: float | None) -> None:
        self._trained, self._prompts, self._dtype = trained, prompts, dtype
        self._choices = HeldChoices()
        self._logits = self._logits_of(trained)
        if not self._logits.isfinite().all():
            raise InputError("The trained model's logits are not finite.", "Export an earlier checkpoint.")
        self.tolerance = tolerance or max(_RELATIVE_TOLERANCE[dtype] * float(self._logits.abs().max()), _MIN_TOLERANCE)

    def measure(self, folder: Path, is_merged: bool, quantization: str | None, scratch: Path) -> float:
        """Return the largest difference in a logit, or raise an error if it is past the tolerance."""
        family, device = self._trained.family, self._trained.model.plan.device
        try:
            if is_merged:
                exported = StreamedModel(open_family(str(folder)), None, None, device, scratch)
            else:
                exported = StreamedModel(family, read_adapter(folder).for_family(family), quantization, device, scratch)
        except InputError as error:
            cause = str(error).splitlines()[0]
            raise RunError(
                f"The export cannot be read back: {cause}", "Nothing was kept. Use glmtune serve."
            ) from error
        drift = float(self._logits_of(exported).sub_(self._logits).abs_().nan_to_num_(torch.inf, torch.inf).max())
        if drift > self.tolerance:
            wider = "Use --dtype float32, or accept" if "16" in self._dtype else "Use glmtune serve, or accept"
            raise RunError(
                f"The export's logits differ from the trained model's by up to {drift:.2g}, "
                f"and the tolerance is {self.tolerance:.2g}. Nothing was kept.",
                f"{wider} the difference with a higher --tolerance.",
            )
        if self._choices.changed > _CHANGED_CHOICES[self._dtype]:
            raise RunError(
                f"In one layer, {self._choices.changed:.0%} of the experts or keys that the export chooses are not "
                "the trained model's. Nothing was kept.",
                "Use --dtype float32." if "16" in self._dtype else "Use glmtune serve.",
            )
        return drift

    def _logits_of(self, streamed: StreamedModel) -> torch.Tensor:
        with self._choices.holding(streamed.model.network):
            return streamed.logits(self._prompts)
