"""Calls a reward source under a time limit, and validates the values that it returns."""

import math
import multiprocessing
from collections.abc import Callable, Mapping, Sequence, Set
from concurrent.futures import Future
from inspect import isawaitable
from typing import Any

import torch

from rwkv_rlhf.errors import RewardError, describe_exception
from rwkv_rlhf.generation import Request
from rwkv_rlhf.rewards.source import CallContext, RewardSource
from rwkv_rlhf.rewards.timeout import TimeLimit, TimeLimitExceeded
from rwkv_rlhf.support import event_loop


class SourceCall:
    """One call of a reward source on a batch of requests.

    The constructor runs a synchronous source to completion, or starts an async one in the
    background. `values` collects the result. Both raise RewardError if the source fails.
    """

    def __init__(
        self,
        source: RewardSource,
        requests: Sequence[Request],
        context: CallContext,
        limit: TimeLimit,
    ) -> None:
        self.source, self.context, self._limit = source, context, limit
        self._texts = [text for request in requests for text in request.texts]
        self._earlier_workers = set(multiprocessing.active_children())
        self._future: Future[Any] | None = None
        self._result = self._guarded(lambda: source(requests, context))
        if isawaitable(self._result):
            self._future = event_loop.submit(self._result)

    def values(self) -> list[float]:
        """Waits for the call to finish, and returns one reward per reply, with NaN for None."""
        if self._future:
            self._result = self._guarded(self._future.result)
        name, texts = self.source.name, self._texts
        try:
            values = _as_numbers(self._result)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            raise RewardError(
                f"The reward {name} must return a list of numbers, and returned "
                f"{self._result!r:.80}."
            ) from None
        if len(values) != len(texts):
            raise RewardError(
                f"The reward {name} returned {len(values)} values for {len(texts)} replies."
            )
        for value, text in zip(values, texts, strict=True):
            if value is not None and not abs(value) <= torch.finfo(torch.float32).max:
                raise RewardError(f"The reward {name} gave {value} for the reply {text!r:.80}.")
        return [math.nan if value is None else value for value in values]

    def cancel(self) -> None:
        """Cancels the call if the source is async and still running."""
        if self._future:
            self._future.cancel()

    def _guarded(self, function: Callable[[], Any]) -> Any:
        # Not a `contextmanager`, which would drop the RewardError for a StopIteration.
        source = self.source
        try:
            with self._limit.enforced():
                return function()
        except BaseException as error:
            for worker in set(multiprocessing.active_children()) - self._earlier_workers:
                if not worker.daemon:  # it would block our exit; a Pool ends its own daemons
                    worker.kill()
                    worker.join()
            if isinstance(error, RewardError | KeyboardInterrupt):
                raise
            if isinstance(error, TimeLimitExceeded):
                raise RewardError(
                    f"The reward {source.name} took longer than reward.timeout, "
                    f"{self._limit.seconds:g} seconds.{source.describe_place(error)}"
                ) from None
            cause = describe_exception(error)
            raise RewardError(f"The reward {source.name} raised {cause}.") from error


def _as_numbers(result: Any) -> list[float | None]:
    # Iterating over these types yields keys, characters or column names, not rewards in order.
    if isinstance(result, Mapping | Set | str | bytes) or hasattr(result, "columns"):
        raise TypeError
    return [None if value is None else float(value) for value in result]
