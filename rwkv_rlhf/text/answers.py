"""The final answer in a reply."""

import re

from rwkv_rlhf.text.reasoning import split_reasoning

# On any line but the last, #### is a Markdown heading.
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>|(?<![^\n])####([^\n]*)\Z", re.DOTALL)
_NUMBER = r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:[./]\d+)?"
_AMOUNT = re.compile(rf"[\\$]*({_NUMBER})(?:[\\%$]+| [a-z ]+)?")


def marked_answer(reply: str) -> str | None:
    """After any reasoning: the last `\\boxed{}`, or else `<answer>` or closing `####` line."""
    answer = split_reasoning(reply)[1].strip()
    _, found, rest = answer.rpartition("\\boxed{")
    depth = 1
    for end, character in enumerate(rest if found else ""):
        if not (depth := depth + (character == "{") - (character == "}")):
            return rest[:end].strip()
    tagged = _TAGGED.findall(answer)
    return "".join(tagged[-1]).strip() if tagged else None


def final_answer(reply: str) -> str:
    """The marked one, or else all that follows any reasoning."""
    marked = marked_answer(reply)
    return split_reasoning(reply)[1].strip() if marked is None else marked


def normalize_answer(answer: str) -> str:
    """Without case, repeated spaces or a closing full stop."""
    return " ".join(answer.casefold().split()).removesuffix(".")


def vote_of(reply: str) -> str:
    """For a majority: its marked answer, or else its last number, or else all that it says."""
    answer = final_answer(reply)
    numbers = re.findall(_NUMBER, answer) if marked_answer(reply) is None else []
    vote = normalize_answer(numbers[-1] if numbers else answer)
    if not (amount := _AMOUNT.fullmatch(vote)):
        return vote
    number = amount[1].replace(",", "")
    return number.rstrip("0").rstrip(".") if "." in number else number
