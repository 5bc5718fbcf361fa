"""Shortcuts that make a tiny job several times as quick. Tests marked `planned` do without them."""

import os

from glmtune.builders import hardware, planner, sample_replies


def take_the_fastest_plan(patch):
    """Skip the memory estimate."""
    patch.setattr(planner, "_choose", lambda job, options, plans, room: planner.PlanSelection(plans[0], room, None))


def take_all_shortcuts(patch):
    """Also skip fsync, garbage collection, and sample replies unless `sample_replies` or `sample_tokens` is set."""
    take_the_fastest_plan(patch)
    patch.setattr(os, "fsync", lambda _: None)
    patch.setattr(hardware, "loaded_modules", ())
    is_slow = sample_replies._is_slow
    patch.setattr(sample_replies, "_is_slow", lambda *given: not given[-1].options.sample_tokens or is_slow(*given))
