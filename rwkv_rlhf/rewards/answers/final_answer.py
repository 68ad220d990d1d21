"""Finds the final answer in a reply, for `math`, `exact_match` and the majority vote."""

import re
from typing import NamedTuple

from rwkv_rlhf.text.reasoning import split_reasoning

_MAX_CHARACTERS = 2000  # that are read after a label such as `Answer:`
_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|(?P<bare>[^\s${}]+))")
_BRACE = re.compile(r"\\.|[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[\s,$]|\\[()\[\]]|\\q?quad|\b(?:and|or)\b|\\text\{|\}|\w\s*=)*+")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*+)", re.DOTALL)
# `####` also opens a Markdown heading, so it needs a value after it, or must be the last line.
_HASHES = re.compile(r"^####(?!#)[ \t]*+(?=[-\d$\\(\[](?!\d*[.):] +\w)|[^\n]*\Z)", re.MULTILINE)
_LABEL = re.compile(
    r"(?:^[ \t#*]*+|(?<=[.!?] )\**|\bfinal )(?:answer\**(?::|$)|答案[:\uff1a])\**",
    re.IGNORECASE | re.MULTILINE,
)
_PHRASE = re.compile(r"\banswer is\b\**:?\**|答案[是为][:\uff1a]?", re.IGNORECASE)
_DISPLAY = re.compile(r"\$\$.*?\$\$|\\\[.*?\\\]", re.DOTALL)
_EXPLANATION = re.compile(r"\.\s+(?=[A-Z])|。|[,;]? \(?(?:because|since|which)\b|, (?:as|so)\b")


class Answer(NamedTuple):
    """The final answer of a reply."""

    text: str
    is_marked: bool  # if not, `text` is all that follows any reasoning


def final_answer(reply: str) -> Answer:
    """Returns the marked answer after any reasoning.

    The marks are tried in this order: `\\boxed{}`, `<answer>`, a line that starts with `####` or
    `Answer:`, and "the answer is". Of several marks of one kind, the last counts.
    """
    text = split_reasoning(reply)[1].replace("\r\n", "\n").strip()
    for find in (_boxed, _tagged, _labelled, _phrased):
        if (found := find(text)) is not None:
            return Answer(found.strip(), is_marked=True)
    return Answer(text, is_marked=False)


def normalize_answer(answer: str) -> str:
    """Removes case, repeated spaces and a closing full stop."""
    return " ".join(answer.casefold().split()).removesuffix(".")


def _boxed(text: str) -> str | None:
    """Boxes that stand in a row, as in "\\boxed{2} or \\boxed{3}", are one answer."""
    contents: list[str] = []
    closings, end = _closings(text), 0
    for box in _BOX.finditer(text):
        close = box.end() if box["bare"] else closings.get(box.end())
        if box.start() < end or not close:
            continue
        if not _BETWEEN_BOXES.fullmatch(text, end, box.start()):
            contents.clear()
        contents.append((box["bare"] or text[box.end() : close - 1]).strip())
        end = close
    return ", ".join(dict.fromkeys(contents)) if contents else None


def _closings(text: str) -> dict[int, int]:
    """Maps the position after each opening brace to the position after the one that closes it."""
    opened, closings = [], {}
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            opened.append(brace.end())
        elif brace[0] == "}" and opened:
            closings[opened.pop()] = brace.end()
    return closings


def _tagged(text: str) -> str | None:
    closed = [body for body in _TAGGED.findall(text) if "</answer>" in body]
    return closed[-1].partition("</answer>")[0] if closed else None


def _labelled(text: str) -> str | None:
    ends = [found.end() for mark in (_HASHES, _LABEL) for found in mark.finditer(text)]
    return _statement_at(text, max(ends)) if ends else None


def _phrased(text: str) -> str | None:
    ends = [found.end() for found in _PHRASE.finditer(text)]
    return _statement_at(text, ends[-1]).removesuffix("!") if ends else None


def _statement_at(text: str, start: int) -> str:
    """Returns the displayed formula or the line that begins there, without any explanation."""
    rest = text[start : start + _MAX_CHARACTERS].lstrip()
    if display := _DISPLAY.match(rest):
        return display[0]
    line = rest.partition("\n")[0]
    if phrase := _PHRASE.search(line):
        line = line[phrase.end() :]
    return (
        _EXPLANATION.split(line)[0].strip().removesuffix(".").removesuffix("**").removeprefix("**")
    )
