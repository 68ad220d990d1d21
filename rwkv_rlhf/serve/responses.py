"""Turns errors into HTTP responses in OpenAI's format."""

from starlette.responses import JSONResponse

from rwkv_rlhf.errors import UserError

_HEADERS = {
    429: {"Retry-After": "1"},
    500: {"Connection": "close"},  # uvicorn drops the connection, so a client must not reuse it
}
_TYPES = {429: "rate_limit_error", 500: "server_error"}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


class BadField(UserError):
    """A request's field cannot be obeyed. `code` is OpenAI's name for the cause, if it has one."""

    def __init__(self, message: str, field: str, code: str | None = None) -> None:
        super().__init__(message)
        self.field, self.code = field, code


class Overloaded(Exception):
    """The server has no room for a request now. The client gets HTTP 429."""


def error_response(
    status: int, message: str, field: str | None = None, code: str | None = None
) -> JSONResponse:
    """Returns an error response. `field` names the part of the request that is at fault."""
    error = {
        "message": _encodable(message),
        "type": _TYPES.get(status, "invalid_request_error"),
        "param": field and _encodable(field),
        "code": code or _CODES.get(status),
    }
    return JSONResponse({"error": error}, status, _HEADERS.get(status))


def server_error_response(error: Exception) -> JSONResponse:
    """Returns an HTTP 500 response that names only the exception's type.

    The exception's message is left out, since it may reveal local paths.
    """
    return error_response(500, f"The server failed with {type(error).__name__}. Its log has more.")


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
