"""Choose the engine and the weight placement that a plan asks for."""

from collections.abc import Mapping
from typing import Any

from glmtune.core.config.options import TrainOptions
from glmtune.core.example import Example
from glmtune.core.plan import Plan
from glmtune.distributed.context import DistributedContext
from glmtune.distributed.fsdp import FsdpPlacement
from glmtune.distributed.replicated import DdpPlacement
from glmtune.distributed.zero3 import Zero3Placement
from glmtune.engines.base import BaseEngine
from glmtune.engines.native import NativeEngine
from glmtune.engines.zero import ZeroEngine
from glmtune.methods.tuned import TunedModel
from glmtune.models.loading.placement import Placement
from glmtune.objectives.base import Objective


def make_placement(plan: Plan, world: DistributedContext) -> Placement:
    if plan.layout.engine == "ddp" and world.size == 1:
        return Placement()
    world.connect(plan.device)
    if not plan.layout.shards_weights:
        return DdpPlacement(world, plan)
    return (FsdpPlacement if plan.layout.engine == "fsdp" else Zero3Placement)(world, plan)


def make_engine(
    model: TunedModel,
    objective: Objective,
    recipe: TrainOptions,
    world: DistributedContext,
    zero_tuning: Mapping[str, Any],
    like: Example,
) -> BaseEngine:
    if model.plan.layout.engine != "deepspeed":
        return NativeEngine(model, objective, recipe, world)
    return ZeroEngine(model, objective, recipe, world, zero_tuning, like)
