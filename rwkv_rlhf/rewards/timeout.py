"""Interrupts a reward function that exceeds its time limit, whether it is blocked or computing."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rwkv_rlhf.errors import UserError

_CHECK_INTERVAL = 0.25  # seconds


class TimeLimitExceeded(BaseException):
    """Raised inside a reward function that has run out of time.

    It derives from BaseException, so that the function's own `except Exception` cannot catch it.
    """


class TimeLimit:
    """A time limit for calls on the main thread.

    It uses SIGVTALRM, because answer verifiers often use SIGALRM for timeouts of their own.
    """

    def __init__(self, seconds: float | None) -> None:
        if seconds and not _can_interrupt():
            raise UserError("reward.timeout needs the main thread of a Unix process. Unset it.")
        self.seconds = seconds
        self._call_ended = threading.Event()
        self._call_ended.set()
        self._deadline = math.inf
        self._watchdog: threading.Thread | None = None
        self._previous_handler: Any = None

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Raises TimeLimitExceeded inside the `with` block if the block runs past the limit."""
        self._call_ended.clear()
        try:
            if self.seconds:
                self._arm(self.seconds)
            yield
        finally:
            self._call_ended.set()
            self._disarm()

    def shorten(self, seconds: float) -> None:
        """Lowers the limit to at most `seconds`, for later calls and for one that is running.

        A signal handler may call this method.
        """
        if _can_interrupt():
            self.seconds = min(self.seconds or seconds, seconds)
            if not self._call_ended.is_set():
                self._arm(seconds)

    def _arm(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        if self._watchdog:
            return
        # The thread interrupts a blocked call. The CPU timer interrupts one that holds the GIL.
        self._watchdog = threading.Thread(target=self._wake_main_thread, daemon=True)
        self._previous_handler = signal.signal(signal.SIGVTALRM, self._raise_if_late)
        signal.setitimer(signal.ITIMER_VIRTUAL, _CHECK_INTERVAL, _CHECK_INTERVAL)
        self._watchdog.start()

    def _disarm(self) -> None:
        if self._watchdog:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            self._watchdog.join()
            signal.signal(signal.SIGVTALRM, self._previous_handler)
        self._watchdog, self._deadline = None, math.inf

    def _raise_if_late(self, *_: object) -> None:
        if time.monotonic() >= self._deadline and not self._call_ended.is_set():
            # Allow 2 seconds for cleanup, then raise again in case the exception was swallowed.
            self._deadline = time.monotonic() + 2
            raise TimeLimitExceeded

    def _wake_main_thread(self) -> None:
        while not self._call_ended.wait(_CHECK_INTERVAL):
            if time.monotonic() >= self._deadline:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)


def _can_interrupt() -> bool:
    return threading.current_thread() is threading.main_thread() and hasattr(signal, "setitimer")
