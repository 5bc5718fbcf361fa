"""Generate the answers to a stream of records."""

from collections.abc import Callable, Iterable, Iterator
from collections.abc import Generator as Yielding
from contextlib import closing
from dataclasses import dataclass

from glmtune.core.chat.conversation import Conversation
from glmtune.core.chat.template import Template
from glmtune.core.config.options import DecodingOptions
from glmtune.core.errors import first_line
from glmtune.core.example import Example
from glmtune.data.schemas.prompts import PromptRecord
from glmtune.generation.constraints.constraint import Constraint
from glmtune.generation.decoding import complete
from glmtune.generation.generator import Generator
from glmtune.generation.request import Request
from glmtune.generation.sampling import Steering
from glmtune.methods.tuned import TunedModel
from glmtune.prediction.answers import Answer, call_as_json
from glmtune.tokenization.replies import parse_reply, tools_of

NumberedAnswer = tuple[int, Answer]

_BATCHES_AHEAD = 4
"""Prompts are sorted within this many batches, so that common prefixes meet. More would hold rows back for longer."""


@dataclass(frozen=True)
class Predictor:
    template: Template
    encode: Callable[[Conversation], Example]
    options: DecodingOptions
    position_limit: int | None
    constraint: Constraint | None = None

    def answer(
        self,
        model: TunedModel,
        records: Iterable[tuple[int, PromptRecord]],
        cache_tokens: int,
        generator: Generator | None = None,
    ) -> Yielding[NumberedAnswer, None, None]:
        """Yield answers as they finish, which is not in order. A record's number seeds its sampling."""
        asked: dict[Request, tuple[int, Conversation]] = {}
        steering = Steering(constraint=self.constraint)

        def requests() -> Iterator[Request]:
            for number, record in records:
                if conversation := record.conversation:
                    prompt = self.encode(conversation)
                    request = Request(self.template, prompt, self.options, self.position_limit, number, steering)
                    asked[request] = number, conversation
                    yield request

        window = _BATCHES_AHEAD * model.plan.generation_batch_size
        with closing(complete(model, requests(), cache_tokens, window, generator=generator)) as finished:
            for request in finished:
                number, conversation = asked.pop(request)
                yield number, self._read(request, conversation)

    def _read(self, request: Request, conversation: Conversation) -> Answer:
        reply, origin = request.reply, conversation.origin
        if request.error or not reply:
            return Answer(error=f"{origin}: {first_line(request.error or RuntimeError()).removesuffix('.')}")
        tools = "" if self.constraint else tools_of(conversation)
        parsed = parse_reply(self.template, request.prompt, reply.ids, reply.stopped, tools, bool(self.constraint))
        text = (self.constraint and self.constraint.label(parsed.text)) or parsed.text
        calls = list(map(call_as_json, parsed.calls)) or None
        is_whole = reply.stopped or bool(self.constraint and self.constraint.is_final_label(parsed.text))
        is_cut_off = not is_whole or bool(request.sampler and request.sampler.closed_early)
        answer = Answer(text, parsed.reasoning, calls, "", len(reply.ids) + reply.stopped, is_cut_off)
        if not is_whole and (self.constraint or (parsed.reasoning and not (text or calls))):
            return answer._replace(prediction=None, error=f"{origin}: --max-new-tokens leaves no room for the answer")
        return answer


def in_order(
    records: Iterable[PromptRecord], answers: Iterable[NumberedAnswer]
) -> Iterator[tuple[PromptRecord, Answer]]:
    """Pair each record with its answer, for as long as there are answers. Only those that came early are held."""
    early: dict[int, Answer] = {}
    coming = iter(answers)
    for number, record in enumerate(records):
        while record.conversation and number not in early:
            if (found := next(coming, None)) is None:
                return
            early[found[0]] = found[1]
        yield record, early.pop(number) if record.conversation else Answer(error=f"{record.origin}: {record.problem}")
