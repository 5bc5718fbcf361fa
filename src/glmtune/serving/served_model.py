"""A served model, and how an API request becomes its prompt and its constraint."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from glmtune.core.chat.conversation import Conversation
from glmtune.core.chat.template import Template
from glmtune.core.chat.usage import ToolForm
from glmtune.core.config.options import DecodingOptions
from glmtune.core.errors import BadRecord, InputError
from glmtune.core.example import Example
from glmtune.data.preprocessing.long_records import Clipper
from glmtune.data.preprocessing.template_input import adapt
from glmtune.generation.constraints.calls import call_constraint
from glmtune.generation.constraints.constraint import Constraint, json_answer
from glmtune.generation.sampling import Steering
from glmtune.generation.vocabulary import Vocabulary
from glmtune.methods.tuned import TunedModel
from glmtune.serving.choice import Choice, Order
from glmtune.serving.conversation import ORIGIN, read_conversation
from glmtune.serving.errors import ApiError, invalid
from glmtune.serving.requests import ChatRequest, CompletionRequest, GenerationRequest
from glmtune.tokenization.plain_text import PlainText


@dataclass(frozen=True)
class ServedModel:
    model: TunedModel
    template: Template
    frame: Callable[[Conversation], Conversation]
    """Adds the system prompt and the template's settings that training used."""
    tool_form: ToolForm
    check_examples: Callable[[list[Example]], None]
    max_length: int
    position_limit: int | None
    vocabulary_size: int

    def start(self, request: GenerationRequest, defaults: DecodingOptions) -> tuple[Order, list[Choice]]:
        """Tokenize a request, and compile any grammar that it needs. Raises `ApiError`."""
        if beyond := [token for token in request.logit_bias or () if int(token) >= self.vocabulary_size]:
            raise invalid("logit_bias", f"there is no token {beyond[0]}; the last is {self.vocabulary_size - 1}.")
        with _refusing(request.prompt_field):
            prompt = self._prompt(request)
            self.check_examples([prompt])
        steering = Steering(
            self._constraint(request) if isinstance(request, ChatRequest) else None, request.alternatives
        )
        if request.alternatives is not None:
            Vocabulary.of(self.template)  # The first call is too slow for the event loop.
        # Memory was planned for the longest prompt with a reply of the default length.
        limit = self.max_length + defaults.max_new_tokens - len(prompt)
        options = request.decoding(defaults, limit, is_steered=steering != Steering())
        order = Order(self.template, prompt, options, self.position_limit, steering, request.stop or ())
        if isinstance(request, ChatRequest):
            order = replace(
                order,
                number=sum(turn.role not in ("system", "developer") for turn in request.messages[:-1]),  # As in `chat`.
                tools="" if request.choice == "none" else json.dumps(request.functions),
                ends_at_a_call=not request.allows_parallel_calls,
            )
        else:
            order = replace(order, is_chat=False, is_continuation=PlainText(self.template).is_continued)
        with _refusing("response_format" if request.wants_json else "tools"):
            return order, [Choice(order, index) for index in range(request.n or 1)]

    @cached_property
    def _longest_prompt(self) -> int:
        """It leaves at least one position for the reply."""
        return min(self.max_length, self.position_limit - 1) if self.position_limit else self.max_length

    def _prompt(self, request: GenerationRequest) -> Example:
        """An over-long prompt is refused, because a client would not see it being truncated."""
        clipper = Clipper(self.template, self._longest_prompt)  # A request far over the limit is only partly tokenized.
        if isinstance(request, ChatRequest):
            if request.choice != "none" and not self.template.reply_format.calls:
                raise invalid("tools", "this model's chat template has no notation for calls. Leave them out.")
            framed = self.frame(read_conversation(request, self.template, self.tool_form))
            clipped = clipper.conversation(framed)
            adapted = adapt(clipped, self.template, None if framed.thinks is None else "on" if framed.thinks else "off")
            prompt, is_whole = self.template.prompt(adapted.conversation), clipped == framed
        else:
            assert isinstance(request, CompletionRequest)
            text = clipper.text(request.prompt)
            prompt, is_whole = PlainText(self.template).prompt(text, ORIGIN), text == request.prompt
        if not len(prompt):
            raise BadRecord("it has no tokens")
        if len(prompt) > self._longest_prompt:
            raise ApiError(
                400,
                f"The prompt has {'' if is_whole else 'over '}{len(prompt)} tokens, "
                f"and the limit is {self._longest_prompt}. "
                "Shorten it, or start the server with a higher --max-length.",
                "context_length_exceeded",
                request.prompt_field,
            )
        return prompt

    def _constraint(self, request: ChatRequest) -> Constraint | None:
        answer = None
        if request.response_format and request.wants_json:
            with _refusing("response_format"):
                schema = request.response_format.json_schema
                answer = json_answer(schema.definition if schema else None)
                bound = Constraint(self.template, answer)
            if request.choice == "none":
                return bound
        is_free = request.choice == "auto" and not answer and not any(each.get("strict") for each in request.functions)
        if is_free or not request.tools or not self.template.reply_format.calls:
            return None
        with _refusing("tools"):
            return call_constraint(
                self.template, request.functions, request.choice, request.allows_parallel_calls, answer
            )


@contextmanager
def _refusing(param: str) -> Iterator[None]:
    try:
        yield
    except (BadRecord, InputError) as error:
        raise invalid(param, error) from error
    except RecursionError as error:
        raise invalid(param, "it is nested too deeply.") from error
