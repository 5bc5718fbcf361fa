"""Choose the engine and the weight placement that a plan asks for."""

from collections.abc import Mapping
from typing import Any

from glmtune.core.config.options import TrainOptions
from glmtune.core.example import Example
from glmtune.core.plan import Plan
from glmtune.distributed.context import DistributedContext
from glmtune.distributed.fsdp import Sharded
from glmtune.distributed.replicated import Replicated
from glmtune.distributed.zero3 import Partitioned
from glmtune.engines.base import BaseEngine
from glmtune.engines.native import Native
from glmtune.engines.zero import Zero
from glmtune.methods.tuned import TunedModel
from glmtune.models.loading.placement import Placement
from glmtune.objectives.base import Objective


def make_placement(plan: Plan, world: DistributedContext) -> Placement:
    if plan.layout.engine == "ddp" and world.size == 1:
        return Placement()
    world.connect(plan.device)
    if not plan.layout.shards_weights:
        return Replicated(world, plan)
    return (Sharded if plan.layout.engine == "fsdp" else Partitioned)(world, plan)


def make_engine(
    model: TunedModel,
    objective: Objective,
    recipe: TrainOptions,
    world: DistributedContext,
    zero_tuning: Mapping[str, Any],
    like: Example,
) -> BaseEngine:
    if model.plan.layout.engine != "deepspeed":
        return Native(model, objective, recipe, world)
    return Zero(model, objective, recipe, world, zero_tuning, like)
