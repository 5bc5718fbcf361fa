"""The inputs of a memory estimate, apart from the plan."""

from dataclasses import dataclass, field
from functools import cached_property

from glmtune.core.config.options import MethodOptions, TrainOptions
from glmtune.core.plan import Plan
from glmtune.data.batching.packing import computed_tokens, tied_runs
from glmtune.methods.adapter import Adapter
from glmtune.methods.base import Method
from glmtune.methods.registry import make_method
from glmtune.models.family import Family
from glmtune.planning.workload import ExampleSize, Steps, longest


@dataclass(frozen=True)
class Generation:
    prompt: ExampleSize
    """The longest prompt."""
    new_tokens: int
    beams: int = 1
    replies: int = 1
    """The most replies wanted at once."""
    mean_prompt_tokens: int | None = None
    """Given this, the cache holds one longest prompt among mean ones. Longer ones then run fewer at a time."""
    group_size: int = 1
    """How many replies share each prompt."""

    def cache_tokens(self, plan: Plan) -> int:
        """The size of the generator's cache."""
        replies = plan.generation_batch_size
        others = (-(-replies // self.group_size) - 1) * (self.mean_prompt_tokens or self.prompt.tokens)
        return self.beams * (self.prompt.tokens + others + replies * self.new_tokens)


@dataclass(frozen=True)
class Job:
    family: Family
    adapter: Adapter | None
    quantization: str | None
    training: TrainOptions | None = None
    steps: Steps = field(default_factory=list)
    scoring: Steps = field(default_factory=list)
    generation: Generation | None = None
    local_processes: int = 1
    teacher: "Job | None" = None
    """The teacher of a distillation. It has no work of its own: it reads the steps and the scoring of this job."""

    @property
    def frozen_layers(self) -> int:
        """How many of the lowest layers keep their own weights, and so can be streamed."""
        if self.training and self.training.method in ("full", "freeze"):
            return (
                self.training.frozen_layers(self.family.architecture.layers) if self.training.method == "freeze" else 0
            )
        return self.family.architecture.layers

    @cached_property
    def longest_tokens(self) -> int:
        return longest(self.steps + self.scoring + ([[self.generation.prompt]] if self.generation else [])).tokens

    @cached_property
    def longest_tie_tokens(self) -> int:
        """The smallest micro-batch that holds any pair whole, or 0 if no examples are tied."""
        return max((computed_tokens(run) for step in self.steps for run in tied_runs(step) if len(run) > 1), default=0)

    def method(self) -> Method:
        if self.training:
            return make_method(self.training, self.family, self.adapter)
        if self.adapter:
            return make_method(MethodOptions.model_construct(**self.adapter.options), self.family, self.adapter)
        return Method()
