"""Reads the value that an answer states: an expression in LaTeX, and any unit after it."""

import re
from typing import NamedTuple

from rwkv_rlhf.rewards.answers.final_answer import Answer, final_answer, normalize_answer

_MAX_CHARACTERS = 2000  # only so many are read, from the end of an answer
_UNITS = {
    "%": "% percent",
    "degree": "° degree deg",
    "radian": "radian rad",
    "mm": "mm millimeter millimetre",
    "cm": "cm centimeter centimetre",
    "m": "m meter metre",
    "km": "km kilometer kilometre",
    "inch": "inch inches",
    "ft": "ft foot feet",
    "yard": "yard yd",
    "mile": "mile mi",
    "mg": "mg milligram",
    "g": "g gram",
    "kg": "kg kilogram",
    "lb": "lb pound",
    "oz": "oz ounce",
    "ml": "ml milliliter millilitre",
    "l": "l liter litre",
    "s": "s sec second",
    "min": "min minute",
    "h": "h hr hour",
    **{name: name for name in ("day", "week", "month", "year", "dollar", "cent")},
    "^2": "^2 ^{2} square squared sq",
    "^3": "^3 ^{3} cubic cubed",
}
_UNIT_OF = {
    word + s: unit for unit, words in _UNITS.items() for word in words.split() for s in ("s", "")
}
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_FUNCTIONS = "sqrt|pi|sin|cos|tan|cot|csc|log|ln|exp"
# In turn: what only changes how a value looks, and what LaTeX spells differently.
_REWRITES = [
    (r"\\(?:text[a-z]*|mbox|mathrm|mathbf)\s*\{([^{}]*)\}", r"~\1 "),
    (r"(?<=\d)(?:,\\!\s*|\{,\}|\\,)(?=\d{3})", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad\b", "~"),
    (r"(?<=[\w)])\*\*(?=[-\d(])", "^"),
    (r"\\?\$|(?<!\\)\\[()\[\]!]|\\displaystyle|\*\*|[€£¥`]", " "),
    (r"\^\s*\{?\s*\\circ\s*\}?|\\degree\b", "°"),
    (r"\\%", "%"),
    ("[\u2212\u2013]|\\b(?:negative|minus) +(?=[\\d\\\\])", "-"),
    ("\u00d7|(?<=\\d) ?[xX] ?(?=10\\^)", r" \\times "),
    ("²", "^2"),
    ("³", "^3"),
    ("∞", r"\\infty "),
    ("π", r"\\pi "),
    (r"(?:√|(?<![\\a-z])sqrt)\s*(?:\(([^()]*)\)|([\d.]+|[a-z]))", r"\\sqrt{\1\2}"),
    (rf"(?<![\\A-Za-z])({_FUNCTIONS})(?![A-Za-z])", r"\\\1 "),
    (r"(?<=\d)[eE]\+?(-?\d+)\b", r" \\times 10^{\1}"),
    (r"(?<=\b10)\^(-?\d+)|(?<=\d)\^\((-?\d+)\)|(?<=\d)\^(-?\d+)", r"^{\1\2\3}"),
]
_REWRITE_PATTERNS = [(re.compile(pattern), replacement) for pattern, replacement in _REWRITES]
_SHORT_UNIT = r"(?:[mck]m|[mk]g|m[lL]|ft|lbs?|oz|mph)\b"
# A word has a vowel and no operator beside it, or it would be a product of variables.
_WORD = (
    r"(?<![\\\w{^_/*+])(?<![+*/] )(?=[A-Za-z']*[aeiouAEIOU]|(?:by|my|hrs?|sq)\b)"
    r"[A-Za-z][A-Za-z']++(?! ?[+*]|[_^\d])"
    rf"|(?<=[\d ~}}]){_SHORT_UNIT}"
    r"|(?:(?<=\d )|(?<=~))(?:[mgshlLNJKVWCF]|inches|feet|meters)\b(?!\s*[-+*=\\])"
    r"|(?<![\w\\])[aAI](?= [a-z]{2})|[\u3400-\u9fff]+|[%°][CF]?"
)
_UNIT_TAIL = r"(?: ?\^\{?-?\d\}?|/[A-Za-z]+)*"
_PROSE = rf"(?:(?:{_WORD}){_UNIT_TAIL}|[.:;?](?=\s|\Z)|[。\uff0c\uff1a])"
_SEPARATOR = re.compile(rf"((?:{_PROSE}[ ~,]*+)++)")
_JOINS = re.compile(r"\b(?:or|and)[ ~]*\Z")
# Beside a number, these words make the answer some other value.
_BEFORE = re.compile(
    r"(?:\b(?:not|than|least|most|except|root|half|twice|times|plus|over)|n't)\b(?: of)?\W*\Z"
)
_AFTER = re.compile(r"(?:squared|cubed|factorial|halves|thirds?|fourths?|fifths?|tenths?|or)\b")
_THOUSANDS = re.compile(r"(?<![\d.,(\[{])\d{1,3}(?:,\d{3})+(?![\d,]*[)\]])(?!\d)")


class MathValue(NamedTuple):
    """What an answer states."""

    expression: str
    units: frozenset[str] = frozenset()  # only those that we know, under one name each
    name: str = ""  # a capitalised word that stands right before it, as in July 4

    @property
    def is_words(self) -> bool:
        """Tells whether it must be compared as text. As a product, `melon` would equal `lemon`."""
        if re.fullmatch(r"\d{4}-\d\d-\d\d", self.expression):  # a date is no difference
            return True
        letters = re.sub(r"[\s,.'()]|(?<=\w\w)-(?=\w)", "", self.expression)
        return letters.isalpha() and len(letters) > 1 and not set(letters) <= set("xyz")

    def conflicts_with(self, other: "MathValue") -> bool:
        """Tells whether both have units, or both a name, and these differ."""
        pairs = ((self.units, other.units), (self.name, other.name))
        return any(own and theirs and own != theirs for own, theirs in pairs)

    @property
    def spelling(self) -> str:
        """Returns the same text for values that are written alike."""
        text = re.sub(r"\s|\A\((?=\w+\)\Z)|(?<=[a-z])\)\Z", "", normalize_answer(self.expression))
        return text.rstrip("0").rstrip(".") if re.fullmatch(r"-?\d+\.\d+", text) else text


def math_value(answer: Answer) -> MathValue:
    """Returns the one value in a marked answer, or the last in an unmarked one.

    An answer with no such value is returned whole, and so matches only the same words.
    """
    text = answer.text[-_MAX_CHARACTERS:]
    if not answer.is_marked:
        text = re.sub(r"!(?=\s*\Z| [A-Z])|\n", ". ", text)
    for pattern, replacement in _REWRITE_PATTERNS:
        text = pattern.sub(replacement, text)
    text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)
    parts = ["", *_SEPARATOR.split(text), ""]  # words and formulas in turn
    at = [index for index in range(1, len(parts), 2) if re.search(r"\d|\\[a-z]", parts[index])]
    whole = MathValue(_trimmed(text))
    if not at:
        return whole
    listed = [at.pop()]
    while at and at[-1] == listed[0] - 2 and _JOINS.search(parts[listed[0] - 1]):
        listed.insert(0, at.pop())
    before, after = parts[listed[0] - 1].lower(), parts[listed[-1] + 1].lower()
    if (at and answer.is_marked) or _BEFORE.search(before) or _AFTER.match(after):
        return whole
    expression = ", ".join(_trimmed(parts[index]) for index in listed)
    words = re.findall(r"[a-z]+|[%°]|\^\{?\d\}?", re.split(r"[.,:;?]", after)[0])
    if words and words[0] in _SCALES:
        expression = f"({expression}) \\times 10^{{{_SCALES[words[0]]}}}"
    name = re.search(r"\b[A-Z][a-z]+(?= *\Z)", parts[listed[0] - 1]) if answer.is_marked else None
    units = frozenset(filter(None, map(_UNIT_OF.get, words)))
    return MathValue(expression, units, name[0] if name else "")


def vote_of(reply: str) -> str:
    """Returns the same text for replies that give the same answer, for a majority vote."""
    return math_value(final_answer(reply)).spelling


def _trimmed(formula: str) -> str:
    """Removes what a sentence leaves around a formula, such as a bracket that opens a remark."""
    formula = " ".join(formula.replace("~", " ").split()).lstrip(" ,\"'").rstrip(" ,.(\"'")
    return formula.rstrip(")") if "(" not in formula and "[" not in formula else formula
