"""Generate replies with the weights being trained, and reward them. The ranks divide both."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from glmtune.core.chat.template import Template
from glmtune.core.config.options import DecodingOptions
from glmtune.core.errors import RunError, first_line
from glmtune.core.example import Example
from glmtune.data.batching.order import seeded
from glmtune.devices.out_of_memory import is_out_of_memory
from glmtune.distributed.context import DistributedContext, Poll
from glmtune.engines.gradients import own_poll
from glmtune.generation.continuation import Reply
from glmtune.generation.generator import Generator
from glmtune.generation.group_sampling import draw_tokens
from glmtune.generation.request import Request
from glmtune.generation.sampling import Sampler
from glmtune.methods.tuned import TunedModel
from glmtune.rewards.lockstep import in_lockstep
from glmtune.rewards.records import Completion, Prompt
from glmtune.rewards.total import Rewards, Score
from glmtune.rewards.user_reward import RewardError
from glmtune.tokenization.replies import parse_reply

Item = TypeVar("Item")


class Rollout(NamedTuple):
    """One reply to a prompt, and its reward."""

    ids: list[int]
    """The generated tokens, with the one that ended the reply."""
    stopped: bool
    score: Score


@dataclass(frozen=True)
class Policy:
    """A model that answers prompts. Every rank must make the same calls, and gets the same results."""

    model: TunedModel
    world: DistributedContext
    template: Template
    decoding: DecodingOptions
    position_limit: int | None
    rewards: Rewards
    cache_tokens: int
    count: Callable[[int], None] | None = None
    """It is told how many of this rank's replies have finished."""

    def roll_out(self, prompts: Sequence[Prompt], size: int, step: int | None, poll: Poll) -> list[list[Rollout]]:
        """Give each prompt `size` replies. Without a training `step`, they are decoded as in `predict`."""
        layout, world = self.model.plan.layout, self.world
        world.begin("sampling")
        world.agree_to_go_on(poll)
        own = _share(range(len(prompts) * size), world.rank // layout.tensor_parallel, layout.replicas)
        examples = {number: prompts[number // size].example for number in own}
        replies = self._from_all("the replies", lambda: self._generate(examples, step, poll), layout.tensor_parallel)
        world.begin("computing rewards")
        completions = [
            self.completion(prompts[place], *replies[place * size + sample])
            for place in _share(range(len(prompts)), world.rank, world.size)
            for sample in range(size)
        ]
        scores = self._from_all("the rewards", lambda: self.rewards(completions))
        rollouts = [Rollout(*reply, score) for reply, score in zip(replies, scores, strict=True)]
        return [rollouts[start : start + size] for start in range(0, len(rollouts), size)]

    def completion(self, prompt: Prompt, ids: list[int], stopped: bool) -> Completion:
        parsed = parse_reply(self.template, prompt.example, ids[: len(ids) - stopped], stopped, prompt.tools)
        return Completion(prompt, ids, stopped, self.text(prompt, ids, stopped), parsed)

    def text(self, prompt: Prompt, ids: list[int], stopped: bool) -> str:
        return self.template.reply_text(ids[: len(ids) - stopped], self.template.opens_reasoning(prompt.example))

    def _from_all(self, what: str, work: Callable[[], list[Item]], stride: int = 1) -> list[Item]:
        """Join the results of every `stride`th rank. If one fails, all do, so that they can save together."""
        try:
            own = work()
        except (RewardError, _SamplingFailed) as error:
            self.world.gather(what, error)
            raise
        gathered: list[Any] = self.world.gather(what, own)
        if failures := [each for each in gathered if isinstance(each, Exception)]:
            raise failures[0]
        return [item for part in gathered[::stride] for item in part]

    def _generate(self, examples: dict[int, Example], step: int | None, poll: Poll) -> list[tuple[list[int], bool]]:
        """The generator lasts for this call only: its cache is of these weights, and training needs the memory."""
        model, replies = self.model, dict[int, tuple[list[int], bool]]()
        chooser = _Chooser(self.decoding)
        choose = None if step is None else chooser
        generator = Generator([model], self.cache_tokens, keeps_replies=False, choose=choose)
        numbers: dict[Request, int] = {}
        waiting = sorted(examples, key=lambda number: examples[number].input_ids.tobytes(), reverse=True)
        with self._generating():
            while waiting or numbers:
                while waiting and len(numbers) < 2 * model.plan.generation_batch_size:
                    number = waiting.pop()
                    request = Request(self.template, examples[number], self.decoding, self.position_limit, number)
                    assert request.sampler or step is None
                    if request.sampler and step is not None:
                        chooser.randoms[request.sampler] = seeded(self.decoding.seed, step, number)
                    generator.add(request)
                    numbers[request] = number
                own_poll(self.world, poll)()
                for request in (each for each in generator.step() if each not in generator.requests):
                    if not request.reply:
                        raise _no_reply(request, step) from request.error
                    ids, stopped = request.reply.ids, request.reply.stopped
                    stop = chooser.last.get(request.sampler, min(self.template.stop_ids, default=0))
                    replies[numbers.pop(request)] = [*ids, *[stop] * stopped], stopped
                    if self.count:
                        self.count(len(replies))
        return [replies[number] for number in examples]

    @contextmanager
    def _generating(self) -> Iterator[None]:
        model = self.model
        paced = in_lockstep(model, self.world, self.template) if model.plan.layout.shards_weights else nullcontext()
        with model.evaluating(), paced:
            yield


class _SamplingFailed(RunError):
    pass


def _no_reply(request: Request, step: int | None) -> _SamplingFailed:
    error, place = request.error or RuntimeError(), f" at step {step}" if step else ""
    cause = f"{request.prompt.origin} got no reply{place}: {first_line(error)}"
    if is_out_of_memory(error):
        return _SamplingFailed(cause, "Lower --max-new-tokens or --max-length.")
    remedy = "If training has diverged, lower --learning-rate, or change float16 for --dtype bfloat16 or float32."
    return _SamplingFailed(cause, remedy * isinstance(error, RunError))


class _Chooser:
    """Draws the tokens of a decoding batch. Each reply has its own random state, so batching changes none."""

    def __init__(self, decoding: DecodingOptions) -> None:
        self._settings = decoding.temperature, decoding.top_k, decoding.top_p
        self.randoms: dict[Sampler, np.random.RandomState] = {}
        self.last: dict[Sampler | None, int] = {}
        """Each reply's latest token. A model may have several that end a reply, and the one drawn is trained."""

    def __call__(self, samplers: Sequence[Sampler], logits: torch.Tensor) -> list[int | Reply | RunError]:
        tokens = draw_tokens(logits, [self.randoms[sampler] for sampler in samplers], *self._settings)
        self.last.update(zip(samplers, tokens, strict=True))
        return [sampler.append(token) for sampler, token in zip(samplers, tokens, strict=True)]


def _share(items: range, part: int, parts: int) -> range:
    return items[len(items) * part // parts : len(items) * (part + 1) // parts]
