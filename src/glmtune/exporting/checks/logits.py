"""Read an export back, and compare its logits with the trained model's."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from glmtune.core.errors import InputError, RunError
from glmtune.core.example import Example
from glmtune.exporting.checks.choices import HeldChoices
from glmtune.exporting.checks.streamed import StreamedModel
from glmtune.methods.adapter import read_adapter
from glmtune.models.registry import open_family
from glmtune.weights.writing import DeferredTensor

# Relative to the largest logit, since rounding errors grow with it. benchmarks/export.py measures them.
_RELATIVE_TOLERANCE = {"auto": 2e-5, "float32": 2e-5, "float16": 1e-2, "bfloat16": 5e-2}
_RELATIVE_TOLERANCE |= {"f32": 2e-5, "f16": 1e-2, "bf16": 5e-2, "q8_0": 0.1, "q4_0": 0.5}
_LOSSLESS = ("auto", "float32", "f32")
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
        self.tolerance = tolerance or self._default(dtype)
        self._allows_rounding = dtype not in _LOSSLESS and not tolerance

    def measure(
        self, folder: Path, unrounded: Mapping[str, DeferredTensor], quantization: str | None, scratch: Path
    ) -> float:
        """Return the largest difference in a logit. Past the tolerance it is an error, unless it is all rounding.

        `unrounded` has a merged export's weights as they were before rounding. For an adapter it is empty.
        """
        family, device = self._trained.family, self._trained.model.plan.device
        try:
            if unrounded:
                exported = StreamedModel(open_family(str(folder)), None, None, device, scratch)
            else:
                exported = StreamedModel(family, read_adapter(folder).for_family(family), quantization, device, scratch)
        except InputError as error:
            cause = str(error).splitlines()[0]
            raise RunError(
                f"The export cannot be read back: {cause}", "Nothing was kept. Use glmtune serve."
            ) from error
        drift, changed = self._drift(exported, self._logits), self._choices.changed
        remedy = "Use --dtype float32" if "16" in self._dtype else "Use glmtune serve"
        if drift > self.tolerance and not (self._allows_rounding and self._is_only_rounded(exported, unrounded)):
            raise _drifted(drift, self.tolerance, remedy)
        if changed > _CHANGED_CHOICES[self._dtype]:
            raise _chose_otherwise(changed, remedy)
        return drift

    def measure_weights(self, stored: Mapping[str, DeferredTensor], unrounded: Mapping[str, DeferredTensor]) -> float:
        """As `measure`, for the weights of a GGUF file, which is known to hold `unrounded`, rounded.

        Quantization would hide a wrong merge, so that is checked before rounding, by default to float32's tolerance.
        """
        is_lossless = self._dtype in _LOSSLESS
        tolerance = self._default("float32") if self._allows_rounding else self.tolerance
        drift = self._drift(self._trained.with_weights(stored if is_lossless else unrounded), self._logits)
        if drift > tolerance:
            raise _drifted(drift, tolerance, "Use glmtune serve")
        if self._choices.changed > _CHANGED_CHOICES["float32"]:
            raise _chose_otherwise(self._choices.changed, "Use glmtune serve")
        if not is_lossless:
            drift = self._drift(self._trained.with_weights(stored), self._logits)
            if drift > self.tolerance and not (self._allows_rounding and drift < torch.inf):
                raise _drifted(drift, self.tolerance, "Use a wider --gguf-type")
        return drift

    def _is_only_rounded(self, exported: StreamedModel, unrounded: Mapping[str, DeferredTensor]) -> bool:
        """Whether, to float32's tolerance, the merge is the trained model and the files are that merge, rounded."""
        stored, tolerance = exported.base_weights, self._default("float32")
        if any(name not in unrounded or tuple(unrounded[name].shape) != tuple(stored[name].shape) for name in stored):
            return False
        if self._drift(exported.with_weights(unrounded), self._logits) > tolerance:
            return False
        rounded = {name: _rounded(unrounded[name], weight.dtype) for name, weight in stored.items()}
        return self._drift(exported.with_weights(rounded), self._logits_of(exported)) <= tolerance

    def _default(self, dtype: str) -> float:
        return max(_RELATIVE_TOLERANCE[dtype] * float(self._logits.abs().max()), _MIN_TOLERANCE)

    def _drift(self, streamed: StreamedModel, expected: torch.Tensor) -> float:
        return float(self._logits_of(streamed).sub_(expected).abs_().nan_to_num_(torch.inf, torch.inf).max())

    def _logits_of(self, streamed: StreamedModel) -> torch.Tensor:
        with self._choices.holding(streamed.model.network):
            return streamed.logits(self._prompts)


def _drifted(drift: float, tolerance: float, remedy: str) -> RunError:
    return RunError(
        f"The export's logits differ from the trained model's by up to {drift:.2g}, "
        f"and the tolerance is {tolerance:.2g}. Nothing was kept.",
        f"{remedy}, or accept the difference with a higher --tolerance.",
    )


def _chose_otherwise(share: float, remedy: str) -> RunError:
    return RunError(
        f"In one layer, {share:.0%} of the experts or keys that the export chooses are not "
        "the trained model's. Nothing was kept.",
        f"{remedy}.",
    )


def _rounded(weight: DeferredTensor, dtype: torch.dtype) -> DeferredTensor:
    if matrix := weight.matrix:
        return DeferredTensor.of_matrices(weight.shape, dtype, lambda index: matrix(index).to(dtype))
    return DeferredTensor(weight.shape, dtype, lambda: (piece.to(dtype) for piece in weight.pieces()))
