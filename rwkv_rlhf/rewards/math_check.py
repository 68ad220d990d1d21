"""Checks maths answers in worker processes, as one can take for ever to evaluate."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from rwkv_rlhf import event_loop
from rwkv_rlhf.errors import RewardError
from rwkv_rlhf.extras import require_extra

SECONDS_A_REPLY = 5.0  # of CPU time, so that a busy machine changes no reward
_MAX_WORKERS = 4


class MathChecker:
    """Workers start as they are needed, and end with it."""

    def __init__(self) -> None:
        require_extra("math", "The reward math", "math_verify")
        self._idle: list[subprocess.Popen[str]] = []
        self._semaphore = asyncio.Semaphore(min(max((os.cpu_count() or 1) // 2, 1), _MAX_WORKERS))
        weakref.finalize(self, _end_workers, self._idle)

    async def check_all(self, cases: Sequence[tuple[list[str], str]]) -> list[str]:
        """For each list of right answers and a reply: right, wrong, timeout or "no answer"."""
        return await event_loop.gather(map(self._check_when_free, cases))

    async def _check_when_free(self, case: tuple[list[str], str]) -> str:
        async with self._semaphore:
            return str(await event_loop.call(partial(self._check, case)))

    def _check(self, case: tuple[list[str], str]) -> str:
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = _start_worker()
        assert worker.stdin and worker.stdout
        print(json.dumps(case), file=worker.stdin, flush=True)
        if verdict := worker.stdout.readline().strip():
            self._idle.append(worker)
            return str(verdict)
        worker.communicate()
        if worker.returncode != -signal.SIGVTALRM:
            raise RewardError(f"A worker of the reward math ended with status {worker.returncode}.")
        return "timeout"


def _start_worker() -> subprocess.Popen[str]:
    """In a session of its own, as the step needs it after Ctrl-C."""
    script = Path(__file__).with_name("math_worker.py")
    command = [sys.executable, "-P", str(script), str(SECONDS_A_REPLY)]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    )


def _end_workers(workers: list[subprocess.Popen[str]]) -> None:
    for worker in workers:
        worker.kill()
        worker.communicate()
