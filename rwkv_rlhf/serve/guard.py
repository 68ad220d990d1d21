"""Checks every request's API key and body size, and limits the number of concurrent requests."""

import hmac
from collections.abc import Collection
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_ERROR_HEADERS = {
    429: {"Retry-After": "1"},
    500: {"Connection": "close"},  # uvicorn drops the connection, so a client must not reuse it
}


def error_response(status: int, message: str) -> JSONResponse:
    """Returns an HTTP error response with a JSON body in OpenAI's error format."""
    kind = "server_error" if status >= 500 else "invalid_request_error"
    text = message.encode(errors="backslashreplace").decode()
    headers = _ERROR_HEADERS.get(status)
    return JSONResponse({"error": {"message": text, "type": kind, "code": status}}, status, headers)


def server_error_response(error: Exception) -> JSONResponse:
    """Returns an HTTP 500 response that names only the exception's type.

    The exception's message is left out, since it may reveal local paths.
    """
    return error_response(500, f"The server failed with {type(error).__name__}. Its log has more.")


class Guard:
    """ASGI middleware that enforces the API key and the limits on body size and concurrency.

    Without a key, it accepts only requests addressed to localhost. It never buffers more than
    `max_body_bytes` of a body, and none of an unauthorised request's.
    """

    def __init__(
        self, app: ASGIApp, key: str, max_body_bytes: int, max_queue: int, public: Collection[str]
    ) -> None:
        self.app, self.key, self.public = app, key, public
        self.max_body_bytes, self.max_queue = max_body_bytes, max_queue
        self._under_way = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in self.public:
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        if refusal := self._refusal(request):
            return await refusal(scope, receive, send)
        self._under_way += 1
        try:
            with suppress(ClientDisconnect):
                await self._admit(request, send)
        finally:
            self._under_way -= 1

    def _refusal(self, request: Request) -> JSONResponse | None:
        given = request.headers.get("Authorization", "").encode("latin-1")
        if self.key and not hmac.compare_digest(given, f"Bearer {self.key}".encode()):
            return error_response(401, "Send the server's key, as `Authorization: Bearer KEY`.")
        if not self.key and not _is_from_this_machine(request):
            return error_response(
                403, "With no key, this server answers only at localhost, and no other site's page."
            )
        if self._under_way >= self.max_queue:
            return error_response(
                429, f"{self.max_queue} requests are under way (--max_queue). Try again."
            )
        return None

    async def _admit(self, request: Request, send: Send) -> None:
        body = bytearray()
        async for chunk in request.stream():
            if len(body) + len(chunk) > self.max_body_bytes:
                limit = f"The body has over {self.max_body_bytes:,} bytes (--max_body_bytes)."
                return await error_response(413, limit)(request.scope, request.receive, send)
            body += chunk
        unread = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return unread.pop() if unread else await request.receive()

        return await self.app(request.scope, replay, send)


def _is_from_this_machine(request: Request) -> bool:
    """Returns whether the Host header is a loopback address, and any Origin header matches it.

    This keeps other sites' pages from reaching the server through a local browser, by DNS rebinding
    or by a cross-origin request.
    """
    host = request.headers.get("Host", "")
    if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
        return False
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ip_address(name).is_loopback
    return False
