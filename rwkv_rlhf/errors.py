"""The errors that a user can fix. The command line prints them without a traceback."""

import difflib
import pickle
import re
import traceback
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

from rwkv_rlhf.redaction import hide_in_urls


class UserError(ValueError):
    """A mistake in an option, path, file or argument. The message names the cause and the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(hide_in_urls(message))


class TrainingError(RuntimeError):
    """Raised when training has to stop, because continuing would ruin the model."""


class RewardError(TrainingError):
    """Raised when a reward or an environment fails. The model is intact, so the run can resume."""


class Interrupted(KeyboardInterrupt):
    """Raised after a signal has stopped the run and a checkpoint has been saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def without_stop_iteration(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function so that a StopIteration from it is raised as a RuntimeError.

    Lightning would otherwise mistake the StopIteration for the end of the data.
    """

    @wraps(function)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except StopIteration as error:
            name = getattr(function, "__qualname__", function)
            raise RuntimeError(f"{name} raised StopIteration.") from error

    return guarded


def join_first(items: Sequence[str], limit: int = 5, separator: str = ", ") -> str:
    """Joins the first `limit` items for a message, and adds "and N more" for the rest."""
    rest = [f"and {len(items) - limit:,} more"] if len(items) > limit else []
    return separator.join([*items[:limit], *rest])


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the known name closest to `typed`, or "" if none is close."""
    close = difflib.get_close_matches(typed, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def first_line(error: BaseException) -> str:
    """Returns the first line of an exception's message, to quote inside another message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")


def unsafe_global(error: BaseException) -> str | None:
    """Returns the class or function that `torch.load(weights_only=True)` refused to unpickle.

    Returns None if `error` is any other error.
    """
    found = re.search(r"GLOBAL (\S+)", str(error))
    return found[1] if found and isinstance(error, pickle.UnpicklingError) else None


def describe_exception(error: BaseException) -> str:
    """Returns one line with an exception's type and message, and the file and line that raised
    it."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = "" if isinstance(error, SyntaxError) else f" ({frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {first_line(error)}{where}"


def describe_missing_path(path: Path) -> str:
    """Returns a message that `path` does not exist, which suggests a similar name nearby."""
    if found := re.match(r"(\w\w+):/", str(path)):  # a Path has lost one of a URL's slashes
        return f"A {found[1]} URL cannot be read. Download the file, and give its path."
    neighbours = map(str, path.parent.iterdir()) if path.parent.is_dir() else []
    return f"{path} does not exist.{did_you_mean(str(path), neighbours)}"
