"""Validate request bodies. A setting that would change the reply is honoured or refused, never ignored."""

import json
import secrets
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, ValidationError

from glmtune.core.config.options import DecodingOptions
from glmtune.core.errors import nearest
from glmtune.generation.constraints.calls import ToolChoice
from glmtune.serving.bodies import Body, NamedTool, ResponseFormat, StreamOptions, Tool, Turn
from glmtune.serving.errors import ApiError, invalid, unsupported

MAX_CHOICES, MAX_TOP_LOGPROBS, MAX_BIASES, MAX_TOOLS, MAX_TOOL_CHARACTERS = 32, 20, 1024, 128, 200_000
# Unsupported parameters that clients send by default. Each is accepted at its neutral value, or as null.
_NEUTRAL: Mapping[str, Any] = {
    **{"best_of": 1, "echo": False, "suffix": "", "modalities": ["text"], "top_logprobs": 0},
    **{"tools": [], "functions": [], "tool_choice": "none", "function_call": "none"},
}
_SUCCESSORS = {"functions": "tools", "function_call": "tool_choice"}
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls")
}
_DECODING = {"temperature", "top_p", "top_k", "repetition_penalty", "presence_penalty", "frequency_penalty"}


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _only_text(value: Any) -> Any:
    """Unwrap a single prompt, which some clients put in a list."""
    if isinstance(value, list) and len(value) != 1:
        raise ValueError("should be one text; send a request for each")
    return value[0] if isinstance(value, list) else value


class GenerationRequest(Body):
    prompt_field: ClassVar[str]

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = Field(None, gt=0, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, gt=0)
    max_completion_tokens: int | None = Field(None, gt=0)
    min_tokens: int | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=0, lt=2**31)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: (
        dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] | None
    ) = Field(None, max_length=MAX_BIASES)
    response_format: ResponseFormat | None = None
    seed: int | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]] | None,
        Field(max_length=16),
        BeforeValidator(_as_list),
    ] = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(str(step)[:64] for step in problem["loc"] if step not in ("[key]", "[mode]", "[named]"))
            cause = problem["msg"].removeprefix("Value error, ")
            raise ApiError(400, f"{place or 'The body'}: {cause}.", "invalid_value", place or None) from error
        for name, value in (request.model_extra or {}).items():
            if value is not None and name not in _IGNORED:
                cls._check_neutral(name, value)
        request.check()
        return request

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    @property
    def wants_json(self) -> bool:
        return self.response_format is not None and self.response_format.type != "text"

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report beside each chosen one. None reports no log-probabilities."""
        raise NotImplementedError

    def check(self) -> None:
        """Refuse fields that do not go together."""
        raise NotImplementedError

    def decoding(self, defaults: DecodingOptions, token_limit: int, is_steered: bool) -> DecodingOptions:
        """Return the server's defaults, overridden by the request."""
        wanted = self.max_completion_tokens or self.max_tokens or defaults.max_new_tokens
        changes = self.model_dump(include=_DECODING, exclude_none=True)
        changes["max_new_tokens"] = min(wanted, token_limit)
        if self.min_tokens is not None:
            changes["min_new_tokens"] = self.min_tokens
        if self.logit_bias is not None:
            changes["logit_bias"] = DecodingOptions.model_validate({"logit_bias": self.logit_bias}).logit_bias
        if self.temperature or is_steered:
            changes["num_beams"] = 1
        if self.seed is not None:
            changes["seed"] = self.seed % 2**32
        elif "seed" not in defaults.model_fields_set:  # A repeated request should get a new sample.
            changes["seed"] = secrets.randbits(32)
        return defaults.model_copy(update=changes)

    @classmethod
    def _check_neutral(cls, name: str, value: Any) -> None:
        if name not in _NEUTRAL:
            match = nearest(name[:64], cls.model_fields)
            remedy = f"Did you mean {match}?" if match else "Leave it out."
            raise ApiError(400, f"Unknown parameter {name[:64]}. {remedy}", "unknown_parameter", name[:64])
        if value != _NEUTRAL[name]:
            raise unsupported(name, f"Use {_SUCCESSORS[name]}.") if name in _SUCCESSORS else unsupported(name)


class ChatRequest(GenerationRequest):
    prompt_field = "messages"

    messages: list[Turn] = Field(min_length=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[Tool] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: (
        Annotated[
            Annotated[ToolChoice, Tag("[mode]")] | Annotated[NamedTool, Tag("[named]")],
            Discriminator(lambda value: "[named]" if isinstance(value, dict | NamedTool) else "[mode]"),
        ]
        | None
    ) = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None

    @property
    def alternatives(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None

    @property
    def choice(self) -> ToolChoice:
        if isinstance(self.tool_choice, NamedTool):
            return "required"
        return (self.tool_choice or "auto") if self.tools else "none"

    @property
    def functions(self) -> list[dict[str, Any]]:
        """The functions that the reply may call, as they were sent."""
        named = self.tool_choice.function.name if isinstance(self.tool_choice, NamedTool) else None
        return [tool.as_sent["function"] for tool in self.tools or () if named in (None, tool.function.name)]

    @property
    def allows_parallel_calls(self) -> bool:
        return self.parallel_tool_calls is not False and not isinstance(self.tool_choice, NamedTool)

    def check(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs logprobs to be true.")
        names = [tool.function.name for tool in self.tools or ()]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise invalid("tools", f"two are called {twice}. Rename one.")
        size = len(json.dumps([tool.as_sent for tool in self.tools or ()], ensure_ascii=False))
        if size > MAX_TOOL_CHARACTERS:
            raise invalid("tools", f"they have {size} characters, and the limit is {MAX_TOOL_CHARACTERS}.")
        if self.tool_choice not in (None, "none", "auto") and not self.functions:
            raise invalid("tool_choice", "it asks for a call of a function that is not among the tools.")


class CompletionRequest(GenerationRequest):
    prompt_field = "prompt"

    prompt: Annotated[str, Field(min_length=1), BeforeValidator(_only_text)]
    logprobs: Annotated[
        Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None,
        BeforeValidator(lambda value: None if value is False else value),
    ] = None

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    def check(self) -> None:
        if self.wants_json:
            raise unsupported("response_format", "Use it with /v1/chat/completions.")
