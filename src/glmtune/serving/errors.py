"""A failed request, with OpenAI's error body."""

from typing import Any

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def invalid(param: str, cause: object) -> ApiError:
    return ApiError(400, f"{param}: {cause}", "invalid_value", param)


def unsupported(param: str, remedy: str = "Leave it out.") -> ApiError:
    return ApiError(400, f"glmtune does not support {param}. {remedy}", "unsupported_parameter", param)
