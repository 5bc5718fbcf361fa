"""A served model, and how an API request becomes its prompt."""

from collections.abc import Callable

from glmtune.core.chat.conversation import Conversation
from glmtune.core.chat.template import Template
from glmtune.core.config.options import DecodingOptions
from glmtune.core.errors import BadRecord, InputError
from glmtune.core.example import Example
from glmtune.data.preprocessing.long_records import Clipper
from glmtune.generation.detokenizer import ContinuationDetokenizer, IncrementalDetokenizer
from glmtune.generation.streaming import Stream
from glmtune.methods.tuned import TunedModel
from glmtune.serving.errors import ApiError
from glmtune.serving.requests import ChatRequest, CompletionRequest, GenerationRequest
from glmtune.tokenization.plain_text import PlainText


class ServedModel:
    def __init__(
        self,
        model: TunedModel,
        template: Template,
        frame: Callable[[Conversation], Conversation],
        check_examples: Callable[[list[Example]], None],
        max_length: int,
        position_limit: int | None,
    ) -> None:
        self.model = model
        self._template, self._frame, self._check_examples = template, frame, check_examples
        self._detokenizer, self._plain = IncrementalDetokenizer(template), PlainText(template)
        self._max_length, self._position_limit = max_length, position_limit
        # Leave at least one position for the reply.
        self._longest_prompt = min(max_length, position_limit - 1) if position_limit else max_length
        self._clipper = Clipper(template, self._longest_prompt)

    def start(self, request: GenerationRequest, defaults: DecodingOptions) -> Stream:
        """Tokenize a request. An over-long prompt is refused, because a client would not see it being truncated."""
        try:
            prompt, detokenizer, number, is_whole = self._prompt(request)
            if len(prompt) > self._longest_prompt:
                raise ApiError(
                    400,
                    f"The prompt has {'' if is_whole else 'over '}{len(prompt)} tokens, "
                    f"and the limit is {self._longest_prompt}. "
                    "Shorten it, or start the server with a higher --max-length.",
                    "context_length_exceeded",
                    request.prompt_field,
                )
            self._check_examples([prompt])
        except (BadRecord, InputError) as error:
            raise ApiError(400, f"{request.prompt_field}: {error}", "invalid_value", request.prompt_field) from error
        # Memory was planned for the longest prompt with a reply of the default length.
        options = request.decoding(defaults, self._max_length + defaults.max_new_tokens - len(prompt))
        return Stream(detokenizer, prompt, options, self._position_limit, number, request.stop or ())

    def _prompt(self, request: GenerationRequest) -> tuple[Example, IncrementalDetokenizer, int, bool]:
        """Return the prompt, its detokenizer, its seed's number (as in `chat`), and whether it is complete.

        A request that is far over the limit is only partly tokenized.
        """
        if isinstance(request, ChatRequest):
            conversation = request.conversation()
            earlier = sum(message.role != "system" for message in conversation.messages[:-1])
            clipped = self._clipper.conversation(framed := self._frame(conversation))
            return self._template.prompt(clipped), self._detokenizer, earlier, clipped == framed
        assert isinstance(request, CompletionRequest)
        text = self._clipper.text(request.prompt)
        prompt, is_whole = self._plain.prompt(text, "The request"), text == request.prompt
        if not len(prompt):
            raise BadRecord("it has no tokens")
        if not self._plain.is_continued:
            return prompt, self._detokenizer, 0, is_whole
        return prompt, ContinuationDetokenizer(self._template, prompt.input_ids.tolist()), 0, is_whole
