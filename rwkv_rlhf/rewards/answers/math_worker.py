"""The worker process that compares maths answers with math-verify.

Each line of its input is a JSON list of [right answer, reply's answer] pairs, and it prints "right"
or "wrong" for each line. Its one argument is the limit of CPU seconds for a line. It is run by its
path, so that it imports neither torch nor the user's script.
"""

import json
import logging
import re
import signal
import sys
from decimal import Decimal
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

_DIGITS = 60  # the precision at which two irrational numbers are compared
_MIN_ROUNDED_DIGITS = 6  # how many digits a decimal needs to pass for a value such as 1/3
# math-verify's removal of units would turn 2m into 2, so `math_value` removes them instead.
_LATEX = LatexExtractionConfig(
    normalization_config=LatexNormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="last"
    )
)


def check(pairs: list[tuple[str, str]]) -> str:
    """Returns "right" if in any pair the right answer equals the reply's, and else "wrong"."""
    return "right" if any(_are_equal(*pair) for pair in pairs) else "wrong"


def _are_equal(gold_text: str, given_text: str) -> bool:
    gold, given = _parsed(gold_text), _parsed(given_text)
    if gold is None or given is None:
        return False
    if _rounds_to(gold, given_text) or _rounds_to(given, gold_text):
        return True
    return not _differ_as_numbers(gold, given) and bool(
        verify(
            gold,
            given,
            numeric_precision=_DIGITS,
            allow_set_relation_comp=True,
            timeout_seconds=None,
        )
    )


def _differ_as_numbers(gold: Any, given: Any) -> bool:
    """Tells whether two numbers provably differ. math-verify takes any tiny difference for 0."""
    if not all(isinstance(x, sympy.Expr) and x.is_number for x in (gold, given)):
        return False
    try:
        difference = (gold - given).evalf(_DIGITS, strict=True)
    except Exception:  # SymPy raises if every digit cancels, and on much that it cannot evaluate
        return False
    return bool(difference.is_finite) and difference.is_zero is False


def _parsed(text: str) -> Any:
    """Parses LaTeX into SymPy, or returns None.

    Decimals become exact fractions, since math-verify would round them to six places.
    """

    def as_fraction(decimal: re.Match[str]) -> str:
        whole, places = decimal.groups()
        return f"(\\frac{{{int(whole + places)}}}{{1{'0' * len(places)}}})"

    exact = re.sub(r"(?<![\d.])(\d*)\.(\d+)", as_fraction, text)
    found = parse(
        f"\\boxed{{{exact}}}", [_LATEX], "no_fallback", "first_match", parsing_timeout=None
    )
    return found[0] if found else None


def _rounds_to(value: Any, text: str) -> bool:
    """Tells whether the text is a long rounded decimal of a value with no finite one, like 1/3."""
    if not (re.fullmatch(r"-?\d*\.\d+", text) and getattr(value, "is_number", False)):
        return False
    _, digits, exponent = Decimal(text).as_tuple()
    value = value.doit()
    is_decimal = value.is_Rational and (value * 10**_DIGITS).is_Integer
    if len(digits) < _MIN_ROUNDED_DIGITS or is_decimal or not value.is_real:
        return False
    return bool(abs(value - sympy.Rational(text)) < sympy.Rational(10) ** int(exponent))


if __name__ == "__main__":
    logging.disable()
    verdicts, sys.stdout = sys.stdout, sys.stderr
    check([("\\frac{1}{2}", "1")])  # the parsers' start-up is not charged to a reply
    for line in sys.stdin:
        # With no handler, the signal ends this process, even within a power tower's C code.
        signal.setitimer(signal.ITIMER_VIRTUAL, float(sys.argv[1]))
        verdict = check(json.loads(line))
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        print(verdict, file=verdicts, flush=True)
