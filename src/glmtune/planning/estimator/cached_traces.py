"""Keep the dry run's traces between starts. The plan is still chosen afresh, from the memory that is free then."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from glmtune.core.config.options import Options
from glmtune.core.config.options.base import OUTPUT
from glmtune.core.plan import Plan
from glmtune.data.store.memo import remembered
from glmtune.methods.adapter import Adapter
from glmtune.models.family import Family
from glmtune.models.identity import family_identity, machine_identity, module_identity, shapes_of
from glmtune.planning.estimator.dry_run import DryRun, Timeline, Trace
from glmtune.planning.job import Job
from glmtune.planning.workload import MicroBatch

# These reach a trace only through its model, plan and micro-batch. Any other field or option is part of the key.
_FIELDS_LEFT_OUT = {"steps", "scoring", "generation"}
_OPTIONS_LEFT_OUT = {"model", "adapter", "data", "eval_data", "memory_limit", "epochs", "max_steps", "learning_rate"}


class CachedDryRun(DryRun):
    """A dry run that makes only the traces which no earlier start has made."""

    def scoring(self, plan: Plan, batch: MicroBatch) -> Timeline:
        trace = partial(super().scoring, plan, batch)
        traced = replace(self._as_traced(plan, batch), checkpointed_layers=0, offloaded_activations=None)
        return np.array(self._remembered("scoring", traced, batch, lambda: trace().tolist()), dtype=np.int64)

    def _trace_training(self, plan: Plan, batch: MicroBatch, every_layer: bool) -> Trace:
        trace = partial(super()._trace_training, plan, batch, every_layer)

        def compute() -> dict[str, Any]:
            made = trace()
            return vars(made) | {"timeline": made.timeline.tolist()}

        stored = self._remembered(["training", every_layer], plan, batch, compute)
        return Trace(**stored | {"timeline": np.array(stored["timeline"], dtype=np.int64)})

    def _remembered(self, kind: object, plan: Plan, batch: MicroBatch, compute: Callable[[], Any]) -> Any:
        nameless = replace(batch, shapes=tuple(replace(shape, origin="") for shape in batch.shapes))
        return remembered([kind, self._identity, repr(plan), repr(nameless)], compute)

    @cached_property
    def _identity(self) -> list[object]:
        model = self.model
        return [machine_identity(model.plan.device), _describe(self._job), module_identity(model.modules)]


def _describe(value: object) -> object:
    if isinstance(value, Job):
        names = (each.name for each in fields(value) if each.name not in _FIELDS_LEFT_OUT)
        return {name: _describe(getattr(value, name)) for name in names}
    if isinstance(value, Family):
        return [family_identity(value), shapes_of(value.folder.outline or {})]
    if isinstance(value, Adapter):
        return [value.method, value.config, shapes_of(value.tensors)]
    if isinstance(value, Options):
        given = ((name, each) for name, each in value if value.spec(name).role != OUTPUT)
        return {name: repr(each) for name, each in given if name not in _OPTIONS_LEFT_OUT}
    return repr(value)
