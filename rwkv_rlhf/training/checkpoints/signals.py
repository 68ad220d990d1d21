"""Catches the signals that ask a run to stop, in this process and in none that it forks."""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_thread_state = threading.local()


class StopSignalHandler:
    """Notes a signal, for the run to act on between two steps. A second Ctrl-C raises."""

    def __init__(self, on_first_signal: Callable[[], None]) -> None:
        self.received = 0
        self._on_first_signal = on_first_signal

    def install(self) -> None:
        """During a fit. Lightning puts the earlier handlers back when it tears down."""
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                signal.signal(number, self)

    def __call__(self, number: int, _: Any) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
        self._on_first_signal()


def _block_signals() -> None:
    """Or a worker that is terminated at once would meet our handler before it is removed."""
    is_installed = isinstance(signal.getsignal(signal.SIGTERM), StopSignalHandler)
    _thread_state.mask = (
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS) if is_installed else None
    )


def _unblock_signals() -> None:
    if (mask := getattr(_thread_state, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _reset_handlers_in_child() -> None:
    if getattr(_thread_state, "mask", None) is not None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # A terminal sends Ctrl-C to the workers too, and the step needs them in order to end.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    _unblock_signals()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_block_signals,
        after_in_parent=_unblock_signals,
        after_in_child=_reset_handlers_in_child,
    )
