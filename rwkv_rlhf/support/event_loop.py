"""One event loop for all of a process's async work, on a thread of its own.

The loop lives as long as the process, so an async client that a user's function keeps between
calls stays usable. A notebook's own event loop is not touched.
"""

import asyncio
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from inspect import isawaitable, iscoroutinefunction
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_Job = tuple[Callable[[], Any], Future[Any]]


def submit(awaitable: Awaitable[T]) -> Future[T]:
    """Schedules an awaitable on the shared event loop.

    Cancelling the returned future cancels it.
    """
    return asyncio.run_coroutine_threadsafe(_without_exit(awaitable), _loop(os.getpid()))


class CallThread:
    """A daemon thread that runs synchronous functions one at a time, for async callers.

    The thread ends when this object is garbage-collected. Unlike a thread pool's worker, it does
    not block the interpreter's exit if a function hangs.
    """

    def __init__(self) -> None:
        self._abandoned: Future[Any] | None = None
        self._start()

    async def run(self, function: Callable[[], Any]) -> Any:
        """Runs `function` on the thread, and returns its result.

        If an earlier call was cancelled but is still running, a new thread is started.
        """
        if self._abandoned and self._abandoned.running():
            self._end()
            self._start()
        self._abandoned = None
        self._jobs.put((function, future := Future[Any]()))
        try:
            return await asyncio.wrap_future(future)
        finally:
            if future.running():
                self._abandoned = future

    def _start(self) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._end = weakref.finalize(self, self._jobs.put, None)
        threading.Thread(target=_work, args=[self._jobs], daemon=True).start()


async def call(function: Callable[[], Any], thread: CallThread | None = None) -> Any:
    """Calls a user's async or synchronous function, and returns its result.

    A synchronous function runs on `thread`, or on a new thread if that is None.
    """
    try:
        if iscoroutinefunction(function):
            return await _without_exit(function())
        result = await _without_exit((thread or CallThread()).run(function))
        return await _without_exit(result) if isawaitable(result) else result
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("CancelledError()") from error  # raised by the function itself


async def gather(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Awaits all results like `asyncio.gather`, but cancels the others when one fails."""
    tasks = list(map(asyncio.ensure_future, awaitables))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _work(jobs: "SimpleQueue[_Job | None]") -> None:
    while job := jobs.get():
        function, future = job
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except StopIteration as error:  # which asyncio cannot carry
                future.set_exception(RuntimeError(repr(error)))
            except BaseException as error:
                future.set_exception(error)
        del job, function, future


async def _without_exit(awaitable: Awaitable[T]) -> T:
    try:
        return await awaitable
    except (SystemExit, KeyboardInterrupt) as error:
        raise RuntimeError(repr(error)).with_traceback(error.__traceback__) from None


@cache
def _loop(process_id: int) -> asyncio.AbstractEventLoop:
    """Returns this process's shared event loop, which is started on first use.

    It is cached by process id, since a forked child does not inherit the loop's thread.
    """
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # from a task that a user has started
                loop.run_forever()

    threading.Thread(target=run, name="rwkv_rlhf event loop", daemon=True).start()
    return loop
