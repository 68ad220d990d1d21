"""Reasoning between `<think>` and `</think>`."""

import re
from itertools import takewhile

# With no `>`: a G1 model writes that itself, as it may be one token with what follows.
OPEN, CLOSE = "<think", "</think>"
_AT_THE_END = re.compile(r"<think(>\s*(</think>?\s*)?)?\Z")


def with_reasoning(reasoning: str, answer: str) -> str:
    """Puts any reasoning before the answer, in tags."""
    return f"{OPEN}>\n{reasoning.strip()}\n{CLOSE}\n{answer}" if reasoning.strip() else answer


def split_reasoning(reply: str) -> tuple[str, str]:
    """The reasoning and the answer. Some templates open the block, so a reply may only close it."""
    before, closed, answer = reply.partition(CLOSE)
    if before.lstrip().startswith(OPEN):
        return before.lstrip()[len(OPEN) :].removeprefix(">").strip(), answer.lstrip()
    return (before.strip(), answer.lstrip()) if closed and OPEN not in before else ("", reply)


def opening_tags(prompt: str) -> str:
    """The open or the empty block of reasoning that a rendered prompt ends with, if any."""
    found = _AT_THE_END.search(prompt)
    return found[0] if found else ""


def continue_prefill(prefill: str, rest: str) -> str:
    """Joins them. If both open the reasoning, it is opened once."""
    if prefill.lstrip().startswith(OPEN) and rest.lstrip().startswith(OPEN):
        rest = rest.lstrip()[common_length(prefill.lstrip(), rest.lstrip()) :]
    elif prefill.strip() in (OPEN, f"{OPEN}>") and rest and not rest.startswith(">"):
        rest = rest if CLOSE in rest else f"{CLOSE}\n{rest.lstrip()}"  # an answer, and no reasoning
        rest = f">{rest}" if prefill.endswith(OPEN) else rest
    return prefill.rstrip(" ") + rest if rest.startswith(" ") else prefill + rest


def common_length(first: str, second: str) -> int:
    """How many characters they share at their start."""
    return sum(takewhile(bool, map(str.__eq__, first, second)))
