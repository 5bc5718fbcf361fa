"""When an allocation fails, do the same work again under a smaller plan."""

import gc
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from glmtune.core.config.options import flag
from glmtune.core.errors import RunError
from glmtune.core.example import Example
from glmtune.core.plan import EVALUATION_PASS_TOKENS, Plan
from glmtune.data.batching.packing import computed_tokens, micro_batches
from glmtune.methods.tuned import TunedModel

log = logging.getLogger(__name__)

Result = TypeVar("Result")

Examples = Sequence[Example] | Callable[[], Iterable[Example]]

_SMALLEST_CHUNK, _TILE = 4, 512
_SIGNS = ("can't allocate memory", "not enough memory", "out of memory", "ALLOC_FAILED", "std::bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    """Recognize a failed allocation, which on a CPU has no exception class."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)


def smaller_plan(plan: Plan, examples: Iterable[Example], layers: int) -> Plan | None:
    """The next plan to try, if any. Up to `layers` may get gradient checkpointing: none in an evaluation."""
    if plan.concurrency > 1:
        return replace(plan, concurrency=1)
    packs = [(computed_tokens(pack), len(pack)) for pack in micro_batches(examples, plan.micro_batch_tokens)]
    longest, total = max((tokens for tokens, _ in packs), default=0), sum(tokens for tokens, _ in packs)
    chunk = min(plan.loss_chunk_tokens, max(plan.loss_chunk_tokens // 2, _SMALLEST_CHUNK))
    smaller = replace(plan, loss_chunk_tokens=chunk)
    in_a_pass = min(total, plan.pass_tokens or (total if layers else EVALUATION_PASS_TOKENS))
    if plan.streams and in_a_pass > longest:
        smaller = replace(smaller, pass_tokens=in_a_pass // 2)
    if divisible := [tokens for tokens, count in packs if count > 1]:
        return replace(smaller, micro_batch_tokens=max(divisible) // 2)
    smaller = replace(smaller, checkpointed_layers=max(layers, plan.checkpointed_layers))
    if plan.checkpointed_layers >= layers and not plan.layout.in_lockstep:
        if longest > (tile := min(plan.feed_forward_tokens or _TILE, _TILE)):
            smaller = replace(smaller, feed_forward_tokens=tile)
        if layers and not plan.offloaded_activations:
            smaller = replace(smaller, offloaded_activations="host" if plan.device.type == "cuda" else "disk")
    return None if smaller == plan else smaller


class NeedsSmallerPlan(RunError):
    """Memory ran out while other ranks are in the same pass, so only a restart can use `plan`."""

    def __init__(self, cause: str, plan: Plan) -> None:
        self.options = {"micro_batch_tokens": plan.micro_batch_tokens, "loss_chunk_tokens": plan.loss_chunk_tokens}
        flags = [f"{flag(name)} {value}" for name, value in self.options.items()]
        if plan.checkpointed_layers:
            self.options["recompute"] = True
            flags.append("--recompute")
        super().__init__(cause, f"Run the same command with {' '.join(flags)}: it resumes from the last checkpoint.")


def retry_step_on_oom(
    work: Callable[[], Result], what: str, model: TunedModel, examples: Examples, training: bool
) -> Result:
    """Retry a pass over `examples` under ever smaller plans until it fits."""

    def shrink() -> Plan | None:
        layers = len(model.network.layers) if training else 0
        return smaller_plan(model.plan, examples() if callable(examples) else examples, layers)

    return retry_on_oom(work, what, model, shrink)


def retry_on_oom(work: Callable[[], Result], what: str, model: TunedModel, shrink: Callable[[], Plan | None]) -> Result:
    """On OOM, set `model.plan` to `shrink()` and retry. `work` must discard a failed attempt's partial results."""
    while True:
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or (smaller := shrink()) is None:
                raise
            if smaller.layout.in_lockstep:
                raise NeedsSmallerPlan(f"Memory ran out in {what}.", smaller) from error
        gc.collect()  # Here, because the exception held the failed pass's tensors.
        torch.cuda.empty_cache()
        fewer = smaller.generation_batch_size != model.plan.generation_batch_size
        model.plan, how = smaller, f"{smaller.generation_batch_size} replies at a time" if fewer else smaller.summary()
        log.warning("Memory ran out in %s. Nothing is lost: it is redone with %s.", what, how)
