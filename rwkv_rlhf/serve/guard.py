"""Admits requests: checks the API key, and limits their size and their number."""

import asyncio
import base64
import hmac
from collections.abc import Collection
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rwkv_rlhf.serve.responses import error_response

SMALL_BODY_BYTES = 2**16  # a body of this size is admitted however many larger ones are held
MAX_HELD_BYTES = 2**28  # for the rest of all bodies together


class Guard:
    """ASGI middleware that enforces the API key and the limits on body size and concurrency.

    Without a key, it accepts only requests addressed to localhost. A request takes a place in the
    queue only once its whole body has arrived, and is cancelled when its client disconnects.
    """

    def __init__(
        self, app: ASGIApp, key: str, max_body_bytes: int, max_queue: int, public: Collection[str]
    ) -> None:
        self.app, self.key, self.public = app, key, public
        self.max_body_bytes, self.max_queue = max_body_bytes, max_queue
        self._under_way = self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in self.public:
            return await self.app(scope, receive, send)
        request, body = Request(scope, receive), bytearray()
        try:
            with suppress(ClientDisconnect):
                if refusal := self._check_sender(request) or await self._read(request, body):
                    return await refusal(scope, receive, send)
                await self._run(request, bytes(body), send)
        finally:
            self._held_bytes -= _counted(len(body))

    def _check_sender(self, request: Request) -> JSONResponse | None:
        if not self.key:
            refusal = (
                "With no key, this server answers only at localhost, and no other site's page."
            )
            return None if _is_from_this_machine(request) else error_response(403, refusal)
        if not (given := _given_key(request)):
            return error_response(
                401,
                "Send the server's key, as `Authorization: Bearer KEY` or as the password in the "
                "URL.",
            )
        is_right = hmac.compare_digest(given, self.key.encode())
        return None if is_right else error_response(401, "That is not the server's key.")

    async def _read(self, request: Request, body: bytearray) -> JSONResponse | None:
        """Reads the request into `body`, and returns a refusal if there is no room for it."""
        async for chunk in request.stream():
            if len(body) + len(chunk) > self.max_body_bytes:
                limit = f"The body has over {self.max_body_bytes:,} bytes (--max_body_bytes)."
                return error_response(413, limit)
            more = _counted(len(body) + len(chunk)) - _counted(len(body))
            if self._held_bytes + more > max(MAX_HELD_BYTES, self.max_body_bytes):
                return error_response(429, "Too many large requests are under way. Try again.")
            self._held_bytes += more
            body += chunk
        if self._under_way >= self.max_queue:
            return error_response(
                429, f"{self.max_queue} requests are under way (--max_queue). Try again."
            )
        return None

    async def _run(self, request: Request, body: bytes, send: Send) -> None:
        unread = asyncio.Queue[Message]()
        unread.put_nowait({"type": "http.request", "body": body})
        answering = asyncio.ensure_future(self.app(request.scope, unread.get, send))
        # All that is left to receive is a disconnect.
        leaving = asyncio.ensure_future(request.receive())
        self._under_way += 1
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            self._under_way -= 1
            answering.cancel()
            leaving.cancel()


def _counted(body_bytes: int) -> int:
    return max(body_bytes - SMALL_BODY_BYTES, 0)


def _given_key(request: Request) -> bytes:
    """Returns the bearer token, or else the password of HTTP Basic authentication.

    A client that cannot set a header, such as OpenRLHF's, sends the latter if its URL holds one.
    """
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.encode("latin-1")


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
