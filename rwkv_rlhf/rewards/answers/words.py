"""Tells words from products of variables, and reads the units that words name."""

import re

from rwkv_rlhf.rewards.answers.notation import PROSE_MARK

_UNITS = {
    "%": "% percent",
    "degree": "° degree deg",
    "radian": "radian rad",
    "nm": "nm nanometer nanometre",
    "um": "um micrometer micrometre micron",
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
    "n": "n newton",
    "j": "j joule",
    "w": "w watt",
    "v": "v volt",
    "hz": "hz hertz",
    "dollar": "dollar usd",
    **{name: name for name in ("day", "week", "month", "year", "cent", "ton", "am", "pm")},
    "^2": "^2 ^{2} square squared sq",
    "^3": "^3 ^{3} cubic cubed",
}
_UNIT_OF = {
    word + s: unit for unit, words in _UNITS.items() for word in words.split() for s in ("s", "")
}
_LINKING_WORD = re.compile(
    r"a[nst]?|and|are|b[ey]|but|do|each|every|for|go|he|i[fnst]?|m[ey]|no|o[fnr]|per|so|the|to"
    r"|u[ps]|was|we|with",
    re.IGNORECASE,
)
# These units are never a product of variables, so they may even touch a number, as in "7cm".
_SURE_UNIT = re.compile(r"[mck]m|kg|mL|ft|lbs?|oz|[mk]ph|hrs?|pm|sq")
_UNIT_AFTER_NUMBER = re.compile(r"[mgshlALNJKVWCF]|m[glis]|nm|yds?|am|in|(?=.*[A-Z]).{2,}")

_TOKEN = re.compile(
    r"(?P<sign>[\u3400-\u9fff]+|[%°][CF]?|[.:;?](?=[\s~]|\Z)|[。\uff0c\uff1a])"
    r"|(?<![\\A-Za-z])(?P<letters>[A-Za-z]++(?:['\u2019][a-z]{1,2}\b|-[a-z]{4,}+|-old\b)*)"
    r"(?P<tail>(?: ?\^(?:\{-?\d\}|-?\d)| ?/ ?~[A-Za-z]++|/[A-Za-z]++)*)"  # as in m/s^2
)
_CONTEXT = 16  # how many characters on each side decide whether letters are a word
_STARTS_APART = re.compile(r"""(?:\A|[ ("'“,:\u3000-\u9fff])\Z""")
_MAKES_IDENTIFIER = re.compile(r"[(_\d{]|\.[A-Za-z]")
_ENDS_IN_NUMBER = re.compile(r"(?:(?<![\^_])\d|10\^\{-?\d+\}) \Z")
_ENDS_IN_SYMBOL = re.compile(r"(?:\}|\\[A-Za-z]+\d*|[\^_]\w) \Z")
_ENDS_IN_OPERATOR = re.compile(r"[-+*/] ?\(?\Z")
_STARTS_WITH_OPERATOR = re.compile(r" ?[*/^]|[-+]| [-+] ")  # but not the sign in "is -5"
_WORD = re.compile(r"[a-z]+|[%°]|\^\{?\d\}?|千[克米瓦]|[\u3400-\u9fff]")


def split_prose(text: str) -> list[str]:
    """Splits the output of `normalize_notation` into prose and formulas, in turn.

    The first and last items are prose, and may be empty. So formulas have the odd indices.
    """
    parts, end = [""], 0
    for token in _TOKEN.finditer(text):
        if token["sign"] or _is_word(token):
            _append(parts, text[end : token.start()], token[0])
            end = token.end()
    _append(parts, text[end:], "")
    return [part.replace(PROSE_MARK, " ") for part in parts]


def words_in(prose: str) -> list[str]:
    """Returns the words and unit signs before the first punctuation mark, in lower case."""
    return _WORD.findall(re.split(r"[.,:;?]", prose.lower())[0])


def units_in(words: list[str]) -> frozenset[str]:
    """Returns the units of measurement that an answer's words name, in a canonical spelling."""
    return frozenset(filter(None, map(_UNIT_OF.get, words)))


def nouns_in(words: list[str]) -> frozenset[str]:
    """Returns the words before the first linking word such as "in", without a plural s."""
    nouns = set()
    for word in words:
        if _LINKING_WORD.fullmatch(word):
            break
        nouns.add(_UNIT_OF.get(word, word.removesuffix("s")))
    return frozenset(nouns)


def _append(parts: list[str], gap: str, word: str) -> None:
    """Adds a word to the last prose, or starts new prose if a formula stands before the word."""
    if gap.strip(" ," + PROSE_MARK):
        parts += [gap, word]
    else:
        parts[-1] += gap + word


def _is_word(token: re.Match[str]) -> bool:
    """Tells whether letters are a word. If in doubt they are variables, which must then match."""
    letters = token["letters"]
    before = token.string[max(token.start() - _CONTEXT, 0) : token.start()]
    after = token.string[token.end() : token.end() + _CONTEXT]
    if before.endswith(PROSE_MARK):
        return True
    if _MAKES_IDENTIFIER.match(after):  # as in floor(2), x_1 or np.pi
        return False
    # Four letters or more are rarely a product. Fewer need evidence that they are a word.
    if len(letters) > 3 and _STARTS_APART.search(before):
        return not (before.rstrip().endswith(("+", "*", "/")) or after.lstrip()[:1] in ("+", "*"))
    if _ENDS_IN_OPERATOR.search(before) or _STARTS_WITH_OPERATOR.match(after):
        return False
    if _SURE_UNIT.fullmatch(letters) and (before.endswith(" ") or before[-1:].isdigit()):
        return True
    if not _STARTS_APART.search(before):
        return False
    if _ENDS_IN_NUMBER.search(before) and _UNIT_AFTER_NUMBER.fullmatch(letters):
        return not after.lstrip().startswith(("=", "\\"))
    if len(letters) == 1:
        return letters in "aAI" and bool(re.match(r"[ ~]+(?:[A-Za-z]{2}|\d)", after))
    is_last = not after.strip(" .")
    if _LINKING_WORD.fullmatch(letters):  # the "at" that ends "\frac{1}{2} at" links nothing
        return not token["tail"] and not (is_last and re.search(r"[\d}] \Z", before))
    if _ENDS_IN_SYMBOL.search(before):
        return False
    return letters.istitle() or (len(letters) == 3 and bool(re.search("[aeiou]|[^xz]y", letters)))
