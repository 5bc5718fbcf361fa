"""The task that learns from rewards: GRPO."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from glmtune.builders.data.reward_prompts import PromptDataset
from glmtune.builders.hardware import release_earlier_models
from glmtune.builders.tasks.base import RunStart, Task
from glmtune.core.config.options import DecodingOptions, EvalOptions, PlanCommandOptions, TrainOptions
from glmtune.core.config.options.objective import SAMPLING_DEFAULTS
from glmtune.core.errors import InputError
from glmtune.core.example import Example
from glmtune.core.reward_names import REWARD_CHOICES
from glmtune.core.system.progress import Progress
from glmtune.data.batching.shared_prefix import with_shared_prefixes
from glmtune.data.dataset import Dataset, Examples
from glmtune.distributed.context import Poll
from glmtune.evaluation.predictions import open_predictions
from glmtune.generation.sampling import warn_of_unused_options
from glmtune.methods.tuned import TunedModel
from glmtune.objectives.base import Objective
from glmtune.objectives.grpo import Grpo
from glmtune.planning.job import Generation
from glmtune.planning.workload import ExampleSize
from glmtune.rewards.batches import SampledBatches, reply_example, reward_metrics
from glmtune.rewards.records import Prompt
from glmtune.rewards.rollout import Policy, Rollout
from glmtune.rewards.starting_weights import StartingWeights
from glmtune.rewards.total import Rewards
from glmtune.training.batch_source import BatchSource
from glmtune.training.schedule import Schedule

log = logging.getLogger(__name__)

_MOST_REPLIES_AT_ONCE = 128
_REPLIES_WALKED = 4096


class GrpoTask(Task):
    """An evaluation answers each prompt once, greedily unless `eval` is told otherwise. Its "loss" is -reward."""

    _generation: Generation
    _start: StartingWeights | None = None
    _has_written_predictions = False

    @cached_property
    def rewards(self) -> Rewards:
        if not self.options.reward and not isinstance(self.options, PlanCommandOptions):
            raise InputError("--task grpo needs a --reward.", f"Give {REWARD_CHOICES}.")
        return Rewards(self.options.reward, self.options.reward_weights)

    def training_work(self, schedule: Schedule, data: Dataset, held_out: Dataset | None) -> dict[str, Any]:
        """Planned for replies that all run to their limit."""
        options = schedule.options
        longest = [self._checked(each).longest(1)[0] for each in (data, held_out) if each]
        walked = min(schedule.total, max(_REPLIES_WALKED // (options.batch_size * options.group_size), 1))
        prompts = [[data.examples[index] for index in schedule.indices(step + 1)] for step in range(walked)]
        if walked < schedule.total:
            prompts.append(self._checked(data).longest(options.batch_size))
        arrange = with_shared_prefixes if options.shares_prefixes else list
        steps = [list(map(ExampleSize.of, arrange(self._longest_replies(step, options)))) for step in prompts]
        replies = replies_at_once(options, max(map(len, prompts)), max(self.world.size, options.nproc or 1))
        mean = max(-(-sum(map(len, step)) // len(step)) for step in prompts)
        prompt, limit = ExampleSize.of(max(longest, key=len)), max(max(each.targets for each in step) for step in steps)
        self._generation = Generation(prompt, limit, 1, replies, mean, options.group_size)
        return {"steps": steps, "scoring": steps if options.beta else [], "generation": self._generation}

    def scoring_work(self, data: Dataset | None) -> dict[str, Any]:
        assert data
        options = self.options
        assert isinstance(options, EvalOptions)
        warn_of_unused_options(options)
        prompt, count = ExampleSize.of(self._checked(data).longest(1)[0]), len(data.examples)
        replies, mean = min(options.batch_size, count), -(-data.tokens // count)
        self._generation = Generation(prompt, options.max_new_tokens, options.num_beams, replies, mean)
        return {"generation": self._generation}

    def scored_examples(self, data: Dataset) -> Sequence[Example]:
        return []

    def load(self, run: RunStart) -> TunedModel:
        options = run.schedule.options
        if options.beta:
            model = run.load(None)
            # Other ranks have a scratch folder, which may be in memory.
            folder = Path(options.output) if options.output and Path(options.output).is_dir() else run.folder.path
            self._start = StartingWeights(model, folder)
            if run.checkpoint:
                del model
                release_earlier_models()
        if run.checkpoint or not options.beta:
            model = run.load(run.checkpoint)
        model.temperature = self._sampling.temperature
        return model

    def objective(self, model: TunedModel) -> Objective:
        assert isinstance(self.options, TrainOptions)
        as_reference = partial(self._start.in_place, model) if self._start else None
        return Grpo(self.options.settled_beta, as_reference, needs_every_reply=bool(self.options.router_loss))

    def batches(self, model: TunedModel, run: RunStart) -> BatchSource:
        assert isinstance(run.data, PromptDataset)
        return SampledBatches(self._policy(model, self._sampling), run.data.prompts, run.schedule)

    def evaluate(self, model: TunedModel, data: Dataset, poll: Poll) -> dict[str, float]:
        assert isinstance(data, PromptDataset)
        options, prompts = self.options, list(data.prompts)
        greedy = DecodingOptions(max_new_tokens=self._sampling.max_new_tokens)
        policy = self._policy(model, greedy)
        with ExitStack() as stack:
            if isinstance(options, EvalOptions):
                progress = stack.enter_context(
                    Progress("generating", max(len(prompts) // model.plan.layout.replicas, 1))
                )
                policy = replace(policy, decoding=options, count=progress.update)
            rollouts = [rollout for [rollout] in policy.roll_out(prompts, 1, None, poll)]
        if unrewarded := sum(each.score.total is None for each in rollouts):
            log.warning(
                "Every reward is None for %d of %d replies, so the mean is without them.", unrewarded, len(prompts)
            )
        if isinstance(options, EvalOptions) and self.world.is_main and not self._has_written_predictions:
            self._has_written_predictions = True  # Those of the base model come second.
            if table := open_predictions(options):
                table.write([_row(policy, *pair) for pair in zip(prompts, rollouts, strict=True)])
        metrics = reward_metrics(rollouts, self.rewards.names)
        return {"loss": 0.0 - metrics["reward"], **metrics}

    @cached_property
    def _sampling(self) -> DecodingOptions:
        return DecodingOptions(**self.options.model_dump(include={"seed", *SAMPLING_DEFAULTS}))

    def _policy(self, model: TunedModel, decoding: DecodingOptions) -> Policy:
        setup, cache_tokens = self.setup, self._generation.cache_tokens(model.plan)
        return Policy(model, self.world, setup.template, decoding, setup.position_limit, self.rewards, cache_tokens)

    def _checked(self, data: Dataset) -> Examples:
        """Refuse data that lacks a column which a reward requires. Return its prompts' tokens."""
        assert isinstance(data, PromptDataset)
        assert isinstance(data.examples, Examples)
        self.rewards.use_columns(data.columns, data.name)
        return data.examples

    def _reply_tokens(self, prompt: Example) -> int:
        position = int(prompt.positions[:, -1] @ self.setup.template.position_step)
        limit, most = self.setup.position_limit, self._sampling.max_new_tokens
        return min(most, limit - position) if limit else most

    def _longest_replies(self, prompts: Sequence[Example], options: TrainOptions) -> list[Example]:
        """Stand-ins for the replies of a step. They part at their first token."""
        step = self.setup.template.position_step
        return [
            reply_example(prompt, [sample] * self._reply_tokens(prompt), step)
            for prompt in prompts
            for sample in range(options.group_size)
        ]


def replies_at_once(options: TrainOptions, prompts: int, processes: int) -> int:
    """The most replies that one replica samples together."""
    replicas = max(processes // (options.tensor_parallel or 1), 1)
    return min(-(-prompts * options.group_size // replicas), _MOST_REPLIES_AT_ONCE)


def _row(policy: Policy, prompt: Prompt, rollout: Rollout) -> dict[str, Any]:
    reply = policy.completion(prompt, rollout.ids, rollout.stopped).parsed
    row = {"prediction": reply.shown, "reference": prompt.answer.shown if prompt.answer else ""}
    return {**row, "record": prompt.origin, "reasoning": reply.reasoning, "reward": rollout.score.total}
