"""One event loop for all of a process's async work, on a thread of its own.

It lasts, so a client that a user's function keeps stays usable, and a notebook's is left alone.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from inspect import isawaitable, iscoroutinefunction
from typing import Any, TypeVar

T = TypeVar("T")


def submit(awaitable: Awaitable[T]) -> Future[T]:
    """Starts it on the loop. Cancelling the future cancels it."""
    return asyncio.run_coroutine_threadsafe(_without_exit(awaitable), _loop(os.getpid()))


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Awaits a user's function. A plain one gets a thread, which is abandoned if it hangs."""
    if iscoroutinefunction(function):
        return await _without_exit(function(*args, **kwargs))
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*args, **kwargs))
        except StopIteration as error:  # which asyncio cannot carry
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # at exit, a pool's would be waited for
    result = await _without_exit(asyncio.wrap_future(future))
    return await _without_exit(result) if isawaitable(result) else result


async def gather(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Unlike asyncio's, it cancels the rest when one fails."""
    tasks = list(map(asyncio.ensure_future, awaitables))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def _without_exit(awaitable: Awaitable[T]) -> T:
    try:
        return await awaitable
    except (SystemExit, KeyboardInterrupt) as error:
        raise RuntimeError(repr(error)).with_traceback(error.__traceback__) from None


@cache
def _loop(process_id: int) -> asyncio.AbstractEventLoop:
    """By process, as a forked one has lost the thread."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # from a task that a user has started
                loop.run_forever()

    threading.Thread(target=run, name="rwkv_rlhf event loop", daemon=True).start()
    return loop
