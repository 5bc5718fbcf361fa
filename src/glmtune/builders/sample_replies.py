"""Generate a few short replies before and after training, for the report. Every rank does the same."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from glmtune.builders.setup import Setup
from glmtune.core.chat.conversation import Conversation
from glmtune.core.chat.reasoning import THINK
from glmtune.core.config.options import DecodingOptions
from glmtune.core.errors import BadRecord, first_line
from glmtune.core.example import Example
from glmtune.core.system.sizes import MIB
from glmtune.data.batching.packing import micro_batches
from glmtune.data.preprocessing.long_records import is_oversized
from glmtune.evaluation.metrics import repetition
from glmtune.generation.continuation import Reply
from glmtune.generation.decoding import generate
from glmtune.methods.tuned import TunedModel
from glmtune.ops.attention.cached import KEYS_IN_A_CALL
from glmtune.planning.estimator.phases import MemoryEstimate
from glmtune.reporting.facts import Sample, SampleReply
from glmtune.training.callback import Callback
from glmtune.training.schedule import Schedule

log = logging.getLogger(__name__)

_STEPS_BETWEEN = 1000
_MIN_TOKENS, _MAX_TOKENS = 16, 256
_RECORDS_TRIED, _SHORT_PROMPT = 64, 256
_SHOWN_CHARACTERS = 600
_LARGE_ON_A_CPU = 10**9
_MORE_REPETITION = 0.25
_MIN_SPARE = 16 * MIB
_ACTIVATION_FACTOR = 16
"""An upper bound on a token's activations in one layer, in hidden sizes."""


@dataclass(frozen=True)
class _Case:
    sample: Sample
    prompt: Example
    reference_tokens: int
    reference_repetition: float
    max_new_tokens: int
    bytes: int
    shared, tied = 0, False

    def __len__(self) -> int:
        """Return its memory, which is the size that `micro_batches` packs by."""
        return self.bytes


class ReplySampler(Callback):
    def __init__(
        self,
        setup: Setup,
        model: TunedModel,
        schedule: Schedule,
        conversations: Sequence[Conversation],
        estimate: MemoryEstimate | None,
    ) -> None:
        self._setup, self._model, self._conversations = setup, model, conversations
        options, self._total = schedule.options, schedule.total
        self._is_grpo, is_asked_for = options.task == "grpo", "sample_replies" in options.model_fields_set
        self._is_too_slow = not (is_asked_for or self._is_grpo) and _is_slow(setup, model, schedule)
        self._count = 0 if self._is_too_slow else options.sample_replies
        # A token costs far less than a step, so a short run stays short.
        self._tokens = options.sample_tokens or min(max(schedule.total, _MIN_TOKENS), _MAX_TOKENS)
        self._keeps_base = options.method in ("lora", "ptuning") and not setup.adapter
        step = estimate.phases["train"] if estimate else None
        self._spare = max(step.gradients + step.activations + step.loss if step else 0, _MIN_SPARE)
        """The memory that is free between training steps."""
        self._failure = ""
        self.step: int | None = None
        """The step of the latest replies."""

    @property
    def samples(self) -> list[Sample]:
        return [case.sample for case in self._cases]

    @property
    def note(self) -> str:
        if self._is_too_slow:
            return "Left out, because generating would be slow beside this run. --sample-replies asks for them."
        if not self._count:
            return "Switched off by --sample-replies 0."
        if self._is_grpo:
            return "No step has been sampled yet."
        if not self._cases:
            return "There is no record with a prompt that is short enough to answer within training's memory."
        return self._failure or f"Greedy, and at most {self._tokens} tokens long. See --sample-tokens."

    def is_due(self, step: int, is_last: bool) -> bool:
        is_time = not self._keeps_base if step == 0 else is_last or (step % _STEPS_BETWEEN == 0 and step < self._total)
        return is_time and step != self.step and not self._failure and bool(self._cases)

    def on_step_end(self, step: int, is_last: bool) -> None:
        if self.is_due(step, is_last):
            try:
                self._sample(step)
            except Exception as error:  # Samples must not end the run.
                self._failure = f"The sample replies failed at step {step}, and are left out: {first_line(error)}"
                log.warning("%s", self._failure)

    def _sample(self, step: int) -> None:
        if self._keeps_base and self.step is None:  # Only now, so that the first step did not wait for it.
            with self._model.without_adapter():
                for sample, reply in self._replies():
                    sample.before = reply
        for sample, reply in list(self._replies()):
            if step:
                sample.after = reply
            else:
                sample.before = reply
        self.step = step

    def _replies(self) -> Iterator[tuple[Sample, SampleReply]]:
        setup = self._setup
        for cases in micro_batches(self._cases, self._spare):
            options = DecodingOptions(max_new_tokens=max(case.max_new_tokens for case in cases))
            prompts = [case.prompt for case in cases]
            replies = generate(self._model, setup.template, prompts, options, setup.position_limit)
            for case, reply in zip(cases, replies, strict=True):
                yield case.sample, self._assess(case, reply)

    def _assess(self, case: _Case, reply: Reply) -> SampleReply:
        template = self._setup.template
        text = template.reply_text(reply.ids, template.opens_reasoning(case.prompt))
        ran_on = not reply.stopped and len(reply.ids) >= 1.5 * case.reference_tokens + 4
        return SampleReply(text, reply.stopped, ran_on, repetition(text) > case.reference_repetition + _MORE_REPETITION)

    @cached_property
    def _cases(self) -> list[_Case]:
        """The first records with short prompts, or else the one with the shortest."""
        short: list[_Case] = []
        long: list[_Case] = []
        for index in range(min(len(self._conversations), _RECORDS_TRIED + self._count)):
            if len(short) == self._count:
                break
            with suppress(BadRecord):
                conversation = self._conversations[index]
                if not is_oversized(conversation) and (case := self._case(self._setup.frame(conversation))):
                    (short if len(case.prompt) <= _SHORT_PROMPT else long).append(case)
        return short or sorted(long, key=lambda case: len(case.prompt))[:1]

    def _case(self, conversation: Conversation) -> _Case | None:
        setup, (*asked, answer) = self._setup, conversation.messages
        prompt = setup.template.prompt(conversation.before(-1))
        if len(prompt) >= min(setup.max_length, setup.position_limit or setup.max_length):
            return None
        reference_tokens = setup.template.encode(conversation.only_reply(-1)).target_count
        limit = min(self._tokens, 2 * reference_tokens + _MIN_TOKENS)
        if (cost := self._bytes_to_answer(prompt)) > self._spare:
            return None
        turns = [message for message in asked if message.role != "system"]
        shown = "\n".join(f"{turn.role}: {turn.text}" if len(turns) > 1 else turn.text for turn in turns)
        reference = f"{THINK.opening}{answer.reasoning}{THINK.closing}" * bool(answer.reasoning) + answer.text
        sample = Sample(conversation.origin, abridged(shown), abridged(reference))
        return _Case(sample, prompt, reference_tokens, repetition(reference), limit, cost)

    def _bytes_to_answer(self, prompt: Example) -> int:
        """Return an upper bound on the memory, as if every head had its own keys and values."""
        shape, model = self._setup.family.architecture, self._model
        tokens = model.prefix_length + len(prompt) + self._tokens
        cache = tokens * 2 * (shape.layers + KEYS_IN_A_CALL) * shape.hidden_size * model.plan.dtype.itemsize
        cache += 4 * model.network.recurrent_state_bytes(model.plan.dtype)  # With a snapshot and its copies.
        return cache + 4 * _ACTIVATION_FACTOR * shape.hidden_size * len(prompt) + 12 * shape.vocab_size


def _is_slow(setup: Setup, model: TunedModel, schedule: Schedule) -> bool:
    """Whether generating is slow: each token gathers all of a sharded model, or reads a large one slowly."""
    shape, plan = setup.family.architecture, model.plan
    is_large = 12 * shape.layers * shape.hidden_size**2 > _LARGE_ON_A_CPU
    reads_slowly = plan.device.type == "cpu" or plan.streaming is not None
    return plan.layout.shards_weights or (reads_slowly and is_large and schedule.total < _MAX_TOKENS)


def abridged(text: str) -> str:
    half, left_out = _SHOWN_CHARACTERS // 2, len(text) - _SHOWN_CHARACTERS
    return f"{text[:half]}\n[{left_out:,} characters not shown]\n{text[-half:]}" if left_out > 50 else text
