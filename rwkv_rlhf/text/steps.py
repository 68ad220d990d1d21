"""Splits a response into the steps that a process reward model scores."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from rwkv_rlhf.text.messages import Text, content

DEFAULT_SEPARATOR = "\n"


def split_steps(response: Text, separator: str) -> list[str]:
    """Splits a response into steps. Blank steps are dropped, but an empty response is one step."""
    return complete_steps(content(response) + separator, separator) or [""]


def complete_steps(text: str, separator: str) -> list[str]:
    """Returns the steps that a separator follows, in a response that is still being generated."""
    return list(filter(None, map(trim_step, text.split(separator)[:-1])))


def trim_step(step: str) -> str:
    """Strips a step's leading line breaks and trailing white space, but keeps its indentation."""
    return step.rstrip().lstrip("\r\n")


def find_step_ends(steps: Sequence[str], token_texts: Sequence[str]) -> list[int | None]:
    """Returns the index of the token that ends each step, or None if it began in the prefill.

    `token_texts` has the text of each token of the reply. The search runs from the end, since
    reasoning that was not scored may come first.
    """
    text, token_ends = "".join(token_texts), list(accumulate(map(len, token_texts)))
    ends, limit = list[int | None](), len(text)
    for step in reversed(steps):
        start = text.rfind(step, 0, limit) if step else -1
        ends.append(None if start < 0 else bisect_left(token_ends, start + len(step)))
        limit = limit if start < 0 else start
    return ends[::-1]
