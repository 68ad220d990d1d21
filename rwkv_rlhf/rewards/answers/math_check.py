"""Compares maths answers in worker processes, because evaluating one may never finish."""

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

from rwkv_rlhf.errors import RewardError
from rwkv_rlhf.rewards.answers.math_values import MathValue
from rwkv_rlhf.support import event_loop
from rwkv_rlhf.support.extras import require_extra

SECONDS_A_REPLY = 5.0  # of CPU time, so that a busy machine changes no reward
_MAX_WORKERS = 4


class MathChecker:
    """Compares answers by their value, with a limit on the CPU time for each reply.

    Worker processes start when they are needed, and end when the checker is garbage-collected.
    """

    def __init__(self) -> None:
        require_extra("math", "The reward math", "math_verify")
        self._idle: list[subprocess.Popen[str]] = []
        self._semaphore = asyncio.Semaphore(min(max((os.cpu_count() or 1) // 2, 1), _MAX_WORKERS))
        weakref.finalize(self, _end_workers, self._idle)

    async def check_all(self, cases: Sequence[tuple[list[MathValue], MathValue]]) -> list[str]:
        """Returns "right", "wrong" or "timeout" for each (right answers, reply's answer) pair."""
        return await event_loop.gather(self._check_when_free(*case) for case in cases)

    async def _check_when_free(self, golds: list[MathValue], given: MathValue) -> str:
        golds = [gold for gold in golds if not gold.conflicts_with(given)]
        if any(gold.spelling == given.spelling for gold in golds):
            return "right"
        if given.is_equation:  # math-verify would pay x + y = 0 for its right side
            golds = [gold for gold in golds if "=" in gold.expression]
        pairs = [pair for gold in golds if not gold.is_words for pair in _readings(gold, given)]
        if not pairs or not given.expression or given.is_words:
            return "wrong"
        async with self._semaphore:
            return str(await event_loop.call(partial(self._check, pairs)))

    def _check(self, pairs: list[tuple[str, str]]) -> str:
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = _start_worker()
        assert worker.stdin and worker.stdout
        print(json.dumps(pairs), file=worker.stdin, flush=True)
        if verdict := worker.stdout.readline().strip():
            self._idle.append(worker)
            return str(verdict)
        worker.communicate()
        if worker.returncode != -signal.SIGVTALRM:
            raise RewardError(f"A worker of the reward math ended with status {worker.returncode}.")
        return "timeout"


def _readings(gold: MathValue, given: MathValue) -> list[tuple[str, str]]:
    """Returns the pairs of expressions to compare. Against a bare number, 50% is 50 or 0.5."""
    pairs = [(gold.expression, given.expression)]
    if "%" in gold.units - given.units:
        pairs.append((f"\\frac{{{gold.expression}}}{{100}}", given.expression))
    if "%" in given.units - gold.units:
        pairs.append((gold.expression, f"\\frac{{{given.expression}}}{{100}}"))
    return pairs


def _start_worker() -> subprocess.Popen[str]:
    """Starts a worker in its own session, so that it survives Ctrl-C and the step can finish."""
    script = Path(__file__).with_name("math_worker.py")
    command = [sys.executable, "-P", str(script), str(SECONDS_A_REPLY)]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    )


def _end_workers(workers: list[subprocess.Popen[str]]) -> None:
    for worker in workers:
        worker.kill()
        worker.communicate()
