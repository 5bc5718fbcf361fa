"""Planning takes several times as long as training a tiny model, so only tests marked `planned` do it."""

from glmtune.builders import planner


def take_the_fastest_plan(patch):
    patch.setattr(planner, "_choose", lambda job, options, plans, room: planner.Fit(plans[0], room, None))
