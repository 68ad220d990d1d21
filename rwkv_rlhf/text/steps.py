"""A response as steps, which is how a process reward model reads it."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from rwkv_rlhf.text.messages import Text, content

DEFAULT_SEPARATOR = "\n"


def split_steps(response: Text, separator: str) -> list[str]:
    """Blank ones do not count, but an empty response is one step."""
    return complete_steps(content(response) + separator, separator) or [""]


def complete_steps(text: str, separator: str) -> list[str]:
    """Of a response that is still being written: those that a separator follows."""
    return list(filter(None, map(trim_step, text.split(separator)[:-1])))


def trim_step(step: str) -> str:
    """It keeps its indentation."""
    return step.rstrip().lstrip("\r\n")


def find_step_ends(steps: Sequence[str], token_texts: Sequence[str]) -> list[int | None]:
    """The token that completes each step. None for one that began in the prompt's prefill.

    It searches from the end, as reasoning that was not scored may come first.
    """
    text, token_ends = "".join(token_texts), list(accumulate(map(len, token_texts)))
    ends, limit = list[int | None](), len(text)
    for step in reversed(steps):
        start = text.rfind(step, 0, limit) if step else -1
        ends.append(None if start < 0 else bisect_left(token_ends, start + len(step)))
        limit = limit if start < 0 else start
    return ends[::-1]
