"""Track the best evaluation loss and early stopping. Both follow from the metrics log, so resuming needs no state."""

import logging
import math
import zlib
from collections.abc import Sequence
from typing import Any

from glmtune.core.config.options import TrainOptions
from glmtune.core.example import Example
from glmtune.core.storage.run_results import compare_with_best
from glmtune.training.checkpoint.run_folder import RunFolder

log = logging.getLogger(__name__)

EVAL_SET = "eval_set"


class BestTracker:
    def __init__(self, options: TrainOptions, held_out: Sequence[Example], rows: Sequence[dict[str, Any]]) -> None:
        self._patience = options.patience
        self._lowest, self._evaluations_since = math.inf, 0
        self.tag = {EVAL_SET: _checksum(held_out)} if options.keeps_best and held_out else {}
        """Marks each evaluation's row with its data, which may change on resuming and make losses incomparable."""
        tagged = [row for row in rows if EVAL_SET in row] if self.tag else []
        for row in tagged:
            if row[EVAL_SET] == self.tag[EVAL_SET]:
                self.note(math.nan if row["eval_loss"] is None else row["eval_loss"])
            else:
                self._lowest, self._evaluations_since = math.inf, 0
        if tagged and tagged[-1][EVAL_SET] != self.tag[EVAL_SET]:
            log.warning("The evaluation data has changed, so the next evaluation replaces the best weights.")

    def note(self, loss: float) -> bool:
        """Record an evaluation loss, and return whether it is the best so far."""
        if self.tag and loss < self._lowest:
            self._lowest, self._evaluations_since = loss, 0
            return True
        self._evaluations_since += 1
        return False

    @property
    def is_out_of_patience(self) -> bool:
        return self._patience is not None and self._evaluations_since >= self._patience

    def conclude(self, folder: RunFolder, step: int, total: int) -> dict[str, Any]:
        """Log where the best weights are, and return the keys that the run's summary gains."""
        if not self.tag:
            return {}
        if step < total and self.is_out_of_patience:
            log.info("Stopped early, after step %d of %d: --patience %d has run out.", step, total, self._patience)
        if kept := folder.read_best():
            self._announce(folder, kept)
        else:
            log.warning("%s is missing or damaged: it was changed, or no evaluation loss was finite.", folder.best)
        return {"best_step": kept.get("step"), "best_eval_loss": kept.get("eval_loss"), "stopped_early": step < total}

    def _announce(self, folder: RunFolder, kept: dict[str, Any]) -> None:
        if not compare_with_best(folder.final, folder.last_metric("eval_loss").get("eval_loss")):
            log.info("The best weights, those of step %s, are in %s. final/ is as good.", kept.get("step"), folder.best)
        unkept = [row for row in folder.metric_rows() if row.get("eval_loss") is not None and EVAL_SET not in row]
        lowest = min(unkept, key=lambda row: row["eval_loss"], default=None)
        if lowest and lowest["eval_loss"] < kept.get("eval_loss", math.inf):
            log.warning(
                "Step %d had a still lower evaluation loss, %.4f, but best/ was not being kept then.",
                *(lowest["step"], lowest["eval_loss"]),
            )


def _checksum(examples: Sequence[Example]) -> int:
    value = 0
    for example in examples:
        for ids in (example.input_ids, example.target_ids):
            value = zlib.crc32(ids.astype("<i4").tobytes(), value)
    return value
