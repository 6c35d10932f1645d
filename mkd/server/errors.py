"""Failures as OpenAI's clients expect them."""

from typing import Any

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """A failure with its HTTP status, and OpenAI's error code and parameter."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(status, message, code, param)
        self.status, self.message, self.code, self.param = status, message, code, param

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


def bad_field(name: str, problem: str) -> ApiError:
    return ApiError(400, f"{name} {problem}", param=name)


def require_model(asked: str | None, served: str) -> None:
    if asked not in (None, served):
        raise ApiError(404, f"this server has only the model {served!r}", "model_not_found", "model")
