"""Validate request bodies. A setting that would change the reply is honoured or refused, never ignored."""

import secrets
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from glmtune.core.chat.conversation import Conversation, Message
from glmtune.core.config.options import DecodingOptions
from glmtune.core.errors import nearest
from glmtune.serving.errors import ApiError

_ORIGIN = "The request"
# Unsupported parameters that clients send by default. Each is accepted at its neutral value, or as null.
_NEUTRAL: Mapping[str, Any] = {
    **{"n": 1, "best_of": 1, "frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}, "echo": False},
    **{"logprobs": False, "top_logprobs": 0, "suffix": "", "response_format": {"type": "text"}, "modalities": ["text"]},
    **{"tools": [], "functions": [], "tool_choice": "none", "function_call": "none"},
}
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls")
}


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _only_text(value: Any) -> Any:
    """Unwrap a single prompt, which some clients put in a list."""
    if isinstance(value, list) and len(value) != 1:
        raise ValueError("should be one text; send a request for each")
    return value[0] if isinstance(value, list) else value


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str) for p in content):
        raise ValueError("should be text, or parts of type text")
    return "\n".join(part["text"] for part in content)


class _Body(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)


class _StreamOptions(_Body):
    include_usage: bool | None = None


class _Turn(_Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_joined)]


class GenerationRequest(_Body):
    prompt_field: ClassVar[str]

    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: int | None = Field(None, gt=0)
    max_completion_tokens: int | None = Field(None, gt=0)
    min_tokens: int | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=0, lt=2**31)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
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
            place = ".".join(map(str, problem["loc"]))
            cause = problem["msg"].removeprefix("Value error, ")
            raise ApiError(400, f"{place or 'The body'}: {cause}.", "invalid_value", place or None) from error
        for name, value in (request.model_extra or {}).items():
            if value is not None and name not in _IGNORED:
                cls._check_neutral(name, value)
        return request

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def decoding(self, defaults: DecodingOptions, token_limit: int) -> DecodingOptions:
        """Return the server's defaults, overridden by the request."""
        wanted = self.max_completion_tokens or self.max_tokens or defaults.max_new_tokens
        changes = self.model_dump(include={"temperature", "top_p", "top_k", "repetition_penalty"}, exclude_none=True)
        changes["max_new_tokens"] = min(wanted, token_limit)
        if self.min_tokens is not None:
            changes["min_new_tokens"] = self.min_tokens
        if self.temperature:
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
            raise ApiError(400, f"glmtune does not support {name}. Leave it out.", "unsupported_parameter", name)


class ChatRequest(GenerationRequest):
    prompt_field = "messages"

    messages: list[_Turn] = Field(min_length=1)

    def conversation(self) -> Conversation:
        for index, turn in enumerate(self.messages):
            # A reply that a client sends back has empty fields, such as `tool_calls`.
            if extra := [name[:64] for name, value in (turn.model_extra or {}).items() if value]:
                place = f"messages.{index}.{extra[0]}"
                raise ApiError(400, f"glmtune does not support {place}. Leave it out.", "unsupported_parameter", place)
        if self.messages[-1].role != "user" or not self.messages[-1].content.strip():
            raise ApiError(400, "The last message must be the user's, and have text.", "invalid_value", "messages")
        messages = (Message("system" if t.role == "developer" else t.role, t.content) for t in self.messages)
        return Conversation(tuple(messages), _ORIGIN)


class CompletionRequest(GenerationRequest):
    prompt_field = "prompt"

    prompt: Annotated[str, Field(min_length=1), BeforeValidator(_only_text)]
