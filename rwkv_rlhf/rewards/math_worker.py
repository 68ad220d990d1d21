"""A process that checks maths answers: a JSON line in, and a verdict out.

It is run by its path, so that it imports neither torch nor the user's script.
"""

import json
import logging
import signal
import sys

from math_verify import parse, verify


def check(answers: list[str], reply: str) -> str:
    """right, wrong, or "no answer" if none of the answers can be parsed."""
    golds = [
        parse(x if "$" in x[1:] else f"${x.lstrip('$')}$", parsing_timeout=None) for x in answers
    ]
    if not any(golds):
        return "no answer"
    found = parse(reply, parsing_timeout=None)
    return "right" if any(verify(gold, found, timeout_seconds=None) for gold in golds) else "wrong"


if __name__ == "__main__":
    logging.disable()
    verdicts, sys.stdout = sys.stdout, sys.stderr
    check(["\\frac{1}{2}"], "1")  # the parsers' start-up is not charged to a reply
    for line in sys.stdin:
        # With no handler, the signal ends this process, even within a power tower's C code.
        signal.setitimer(signal.ITIMER_VIRTUAL, float(sys.argv[1]))
        verdict = check(*json.loads(line))
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        print(verdict, file=verdicts, flush=True)
