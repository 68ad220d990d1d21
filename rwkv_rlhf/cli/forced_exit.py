"""Ends a failed process that would wait for ever for what a user's function left running."""

import multiprocessing
import os
import sys
import threading
import time

_PATIENCE = 5  # seconds


def force_exit_if_stuck(status: int) -> None:
    """Does nothing unless the interpreter starts to shut down, and then cannot finish."""
    others = set(threading.enumerate()) - {threading.current_thread()}
    if all(thread.daemon for thread in others) and not multiprocessing.active_children():
        return
    from rwkv_rlhf.distributed.compat import call_before_threads_are_joined

    shutting_down = threading.Event()

    def wait_and_exit() -> None:
        shutting_down.wait()
        time.sleep(_PATIENCE)
        for worker in multiprocessing.active_children():
            worker.kill()
        sys.stdout.flush()
        os._exit(status)

    threading.Thread(target=wait_and_exit, daemon=True).start()
    call_before_threads_are_joined(shutting_down.set)
