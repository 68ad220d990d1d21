"""Rewrites the many ways to write maths, in plain text, Unicode or LaTeX, into one LaTeX form."""

import re
import unicodedata
from collections.abc import Callable

PROSE_MARK = "~"  # put before letters that are known to be a word, and not variables

_NAMES = "sqrt|pi|(?:arc)?(?:sin|cos|tan)|sinh|cosh|tanh|cot|csc|log|ln|exp|alpha|beta|theta|lambda"
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
_RADICAND = r" ?(?:\(([^()]*+)\)|([\d.]+|[a-z]))"
_NUMBER_START = r"(?<![\w.^])(?<!frac )"  # not a subscript, an exponent, or the 1 in `\frac 1 2`


def _prose(found: re.Match[str]) -> str:
    return PROSE_MARK + found[1].strip().replace(" ", PROSE_MARK) + " "


def _fraction(found: re.Match[str]) -> str:
    numerator, denominator = unicodedata.normalize("NFKD", found[0]).split("\u2044")
    return f"\\frac{{{numerator}}}{{{denominator}}}"


def _repeating_decimal(found: re.Match[str]) -> str:
    whole, fixed, repeated = found.groups()
    numerator = int(whole + fixed + repeated) - int("0" + whole + fixed)
    return f"\\frac{{{numerator}}}{{{'9' * len(repeated)}{'0' * len(fixed)}}}"


# These are applied in order.
_REWRITES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # Spacing, fonts and decoration.
    (r"(?<=\d)(?:,\\!\s*+|\{,\}|\\,)(?=\d{3})", ""),
    (r"(?:(?<!\\)\\[,;: ]|\\q?quad\b|[~\s])+", " "),
    (r"(?i)(?<![a-z])([ap])\.m\b\.?", r" \1m"),
    (r"\\mathbf ?\{([^{}]*+)\}", r" \1 "),
    (r"\\(?:text|mathrm) ?\{ ?([deixyz])\}", r" \1 "),  # upright, but not units
    (r"(?:(?<=_)|(?<=_\{))\\(?:text|mathrm) ?(\{[^{}]*+\})", r"\1"),
    (r"\\(?:text[a-z]*+|mbox|mathrm) ?\{([^{}]*+)\}", _prose),
    (r"(?:(?<=[^ $\\])\$|\\\)) (?=[A-Za-z]{2})", PROSE_MARK),  # the end of inline maths
    (r"(?<=[\w)])\*\*(?=[-\d(])", "^"),
    (r"\*\*|[`✅✓✔\ufe0f\U0001f300-\U0001faff]", " "),
    # Units that are not written in letters, and ordinals.
    (r"\^ ?\{? ?\\circ ?\}?|\\degree\b", "°"),
    (r"\\%", "%"),
    (r"(?:\\mu ?~|[\u00b5\u03bc])(?=[A-Za-z])", "~u"),
    (r"(?<=\d) ?(?:\\Omega\b|[\u03a9\u2126])", "~ohm"),
    (r"(?:(?<=1)st|(?<=2)nd|(?<=3)rd|(?<=\d)th)\b", ""),
    # Symbols and functions.
    ("[\u2212\u2013]|\\b(?:negative|minus)[ ~]++(?=[\\d\\\\$])", "-"),
    ("\u00d7|(?<=\\d) ?[xX] ?(?=10[\\^⁰¹²³⁴-⁹⁻])|(?<=\\d) x (?=[\\d.$])", r" \\times "),
    ("[⁰¹²³⁴-⁹⁻⁺]+", lambda found: f"^{{{found[0].translate(_SUPERSCRIPTS)}}}"),
    (r"∞|(?<![\\\w])(?i:inf|infinity)\b", r"\\infty "),
    ("\u222a|(?<=[)\\]]) ?U ?(?=[(\\[])", r" \\cup "),
    ("π", r"\\pi "),
    ("≈", r"\\approx "),
    (rf"(?:√|(?<![\\a-z])sqrt){_RADICAND}", r"\\sqrt{\1\2}"),
    (rf"(?:∛|(?<![\\a-z])cbrt){_RADICAND}", r"\\sqrt[3]{\1\2}"),
    (rf"(?<![\\A-Za-z])(?:np\.|math\.)?({_NAMES})(?![A-Za-z])", r"\\\1 "),
    # Signs between a word and a number are not operators: "Total - 18", "12-year-old", "5/hour".
    (r"(?<![\\\w])([A-Za-z]{4,}+)(?<!equals) ++[-—] ", r"\1: "),
    (r"(?<=\d)-(?=[a-z]{4}|day)", " "),
    (r"(?<=[a-z]{3}):(?=\d)", ": "),
    (r"(?<=\d)/(?=[a-z]{4}|day|hr)", " per "),
    (r"\\?\$|(?<!\\)\\[()\[\]!]|\\displaystyle|[€£¥₹₩₽]", " "),
    (" {2,}", " "),
    # Numbers.
    (r"(?<![\d.,(\[{])\d{1,3}(?:,\d{3})+(?![\d)\]]|,\d)", lambda found: found[0].replace(",", "")),
    (rf"{_NUMBER_START}\d{{1,3}}(?: \d{{3}}(?![\d/]))+", lambda found: found[0].replace(" ", "")),
    (rf"{_NUMBER_START}(\d++) (\d++)/(\d++)", r"\1\\frac{\2}{\3}"),
    (rf"{_NUMBER_START}([\d.]*+(?<=\d)) (?=\d)", r"\1, "),  # "3 4" is a list, and not 12 or 7
    ("[¼-¾⅐-⅞]", _fraction),
    (r"(?<!\d)(\d*+)\.(\d*+)\\(?:overline|bar)\{(\d++)\}", _repeating_decimal),
    (r"(?<=\d)[eE]\+?(-?\d++)\b", r" \\times 10^{\1}"),
    (r"(?<=\d)\^(?:\((-?\d++)\)|(-?\d++))", r"^{\1\2}"),
]
_PATTERNS = [(re.compile(pattern), replacement) for pattern, replacement in _REWRITES]


def normalize_notation(text: str) -> str:
    """Returns the text with its maths in LaTeX, without delimiters, fonts or currency signs.

    Each word that was in `\\text{}` or a similar command is preceded by `PROSE_MARK`.
    """
    for pattern, replacement in _PATTERNS:
        text = pattern.sub(replacement, text)
    return text
