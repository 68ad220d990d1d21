"""Reads and writes the reasoning that a reply holds between `<think>` and `</think>`."""

import re
from itertools import takewhile

# OPEN has no `>`. A G1 model writes the `>` itself, as it may share a token with what follows.
OPEN, CLOSE = "<think", "</think>"
_AT_THE_END = re.compile(r"<think(>\s*(</think>?\s*)?)?\Z")


def with_reasoning(reasoning: str, answer: str) -> str:
    """Returns the answer, preceded by any reasoning in `<think>` tags."""
    return f"{OPEN}>\n{reasoning.strip()}\n{CLOSE}\n{answer}" if reasoning.strip() else answer


def split_reasoning(reply: str) -> tuple[str, str]:
    """Splits a reply into its reasoning and its answer.

    Some templates write the opening `<think>` themselves, so a reply may have only the closing tag.
    """
    before, closed, answer = reply.partition(CLOSE)
    if before.lstrip().startswith(OPEN):
        return before.lstrip()[len(OPEN) :].removeprefix(">").strip(), answer.lstrip()
    return (before.strip(), answer.lstrip()) if closed and OPEN not in before else ("", reply)


def opening_tags(prompt: str) -> str:
    """Returns the open `<think>` or empty reasoning block that ends a rendered prompt, if any."""
    found = _AT_THE_END.search(prompt)
    return found[0] if found else ""


def continue_prefill(prefill: str, rest: str) -> str:
    """Joins a prefill and the rest of the reply. If both open with `<think`, it is written once."""
    if prefill.lstrip().startswith(OPEN) and rest.lstrip().startswith(OPEN):
        rest = rest.lstrip()[common_length(prefill.lstrip(), rest.lstrip()) :]
    elif prefill.strip() in (OPEN, f"{OPEN}>") and rest and not rest.startswith(">"):
        rest = rest if CLOSE in rest else f"{CLOSE}\n{rest.lstrip()}"  # an answer, and no reasoning
        rest = f">{rest}" if prefill.endswith(OPEN) else rest
    return prefill.rstrip(" ") + rest if rest.startswith(" ") else prefill + rest


def common_length(first: str, second: str) -> int:
    """Returns the length of the common prefix of two strings."""
    return sum(takewhile(bool, map(str.__eq__, first, second)))


def without_partial_marker(text: str, *markers: str) -> str:
    """Returns an unfinished text without any ending that could still grow into a marker."""
    starts = (marker[:length] for marker in markers for length in range(len(marker)))
    return text.removesuffix(max(filter(text.endswith, starts), key=len, default=""))
