"""Finds the final answer in a reply, for `math`, `exact_match` and the majority vote."""

import re
from itertools import takewhile
from typing import NamedTuple

from rwkv_rlhf.text.reasoning import split_reasoning

# Words that offer another candidate for the answer.
HEDGE = re.compile(
    r"\b(?:or|maybe|perhaps|possibly|alternatively|otherwise|as well as"
    r"|(?:could|might|may|can) (?:also )?be|also (?:works|possible))\b|或",
    re.IGNORECASE,
)
BULLET = re.compile(r"^[ \t]*+[-*+•\u2013][ \t]++", re.MULTILINE)

_MAX_CHARACTERS = 2000  # how many are read after a label such as `Answer:`
_BOX = re.compile(r"\\(?:boxed|fbox)\s*+(?:\{|(?P<bare>[^\s${}]+))")
_BRACE = re.compile(r"\\.|[{}]")
_OR_BEFORE_BOX = re.compile(r"(?<!\S)(?=\S*?\d)\S++ or [$\\(]*\Z")
_OR_AFTER = re.compile(r"[\s$,.(\\)\]]*+([Oo]r\b[^\n\d]{0,20}\d[^\n]*)")
# `####` also opens a Markdown heading, so it needs a value after it, or must be the last line.
_HASHES = re.compile(r"^####(?!#)[ \t]*+(?=[-\d$\\(\[](?!\d*[.):] +\w)|[^\n]*\Z)", re.MULTILINE)
_LABEL = re.compile(
    r"(?:^[ \t#*✅]*+|(?<=[.!?] )\**+|\bfinal )(?:answer\**+(?::| ?=|$)|答案[:\uff1a])\**",
    re.IGNORECASE | re.MULTILINE,
)
# "This answer is ..." and "the answer is correct" comment on an answer, and do not give one.
# "Or the answer is ..." adds a candidate, and so must not replace the first one.
_PHRASE = re.compile(
    r"(?<!this )(?<!\bor the )\banswer is\b"
    r"(?! (?:\w+ly |indeed )?(?:correct|helpful|reasonable|verified)\b)"
    r"\**:?\**|答案[是为][:\uff1a]?",
    re.IGNORECASE,
)
_CONCLUSION = re.compile(r"(?:^|(?<=\. ))(?:So|Therefore|Thus|Hence)\b,?", re.MULTILINE)
_DISPLAY = re.compile(r"\$\$.*?\$\$|\\\[.*?\\\]", re.DOTALL)
# Underscores need a digit between them, so that a name such as __init__ keeps its own.
_EMPHASIS = re.compile(
    r"(?<![\w*^\\})])(\*{1,3}+|_{1,2}+(?=[^*_\n\d]*+\d))(?!\s)([^*_\n]++)\1(?![\w*])"
)
# A full stop after an initial or a title ends the answer only if a sentence clearly follows.
_NOT_ABBREVIATED = r"(?<!\b[A-Z])(?<!\b[A-Z][a-z])(?<!\b(?:Mrs|Gen|Gov|Rev|Sen))(?<!\bProf)"
_EXPLANATION = re.compile(
    rf"{_NOT_ABBREVIATED}[.!]\s++(?=[A-Z])"
    r"|\.\s++(?=(?:I|It|The|This|That|We|You|He|She|They|So|To|Let)\b(?!\.))"
    r"|(?<=\A[A-E])\.\s(?![A-Z]\.)"  # the letter of a choice, as in "B. Paris"
    r"|。|[,;]? \(?(?:because|since|which)\b|, (?:as|so)\b"
)
_ALTERNATIVE = re.compile(rf"(?:{HEDGE.pattern})\D{{0,15}}\d", re.IGNORECASE)
_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{2,}")
_NEW_STATEMENT = re.compile(r"[.!?]\s|[\n。]|\b(?:but|so|therefore|thus|hence)\b")
_DIGIT = re.compile(r"\d")


class Answer(NamedTuple):
    """The final answer of a reply."""

    text: str
    is_marked: bool  # if False, `text` is everything after the reply's reasoning


def final_answer(reply: str) -> Answer:
    """Returns the marked answer that follows any reasoning, or all that text if it has no mark.

    The marks are tried in this order: `\\boxed{}`, `<answer>`, a line that starts with `####` or
    `Answer:`, and "the answer is". Of several marks of one kind, the last counts.
    """
    text = split_reasoning(reply)[1].replace("\r\n", "\n").strip()
    plain = _EMPHASIS.sub(r"\2", text)
    for find, source in ((_boxed, text), (_tagged, plain), (_labelled, plain), (_phrased, plain)):
        if (found := find(source)) is not None:
            return Answer(found.strip(), is_marked=True)
    return Answer(plain, is_marked=False)


def normalize_answer(answer: str) -> str:
    """Returns the answer in lower case, without repeated spaces or a closing full stop."""
    return " ".join(answer.casefold().split()).removesuffix(".")


def _boxed(text: str) -> str | None:
    """Returns the last box's content, with any other candidates that are listed beside it.

    So "\\boxed{2} or \\boxed{3}" gives "2, 3", which equals neither 2 nor 3.
    """
    contents: list[str] = []
    closings, start, end = _closings(text), 0, 0
    for box in _BOX.finditer(text):
        close = box.end() if box["bare"] else closings.get(box.end())
        if box.start() < end or not close:
            continue
        if not (content := (box["bare"] or text[box.end() : close - 1]).strip()):
            continue
        if not contents or _separates_answers(text[end : box.start()]):
            contents, start = [], box.start()
        contents.append(content)
        end = close
    if not contents:
        return None
    before = _OR_BEFORE_BOX.search(text[max(start - 50, 0) : start])
    listed = ", ".join(dict.fromkeys(contents))
    return (before[0] if before else "") + listed + _alternative_in(text[end:])


def _alternative_in(rest: str) -> str:
    """Returns a further candidate such as " or 4" that opens the text after an answer, or ""."""
    return f" {found[1]}" if (found := _OR_AFTER.match(rest)) else ""


def _separates_answers(gap: str) -> bool:
    """Tells whether the text between two answers starts a new statement that is not a hedge."""
    if not (found := _NEW_STATEMENT.search(gap)):
        return False
    return bool(_WORD.search(gap, found.start())) and not HEDGE.search(gap.rpartition(". ")[2])


def _closings(text: str) -> dict[int, int]:
    """Maps the position after each opening brace to the position after its closing brace."""
    opened, closings = [], {}
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            opened.append(brace.end())
        elif brace[0] == "}" and opened:
            closings[opened.pop()] = brace.end()
    return closings


def _tagged(text: str) -> str | None:
    """Returns the last `<answer>` tag's content, with that of any tags listed before it."""
    contents: list[str] = []
    gap = ""
    for piece in text.split("<answer>")[1:]:
        content, closing, rest = piece.partition("</answer>")
        if closing:
            if _separates_answers(gap):
                contents.clear()
            contents.append(content.strip())
            gap = rest
    return ", ".join(dict.fromkeys(contents)) + _alternative_in(gap) if contents else None


def _labelled(text: str) -> str | None:
    """Returns what follows the last label, or the conclusion if the label heads a solution."""
    ends = [found.end() for mark in (_HASHES, _LABEL) for found in mark.finditer(text)]
    if not ends:
        return None
    rest = text[max(ends) :]
    statement, phrased = _statement(rest), _phrased(rest) or ""
    if _DIGIT.search(phrased) and not _is_sentence(phrased):
        return phrased
    concluded = _after_last(_CONCLUSION, rest) or ""
    return concluded if _is_sentence(statement) and _DIGIT.search(concluded) else statement


def _phrased(text: str) -> str | None:
    return _after_last(_PHRASE, text)


def _after_last(mark: re.Pattern[str], text: str) -> str | None:
    ends = [found.end() for found in mark.finditer(text)]
    return _statement(text[ends[-1] :]) if ends else None


def _statement(text: str) -> str:
    """Returns the displayed formula or the line that opens the text, without any explanation.

    Lines right below it that may be further candidates are included, so that none is paid alone.
    """
    text = text[:_MAX_CHARACTERS].partition("\\boxed")[0]  # such a box was cut off, or is empty
    lead_in, _, rest = text.lstrip().partition("\n")
    if lead_in.rstrip(" *").endswith(":") and not _DIGIT.search(lead_in):  # "The total is:"
        text = "\n" + rest
    if display := _DISPLAY.match(text.lstrip()):
        return display[0] + _alternative_in(display.string[display.end() :])
    first, newline, rest = text.partition("\n")  # a dash right after the mark is a minus sign
    line, *below = (first + newline + BULLET.sub("", rest)).lstrip().split("\n")
    if phrase := _PHRASE.search(line):
        line = line[phrase.end() :].lstrip()
    is_prose = _is_sentence(line := _without_explanation(line))
    more = list(takewhile(lambda x: _DIGIT.search(x) and (is_prose or not _is_sentence(x)), below))
    return ", ".join([line, *more]) + _alternative_in("\n".join(below[len(more) :]))


def _without_explanation(line: str) -> str:
    found = _EXPLANATION.search(line)
    if found and not _ALTERNATIVE.search(line, found.start()):
        line = line[: found.start()]
    return line.strip().removesuffix(".").removesuffix("!").removesuffix("**").removeprefix("**")


def _is_sentence(line: str) -> bool:
    return len(_WORD.findall(HEDGE.sub("", line))) >= 3
