"""Forces a failed process to exit when threads or processes left by user code would block it."""

import multiprocessing
import os
import sys
import threading
import time

_PATIENCE = 5  # seconds


def force_exit_if_stuck(status: int) -> None:
    """Arranges to exit with `status` if interpreter shutdown hangs for more than 5 seconds.

    Child processes are then killed. Nothing happens before shutdown starts, or if it finishes.
    """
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
