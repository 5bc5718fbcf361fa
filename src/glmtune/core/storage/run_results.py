"""Find a run's results and checkpoints without importing torch."""

import logging
from contextlib import suppress
from pathlib import Path

from glmtune.core.errors import InputError
from glmtune.core.storage.files import read_json_object
from glmtune.core.storage.manifest import MANIFEST, read_manifest

log = logging.getLogger(__name__)

LOCK_FILE, STATUS_FILE = ".glmtune-lock", ".glmtune-status.json"


def option_that_loads(saved: Path) -> str | None:
    """Which option loads a saved folder: `adapter` or `model`. None without a manifest."""
    manifest = read_manifest(saved)
    if manifest is None:
        return None
    return "model" if manifest.method in ("full", "freeze") else "adapter"


def last_checkpoint(run: Path) -> Path | None:
    return max((path.parent for path in run.glob(f"checkpoints/step-*/{MANIFEST}")), default=None)


def warn_if_best_beats(final: Path) -> None:
    """Warn if `final` is a run's final/, and its best/ had a lower evaluation loss."""
    if final.name == "final":
        with suppress(InputError):  # The run has not finished, or kept no best/.
            summary = read_json_object(final.with_name("summary.json"))
            if "best_step" in summary:
                compare_with_best(final, summary.get("eval_loss"))


def compare_with_best(final: Path, final_loss: float | None) -> bool:
    """Warn, and return True, if best/ has the lower evaluation loss. None stands for a loss that is not finite."""
    best = final.with_name("best")
    kept, option = read_json_object(best / "best.json"), option_that_loads(best)
    loss = kept.get("eval_loss")
    if not option or not isinstance(loss, float) or (isinstance(final_loss, float) and final_loss <= loss):
        return False
    last = f"{final_loss:.4f}" if isinstance(final_loss, float) else "one that is not finite"
    log.warning(
        "%s beats %s: its evaluation loss, at step %s, is %.4f, against %s. To use it, give --%s %s.",
        *(best, final, kept.get("step"), loss, last, option, best),
    )
    return True
