"""The token loop, with continuous batching: requests join and leave between any two steps."""

import gc
import logging
import traceback
from collections.abc import Callable, Sequence

import torch

from glmtune.core.errors import RunError
from glmtune.devices.out_of_memory import is_out_of_memory
from glmtune.generation.continuation import Continuation, Reply, next_logits
from glmtune.generation.request import Request
from glmtune.generation.sampling import Sampler, choose_tokens
from glmtune.generation.scheduler import Row, Scheduler
from glmtune.methods.tuned import TunedModel

log = logging.getLogger(__name__)

_Outcome = int | list[Continuation] | Reply | Exception
"""What a step gives a request: its next token, its next beams, its reply or its failure."""


class Generator:
    """Runs requests on a model, or on several adapters of one, in a cache of fixed size.

    Its cache outlives the requests, so make a new generator after a change of weights, or after an interrupted step.
    """

    def __init__(
        self,
        models: Sequence[TunedModel],
        cache_tokens: int,
        batch_size: int | None = None,
        keeps_replies: bool = True,
        choose: Callable[[Sequence[Sampler], torch.Tensor], list[int | Reply | RunError]] | None = None,
    ) -> None:
        """Up to `batch_size` requests (default: the plan's) run at once, if they fit in `cache_tokens`.

        A request that alone needs more gets a larger cache when its turn comes: callers limit the lengths.
        `keeps_replies` leaves replies in the cache too, for dialogues. `choose` takes the place of `choose_tokens`.
        """
        self._models, self._keeps_replies, self._choose = models, keeps_replies, choose or choose_tokens
        capacity = cache_tokens + sum(model.prefix_length for model in models)
        self._planned = batch_size or models[0].plan.generation_batch_size, capacity
        self._scheduler = Scheduler(*self._planned)
        self.requests: dict[Request, Row] = {}
        """Those that have not finished, whether they run or wait."""

    def add(self, request: Request, model: TunedModel | None = None) -> None:
        """Queue a request for one of the models (default: the first)."""
        if not self.requests:
            self._restore_size()
        self.requests[request] = row = Row(request, model or self._models[0])
        self._scheduler.waiting.append(row)

    def abort(self, request: Request) -> None:
        """Drop a request and free its cache, if it has not finished."""
        if row := self.requests.pop(request, None):
            self._scheduler.remove(row)

    def step(self) -> list[Request]:
        """Give every running request a token, inside each model's `evaluating()`. Return those that moved on or failed.

        A failure is that request's `error`, and the others go on. Only a sharded model raises, since its ranks could
        not agree on what to do. When memory runs out, the next step tries again with fewer requests.
        """
        scheduler = self._scheduler
        continuing = set(scheduler.running)
        scheduler.schedule()
        batches: dict[object, list[Row]] = {}
        for row in scheduler.running:
            batches.setdefault(row if row.is_isolated and row not in continuing else row.model, []).append(row)
        changed: list[Request] = []
        try:
            while batches:
                rows = batches.pop(next(iter(batches)))
                changed += self._advance(rows)
        except Exception as error:
            if self._models[0].plan.layout.in_lockstep:
                raise
            unfinished = [row for row in scheduler.running if row in rows or row.sequences[0].uncached]
            scheduler.preempt(unfinished)
            traceback.clear_frames(error.__traceback__)  # They hold the failed pass's tensors.
            changed += self._recover([row for row in rows if row in unfinished], len(unfinished), error)
        return changed

    def _advance(self, rows: list[Row]) -> list[Request]:
        logits = next_logits(rows[0].model, [sequence for row in rows for sequence in row.sequences])
        is_finite = logits.sum(dim=1).isfinite().tolist()
        sampled: dict[Row, int] = {}
        outcomes: dict[Row, _Outcome] = {}
        broken, end = [], 0
        for row in rows:
            own = slice(end, end := end + len(row.sequences))
            if not all(is_finite[own]):
                broken.append(row)
            elif search := row.request.beam_search:
                try:
                    outcomes[row] = search.advance(row.sequences, logits[own])
                except RunError as error:
                    outcomes[row] = error
            else:
                sampled[row] = own.start
        if samplers := [sampler for row in sampled if (sampler := row.request.sampler)]:
            chosen = self._choose(samplers, logits if len(sampled) == end else logits[list(sampled.values())])
            outcomes.update(zip(sampled, chosen, strict=True))
        for row, outcome in outcomes.items():
            self._apply(row, outcome)
        return [row.request for row in outcomes] + (self._drop_broken(broken) if broken else [])

    def _apply(self, row: Row, outcome: _Outcome) -> None:
        if isinstance(outcome, Exception):
            self._fail(row, outcome)
            return
        if not isinstance(outcome, Reply):
            row.sequences = [row.sequences[0].followed_by(outcome)] if isinstance(outcome, int) else outcome
        try:
            row.request.accept(outcome if isinstance(outcome, Reply) else None)
            if row.request.reply and self._keeps_replies:
                self._scheduler.keep_reply(row)
        except Exception as error:  # The other rows have their tokens, so the step cannot be redone.
            self._fail(row, error)
        if row.request.reply:
            self.abort(row.request)

    def _drop_broken(self, rows: list[Row]) -> list[Request]:
        """Fail the rows whose logits are not finite. One that reused a prefix may be another's victim: retry it."""
        self._scheduler.preempt(rows)
        failed = [row for row in rows if not row.request.cached_tokens]
        for row in rows:
            row.is_isolated = True
        for row in failed:
            self._fail(row, RunError("The model's logits are not finite.", "Try --dtype bfloat16 or float32."))
        return [row.request for row in failed]

    def _recover(self, rows: list[Row], preempted: int, error: Exception) -> list[Request]:
        """Decide how the rows of a failed pass, which wait again, are retried. Return those that are not."""
        scheduler = self._scheduler
        if is_out_of_memory(error):
            running, needed = preempted + len(scheduler.running), max(row.slots_needed for row in rows)
            if running > 1 or scheduler.capacity > needed:
                scheduler.resize(max(running // 2, 1), max(scheduler.capacity // 2, needed) if running > 1 else needed)
                gc.collect()
                torch.cuda.empty_cache()
                message = "Memory ran out in generation. Nothing is lost: it is redone with %d replies at a time."
                log.warning(message, scheduler.rows)
                return []
            self._restore_size()  # This request was the cause.
        elif len(rows) > 1:
            for row in rows:
                row.is_isolated = True
            return []
        for row in rows:
            self._fail(row, error)
        return [row.request for row in rows]

    def _fail(self, row: Row, error: Exception) -> None:
        row.request.reply, row.request.error = None, error
        self.abort(row.request)

    def _restore_size(self) -> None:
        if (self._scheduler.rows, self._scheduler.capacity) != self._planned:
            self._scheduler.resize(*self._planned)
