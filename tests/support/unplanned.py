"""Shortcuts that make a tiny job several times as quick. Tests marked `planned` do without them."""

import os

from glmtune.builders import hardware, planner, sample_replies
from glmtune.devices import allocator


def take_the_fastest_plan(patch):
    """Skip the memory estimate."""
    patch.setattr(planner, "_choose", lambda job, options, plans, room: planner.PlanSelection(plans[0], room, None))


def keep_freed_memory(patch):
    """A job returns each tensor to the system to keep to its estimate, and pays for that in page faults."""
    allocator._set_thresholds(2**25, 2**30, mappings=0)
    patch.setattr(allocator, "_set_thresholds", lambda *_, **__: None)


def take_all_shortcuts(patch):
    """Also skip fsync, garbage collection, and sample replies unless `sample_replies` or `sample_tokens` is set."""
    take_the_fastest_plan(patch)
    keep_freed_memory(patch)
    patch.setattr(os, "fsync", lambda _: None)
    patch.setattr(hardware, "loaded_modules", ())
    is_slow = sample_replies._is_slow
    patch.setattr(sample_replies, "_is_slow", lambda *given: not given[-1].options.sample_tokens or is_slow(*given))
