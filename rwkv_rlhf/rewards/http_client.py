"""Posts JSON to a server that scores replies, with bounded concurrency and retries."""

import asyncio
import os
import random
import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2

from rwkv_rlhf.errors import RewardError, UserError, first_line
from rwkv_rlhf.options.reward_sources import RewardOptions
from rwkv_rlhf.redaction import hide_in_urls, hide_known
from rwkv_rlhf.support.json_files import to_json

FIRST_DELAY, MAX_DELAY = 1.0, 600.0  # seconds
_TRY_AGAIN = {408, 409, 425, 429, 500, 502, 503, 504, 529}
_REFUSALS = {400, 413, 422}


class RefusedError(RewardError):
    """The server rejected one request (HTTP 400, 413 or 422), e.g. as too long or filtered."""


class HttpClient:
    """Posts JSON to one URL. It follows no redirects, so the API key is sent nowhere else."""

    def __init__(self, url: str, option: str, key: str | None, options: RewardOptions) -> None:
        """Validates the URL. `option` is the name of the option that set it, for error messages."""
        _check_url(url, option)
        self.url, self._key, self._options = url, key, options
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        limits = httpx2.Limits(max_connections=options.concurrency)
        self._client = httpx2.AsyncClient(headers=headers, timeout=None, limits=limits)
        self._semaphore = asyncio.Semaphore(options.concurrency)

    async def post(self, body: Any) -> Any:
        """Posts `body` and returns the response's JSON, retrying temporary failures with backoff.

        Raises RewardError if the failure is permanent or the retries run out.
        """
        content = to_json(body)
        async with self._semaphore:  # also held during backoff, to relieve a busy server
            for attempt in range(self._options.retries + 1):
                # The jitter must not draw from the global generator, which the user may seed.
                delay = FIRST_DELAY * min(2**attempt, 60) * random.SystemRandom().uniform(0.5, 1)
                try:
                    async with asyncio.timeout(self._options.request_timeout):
                        response = await self._client.post(self.url, content=content)
                except TimeoutError:
                    seconds = self._options.request_timeout
                    cause = f"gave no answer within reward.request_timeout, {seconds:g} seconds"
                except httpx2.RequestError as error:
                    cause = f"cannot be reached: {first_line(error)}"
                else:
                    with suppress(ValueError):
                        if response.is_success:
                            return response.json()
                    cause = f"answered {response.status_code}: {self.quote(response.text)}"
                    if response.status_code in _REFUSALS:
                        raise RefusedError(f"{self.url} {cause}.")
                    delay = max(delay, _seconds_asked_for(response))
                    if response.status_code not in _TRY_AGAIN or delay > MAX_DELAY:
                        break
                if attempt < self._options.retries:
                    await asyncio.sleep(delay)
        raise RewardError(f"{self.url} {cause}. It was tried {attempt + 1} time(s).")

    def quote(self, answer: object) -> str:
        """Returns a server's response for an error message, shortened and with keys redacted.

        Some servers echo the request, including its key.
        """
        secrets = {"key": self._key, "arguments": self._options.judge.args}
        return f"{hide_known(str(answer), secrets)!r:.200}"


def read_key(variable: str | None, option: str, default: str | None = None) -> str | None:
    """Reads an API key from the environment variable `variable`, or else from `default`.

    `variable` must be set if it is given, while `default` may be unset. Returns None if there is no
    key. `option` is the option's name, for error messages.
    """
    if variable and not (re.fullmatch(r"[A-Za-z_]\w*", variable) and os.environ.get(variable)):
        raise UserError(f"{option} must be the name of an environment variable that is set.")
    key = os.environ.get(variable or default or "", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{variable or default} holds characters that a key cannot have.")
    return key or None


def _check_url(url: str, option: str) -> None:
    try:
        parsed = httpx2.URL(url)
    except httpx2.InvalidURL:  # not chained, as its message may quote a password
        raise UserError(f"{option} is not a valid URL.") from None
    if parsed.userinfo or hide_in_urls(url) != url:
        raise UserError(
            f"{option} holds a secret, which logs would show. Put it in an environment "
            f"variable, and name that in {option.removesuffix('url')}api_key_env."
        )
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise UserError(f"{option} must start with http:// or https://, and name a host.")


def _seconds_asked_for(response: httpx2.Response) -> float:
    """Returns the wait in seconds that the Retry-After header asks for, as a number or a date."""
    value = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return float(value)
    with suppress(ValueError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    return 0.0
