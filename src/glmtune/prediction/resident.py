"""A model that answers call after call, with one generator whose cache outlives them."""

from collections.abc import Callable, Sequence
from contextlib import closing

from glmtune.core.errors import InputError
from glmtune.data.schemas.prompts import PromptRecord
from glmtune.generation.generator import Generator
from glmtune.methods.tuned import TunedModel
from glmtune.prediction.answers import Answer
from glmtune.prediction.predictor import Predictor, in_order


class ResidentModel:
    def __init__(self, model: TunedModel, cache_tokens: int, beams: int) -> None:
        """`cache_tokens` and `beams` are what the memory was planned for."""
        self._model, self._cache_tokens = model, cache_tokens
        self._sequences = beams * model.plan.generation_batch_size
        self._generator: Generator | None = None
        self._rows = 0

    def check_holds(self, prompt_tokens: int, new_tokens: int, beams: int) -> None:
        """Refuse a request that would take the model past its memory plan."""
        if beams > self._sequences:
            raise InputError(
                f"num_beams is {beams}, and this model's memory was planned for {self._sequences} at most.",
                "Lower it, or give it to glmtune.load.",
            )
        if (room := (self._cache_tokens - prompt_tokens) // beams) < new_tokens:
            raise InputError(
                f"max_new_tokens is {new_tokens}, and this model's memory was planned with room for {room}.",
                "Lower it, or give it to glmtune.load.",
            )

    def answer(
        self,
        predictor: Predictor,
        records: Sequence[PromptRecord],
        first_number: int = 0,
        count: Callable[[int], None] | None = None,
    ) -> list[Answer]:
        """Answer the records in order. `first_number` seeds the first one's sampling; `count` shows progress."""
        rows = min(self._sequences // predictor.options.num_beams, self._model.plan.generation_batch_size)
        if not self._generator or rows != self._rows:
            self._generator = None  # Freed before the next is made.
            self._generator, self._rows = Generator([self._model], self._cache_tokens, rows), rows
        finished = []
        try:
            numbered = enumerate(records, first_number)
            with closing(predictor.answer(self._model, numbered, self._cache_tokens, self._generator)) as answers:
                for number, answer in answers:
                    finished.append((number - first_number, answer))
                    if count:
                        count(len(finished))
        except BaseException as error:
            self._generator = None  # Its cache may be half written.
            if isinstance(error, KeyboardInterrupt):  # A notebook keeps the traceback, and so the cache and the model.
                raise error.with_traceback(None) from None
            raise
        return [answer for _, answer in in_order(records, finished)]

    def close(self) -> None:
        """Let go of the model and the cache, even if a traceback still holds this object."""
        del self._model, self._generator
