"""Tune the garbage collector, whose walks over torch's and transformers' objects take a third of start-up."""

import atexit
import gc

_FULL_THRESHOLD = 1000


def collect_less_often() -> None:
    """Make full collections rare for the rest of the process. Do not call it when glmtune is used as a library."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _FULL_THRESHOLD)
    atexit.register(gc.freeze)
