"""Reads the value that an answer states: an expression in LaTeX, and any unit after it."""

import re
from itertools import takewhile
from typing import NamedTuple

from rwkv_rlhf.rewards.answers.final_answer import (
    BULLET,
    HEDGE,
    Answer,
    final_answer,
    normalize_answer,
)
from rwkv_rlhf.rewards.answers.notation import PROSE_MARK, normalize_notation
from rwkv_rlhf.rewards.answers.words import nouns_in, split_prose, units_in, words_in

_MAX_CHARACTERS = 2000  # how many are read, from the end of an unmarked answer
_SCALES = {
    **{"dozen": 12, "hundred": 100, "thousand": 1000, "lakh": 10**5, "million": 10**6},
    **{"crore": 10**7, "billion": 10**9, "trillion": 10**12},
    **{"百": 100, "千": 1000, "万": 10**4, "亿": 10**8},
}
_MONTH = re.compile(
    r"January|February|March|April|May|June|July|August|September|October|November|December"
)
_VALUE = re.compile(r"\d|\\[a-z]|[-+] ?[A-Za-z]\b")
_DISPLAY_START = re.compile(r"(\\\[|\$\$)\s++(?=-)")
_LINE_END = re.compile(r"!(?=\s*+\Z| [A-Z])|\n")
_JOINS = re.compile(r"\b(?:or|and) *+\Z", re.IGNORECASE)
_RANGE = re.compile(r" *+(?:to|out of) *+")
_RATE = re.compile(r"(\d [a-z]++ (?:in|per)) 1 (?=[a-z]{3})")  # "540 meters in 1 week"
_BRACKETED_END = re.compile(r"(?<=[ ~])\(([^()]*+)\)[ .]*+\Z")
_RESTATEMENT = re.compile(r"[ ~]*+(?:(?:\\?approx[a-z.]*+|about)[ ~]++-?\d*\.\d.*|[\d.]++ ?% ?)")

# Beside a number, these words make the answer some other value.
_CHANGES_NEXT = re.compile(
    r"(?:\b(?:not|never|cannot)|n['\u2019]t)(?: +\w+){0,2} *+\Z|(?:不是|[大小]于) *+\Z"
    r"|\b(?:or|than|except|root|half|twice|times|plus|over|under|above|below)(?: of)? *+\Z"
)
_BOUND = re.compile(r"\b(?:at least|at most|up to) *+\Z")
_DENOMINATOR = (
    r"(?:half|third|(?:four|fif|six|seven|eigh|nin|ten|eleven|twelf|[a-z]{3,5}teen|[a-z]{3,5}tie"
    r"|hundred|thousand|[mb]illion)th)"
)
_CHANGES_PREVIOUS = re.compile(
    r"[ ,(]*+(?:squared|cubed|factorial|or|at least|at most|halves|quarters? of"
    r"|plus|minus|below zero|\w+ or (?:more|less|fewer)"
    rf"|and \w+[ -](?:{_DENOMINATOR}|quarter)s?"
    rf"|{_DENOMINATOR}(?:s|(?![ -](?!of\b)[a-z])))\b"  # but not "12 fourth graders"
)
_DATE_OR_TIME = re.compile(r"\d{4}-\d\d-\d\d|(?<!\d)\d\d?:[0-5]\d(?!\d)")
_IN_BASE = re.compile(r"(\d++)_\{*+(\d++)\}*+")
_VARIABLE = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{1,3}(?![A-Za-z])")
# The left side of "x_1 = 5", "f(2) = 5" or "\angle ABC = 5" only names the value.
_NAME = re.compile(r"[( ]*+(?:m? ?\\angle ?)?(?:[a-z]|[A-Z]++|\\[a-z]++)(?:_\S++)? ?(?:\(.*\))? ?")


class MathValue(NamedTuple):
    """The value that an answer states, with the words around it that can make it differ."""

    expression: str
    units: frozenset[str] = frozenset()  # the known units after it, each by one name
    name: str = ""  # a capitalised word right before it, as in "July 4"
    nouns: frozenset[str] = frozenset()  # what it counts, as in "5 apples"
    is_prose: bool = False  # `expression` is a whole answer that states no single value

    @property
    def is_words(self) -> bool:
        """Tells whether the value must be compared as text, and not evaluated.

        Evaluated, `melon` would equal `lemon` as a product, and 9:30 would equal 3:10 as a ratio.
        """
        if self.is_prose or _DATE_OR_TIME.search(self.expression):
            return True
        letters = re.sub(r"[\s,.'()]|(?<=\w\w)-(?=\w)", "", self.expression)
        return letters.isalpha() and len(letters) > 1 and not set(letters) <= set("xyz")

    @property
    def is_equation(self) -> bool:
        """Tells whether this is an equation such as x + y = 0, which states no value.

        An assignment such as x = 0, and a calculation such as 9 * 2 = 18, do state one.
        """
        sides = [x.partition("=")[0] for x in self.expression.split(", ") if "=" in x]
        return any(_VARIABLE.search(left) and not _NAME.fullmatch(left) for left in sides)

    def conflicts_with(self, other: "MathValue") -> bool:
        """Tells whether both values have units, a name or nouns, and these differ."""
        if self.name and other.name and self.name != other.name:
            return True
        if self.units and other.units:
            return self.units != other.units
        return bool(self.nouns and other.nouns) and self.nouns.isdisjoint(other.nouns)

    @property
    def spelling(self) -> str:
        """Returns the expression without case, spaces, or zeros that do not change its value."""
        text = re.sub(r"\s|\A\((?=\w+\)\Z)|(?<=[a-z])\)\Z", "", normalize_answer(self.expression))
        text = re.sub(r"\A0(?=\d:)", "", text)
        return text.rstrip("0").rstrip(".") if re.fullmatch(r"-?\d+\.\d+", text) else text


def math_value(answer: Answer) -> MathValue:
    """Returns the one value in a marked answer, or the last value in an unmarked one.

    An answer with no such value is returned whole, and so matches only the same text.
    """
    if answer.is_marked and len(answer.text) > _MAX_CHARACTERS:
        return MathValue(answer.text, is_prose=True)
    text = answer.text if answer.is_marked else _as_sentences(answer.text[-_MAX_CHARACTERS:])
    text = _without_remark(_RATE.sub(r"\1 one ", normalize_notation(text)))
    parts = split_prose(text)
    indices = _value_indices(parts)
    if not indices:
        return MathValue(_trimmed(text))
    listed = [indices.pop()]
    while indices and indices[-1] == listed[0] - 2 and _JOINS.search(parts[listed[0] - 1]):
        listed.insert(0, indices.pop())
    before, after = parts[listed[0] - 1], parts[listed[-1] + 1]
    has_rival = bool(indices) and (answer.is_marked or _offers_alternative(before))
    if has_rival or _changes_value(before.lower(), after.lower(), answer.is_marked):
        return MathValue(_trimmed(text), is_prose=True)
    expression = ", ".join(_trimmed(parts[index]) for index in listed)
    return _with_words(expression, before, after, answer.is_marked)


def vote_of(reply: str) -> str:
    """Returns the reply's vote in a majority vote: the same text for the same final answer."""
    value = math_value(final_answer(reply))
    return f"{value.name} {value.spelling}" if _MONTH.fullmatch(value.name) else value.spelling


def _as_sentences(text: str) -> str:
    """Ends each line with a full stop, and removes bullets, which would be read as minus signs."""
    first, newline, rest = _DISPLAY_START.sub(r"\1", text).partition("\n")
    return _LINE_END.sub(". ", first + newline + BULLET.sub("", rest))


def _value_indices(parts: list[str]) -> list[int]:
    return [index for index in range(1, len(parts), 2) if _VALUE.search(parts[index])]


def _without_remark(text: str) -> str:
    """Removes a closing remark in brackets, unless it may offer another candidate.

    A remark may restate the value, as in "3/4 (75%)", or count other things than the value does,
    as in "3 bolts (2 blue and 1 white)".
    """
    found = _BRACKETED_END.search(text)
    if not found or HEDGE.search(found[1]):
        return text
    head, remark = text[: found.start()], found[1]
    own, others = _nouns_of_values(head), _nouns_of_values(remark)
    if not own or not others or (own[-1] and own[-1] in others):
        return text
    restates = len(others) == 1 and _RESTATEMENT.fullmatch(remark)
    return head if restates or (own[-1] and all(others)) else text


def _nouns_of_values(text: str) -> list[frozenset[str]]:
    parts = split_prose(text)
    return [nouns_in(words_in(parts[index + 1])) for index in _value_indices(parts)]


def _offers_alternative(prose: str) -> bool:
    """Tells whether the prose between two values makes them a range, or two candidates."""
    return bool(_RANGE.fullmatch(prose) or HEDGE.search(prose.rpartition(".")[2]))


def _changes_value(before: str, after: str, is_marked: bool) -> bool:
    # In a sentence, a bound such as "She needs at least 12 boxes" usually repeats the question.
    is_bound = is_marked and _BOUND.search(before)
    return bool(is_bound or _CHANGES_NEXT.search(before) or _CHANGES_PREVIOUS.match(after))


def _with_words(expression: str, before: str, after: str, is_marked: bool) -> MathValue:
    """Returns the value of an expression, given the prose before and after it."""
    words = words_in(after)
    scales = list(takewhile(bool, (_SCALES.get(word.removesuffix("s"), 0) for word in words)))
    words, units = words[len(scales) :], units_in(words)
    if in_base := _IN_BASE.fullmatch(expression):  # math-verify would ignore the base
        expression, units = in_base[1], units | {f"base {in_base[2]}"}
    for scale in scales:
        expression = f"({expression}) \\times {scale}"
    name = before.split()[-1] if before.strip() else ""
    if month := _MONTH.fullmatch(name) or _MONTH.match(after.lstrip().removeprefix("of ")):
        return MathValue(expression, units, month[0])
    if not is_marked:
        return MathValue(expression, units)
    is_name = name.isalpha() and name.istitle() and len(name) > 1
    return MathValue(expression, units, name if is_name else "", nouns_in(words))


def _trimmed(formula: str) -> str:
    """Removes what a sentence leaves around a formula, such as a bracket that opens a remark."""
    formula = " ".join(formula.replace(PROSE_MARK, " ").split())
    formula = formula.lstrip(" ,\"'=").removeprefix("\\approx").strip().rstrip(" ,.(\"'")
    return formula.rstrip(")") if "(" not in formula and "[" not in formula else formula
