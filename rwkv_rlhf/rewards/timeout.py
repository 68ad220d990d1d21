"""Interrupts a user's function that hangs, whether it waits or computes."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rwkv_rlhf.errors import UserError

_CHECK_INTERVAL = 0.25  # seconds


class TimeLimitExceeded(BaseException):
    """Not an Exception, so that the function's own `except Exception` lets it through."""


def check_time_limit_is_possible() -> None:
    """Raises UserError where signals cannot be used."""
    if threading.current_thread() is not threading.main_thread() or not hasattr(
        signal, "setitimer"
    ):
        raise UserError("reward.timeout needs the main thread of a Unix process. Leave it unset.")


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Raises TimeLimitExceeded within the block. It leaves SIGALRM alone, which verifiers use."""
    if seconds is None:
        yield
        return
    deadline, finished = time.monotonic() + seconds, threading.Event()

    def check(*_: object) -> None:
        nonlocal deadline
        if time.monotonic() >= deadline and not finished.is_set():
            deadline = time.monotonic() + 2  # to clean up in; then again, if it was swallowed
            raise TimeLimitExceeded

    def wake_main_thread() -> None:
        while not finished.wait(max(deadline - time.monotonic(), _CHECK_INTERVAL)):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)

    # The thread ends a wait. The timer ends a computation that holds the GIL, and so the thread.
    previous = signal.signal(signal.SIGVTALRM, check)
    signal.setitimer(signal.ITIMER_VIRTUAL, _CHECK_INTERVAL, _CHECK_INTERVAL)
    watchdog = threading.Thread(target=wake_main_thread, daemon=True)
    watchdog.start()
    try:
        yield
    finally:
        finished.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        watchdog.join()
        signal.signal(signal.SIGVTALRM, previous)
