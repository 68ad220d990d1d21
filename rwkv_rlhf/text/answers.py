"""The final answer in a reply."""

import re

from rwkv_rlhf.text.reasoning import split_reasoning

_TAGGED = re.compile(
    r"<answer>((?:(?!<answer>).)*?)</answer>|^####(.*?)$", re.DOTALL | re.MULTILINE
)
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:[./]\d+)?")


def final_answer(reply: str) -> str:
    """What follows any reasoning; and of that, the last `\\boxed{}`, `<answer>` or `####` line."""
    answer = split_reasoning(reply)[1]
    _, found, rest = answer.rpartition("\\boxed{")
    depth = 1
    for end, character in enumerate(rest if found else ""):
        if not (depth := depth + (character == "{") - (character == "}")):
            return rest[:end].strip()
    tagged = _TAGGED.findall(answer)
    return "".join(tagged[-1]).strip() if tagged else answer.strip()


def normalize_answer(answer: str) -> str:
    """Without case, repeated spaces or a closing full stop."""
    return " ".join(answer.casefold().split()).removesuffix(".")


def vote_of(reply: str) -> str:
    """For a majority: its marked answer, or else its last number, or else all that it says."""
    answer = final_answer(reply)
    is_marked = answer != split_reasoning(reply)[1].strip()
    numbers = [] if is_marked else _NUMBER.findall(answer)
    vote = normalize_answer(numbers[-1] if numbers else answer)
    return vote.replace(",", "") if _NUMBER.fullmatch(vote) else vote
