"""The nested objects of a request's body: messages, tools and the response format."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

_Name = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)


class StreamOptions(Body):
    include_usage: bool | None = None


class _CalledFunction(Body):
    name: _Name
    arguments: str | dict[str, Any] | None = None


class _ToolCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


def _text_or_parts(content: Any) -> Any:
    is_parts = isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str) for part in content
    )
    if not (is_parts or isinstance(content, str | None)):
        raise ValueError("should be text, or parts of type text")
    return content


class Turn(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Any, AfterValidator(_text_or_parts)] = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    parsed: Any = None
    """A copy of the content, which OpenAI's client adds to a reply."""

    @property
    def text(self) -> str:
        if not isinstance(self.content, list):
            return self.content or ""
        # The data readers join a result's parts with nothing between them.
        return ("" if self.role == "tool" else "\n").join(part["text"] for part in self.content)


class _Function(Body):
    name: _Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"]
    function: _Function
    as_sent: dict[str, Any]
    """Templates print a tool, so its keys' order is part of the prompt."""

    @model_validator(mode="before")
    @classmethod
    def _keep(cls, sent: Any) -> Any:
        return sent | {"as_sent": sent} if isinstance(sent, dict) else sent


class _Named(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"]
    function: _Named


class _JsonSchema(Body):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None) or any((self.model_extra or {}).values()):
            raise ValueError('a schema goes in {"type": "json_schema", "json_schema": {"schema": ...}}')
        return self
