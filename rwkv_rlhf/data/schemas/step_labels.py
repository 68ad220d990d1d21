"""Reads solutions whose steps are each labelled good or bad."""

from collections.abc import Mapping, Sequence
from typing import Any

from rwkv_rlhf.errors import UserError

Steps = list[tuple[str, bool]]


def marked_steps(text: str, labelled: str, marker: str) -> Steps:
    """Returns the steps of a Math-Shepherd solution, each with whether it is good.

    `labelled` is `text` with + or - in place of the `marker` after each step.
    """
    steps, end = [], 0
    for step in map(str.strip, text[max(text.find("Step 1:"), 0) :].split(marker)[:-1]):
        start = labelled.find(step, end)
        end = start + len(step)
        if start < 0 or (sign := labelled[end:].lstrip()[:1]) not in ("+", "-"):
            raise UserError(f"its label has no + or - after the step {step!r:.40}")
        steps.append((step, sign == "+"))
    return steps


def rated_step_paths(steps: Sequence[Mapping[str, Any]]) -> list[Steps]:
    """Converts a PRM800K row into solutions, each a list of (step text, whether it is correct).

    At each step, PRM800K rates several candidates, and a labeller continues from one. The result
    has the solution that the labeller followed, and one more for each other rated candidate, which
    ends at that candidate. A neutral rating of 0 counts as correct.
    """
    path, others = Steps(), list[Steps]()
    for step in steps:
        options, chosen = step["completions"] or [], step["chosen_completion"]
        others += [
            [*path, (option["text"], option["rating"] >= 0)]
            for index, option in enumerate(options)
            if index != chosen and option["rating"] is not None
        ]
        if chosen is not None:
            path.append((options[chosen]["text"], (options[chosen]["rating"] or 0) >= 0))
        elif written := step["human_completion"]:
            path.append((written["text"] if isinstance(written, Mapping) else written, True))
        else:  # the solution ends at an error, and the branches there include the whole path
            break
    return others if any(other[:-1] == path for other in others) else [path, *others]
