"""Catches SIGTERM and SIGINT in the training process, but not in the workers that it forks."""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_thread_state = threading.local()


class StopSignalHandler:
    """Records SIGTERM or SIGINT, so that the run can save and stop between two steps.

    A second Ctrl-C raises KeyboardInterrupt at once.
    """

    def __init__(self, on_first_signal: Callable[[], None]) -> None:
        self.received = 0
        self._on_first_signal = on_first_signal

    def install(self) -> None:
        """Installs this handler, if called on the main thread.

        Call it during `Trainer.fit`, whose teardown restores the previous handlers.
        """
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                signal.signal(number, self)

    def __call__(self, number: int, _: Any) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
        self._on_first_signal()


def _block_signals() -> None:
    """Blocks the stop signals just before a fork.

    Otherwise a worker that is terminated at once would run the inherited handler before it can
    reset it.
    """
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
        # A terminal sends Ctrl-C to the workers too, but the step needs them to finish.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    _unblock_signals()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_block_signals,
        after_in_parent=_unblock_signals,
        after_in_child=_reset_handlers_in_child,
    )
