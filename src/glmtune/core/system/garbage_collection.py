"""Importing torch and transformers makes a million objects that last. Walking them takes a third of the start-up."""

import atexit
import gc

_YOUNGER_COLLECTIONS_FOR_A_FULL_ONE = 1000


def collect_less_often() -> None:
    """Only for a process of our own. Young cycles, which may hold tensors, are freed as soon as before."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _YOUNGER_COLLECTIONS_FOR_A_FULL_ONE)
    atexit.register(gc.freeze)
