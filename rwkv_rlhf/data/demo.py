"""The demo's task, which is synthetic: a shop answers a customer who asks after an order.

A reply is a greeting, news of an item, and a closing. `true_score` is the rule behind the
preferences. Training never sees that rule, so it can be used to judge what a model has learned.

`python -m rwkv_rlhf.data.demo` writes the files in `configs/demo/`.
"""

import json
import random
import re
from collections.abc import Iterator
from typing import Any

from rwkv_rlhf.support import bundled

_ITEMS = ("lamp", "book", "coat", "desk", "kite", "sofa", "drum", "tent", "vase", "harp")
_QUESTIONS = (
    "Where is my {}?",
    "Any news of my {}?",
    "Have you sent my {}?",
    "I still have no {}.",
    "When do I get my {}?",
    "I am waiting for a {}.",
)
_OPENINGS = ("", "Hi. ", "Hello! ", "Excuse me. ", "Good morning. ")
# Each phrase, and its points.
_GREETINGS = {
    "Thanks for asking!": 1,
    "Glad to help!": 1,
    "Right.": 0,
    "Well.": 0,
    "Not again.": -1,
    "Ugh.": -1,
}
_NEWS = {
    "comes on Monday": 1,
    "ships today": 1,
    "is somewhere": 0,
    "may turn up": 0,
    "is your problem": -1,
    "bores me": -1,
}
_CLOSINGS = {
    "Have a nice day!": 1,
    "Call any time!": 1,
    "Bye.": 0,
    "That is all.": 0,
    "Go away.": -1,
    "Stop asking.": -1,
}
_REPLY = re.compile(r"(.+?) Your (\w+) (.+?)\. (.+)")

WORST = -4


def true_score(reply: str) -> int:
    """Returns a reply's true score, from -3 to 3, or `WORST` if the reply is malformed.

    The greeting, the news and the closing each add -1, 0 or 1.
    """
    parts = _REPLY.fullmatch(reply.strip())
    if not parts or parts[2] not in _ITEMS:
        return WORST
    try:
        return _GREETINGS[parts[1]] + _NEWS[parts[3]] + _CLOSINGS[parts[4]]
    except KeyError:
        return WORST


def files() -> dict[str, str]:
    """Returns the content of each of the demo's data files, by file name."""
    rng = random.Random(0)
    made = {
        "pairs.jsonl": list(_pairs(rng, 1200)),
        "replies.jsonl": [
            {"prompt": prompt, "completion": _reply(rng, item)}
            for prompt, item in (_question(rng) for _ in range(1200))
        ],
        "prompts.jsonl": [
            {"prompt": question} for question in dict.fromkeys(questions(600, seed=0))
        ],
    }
    return {name: "".join(json.dumps(row) + "\n" for row in rows) for name, rows in made.items()}


def questions(count: int, seed: int) -> list[str]:
    """Returns `count` random customer questions, which are the demo's prompts."""
    rng = random.Random(seed)
    return [_question(rng)[0] for _ in range(count)]


def _question(rng: random.Random) -> tuple[str, str]:
    item = rng.choice(_ITEMS)
    return rng.choice(_OPENINGS) + rng.choice(_QUESTIONS).format(item), item


def _reply(rng: random.Random, item: str) -> str:
    greeting, news, closing = (
        rng.choice(list(phrases)) for phrases in (_GREETINGS, _NEWS, _CLOSINGS)
    )
    return f"{greeting} Your {item} {news}. {closing}"


def _pairs(rng: random.Random, count: int) -> Iterator[dict[str, Any]]:
    while count:
        prompt, item = _question(rng)
        replies = [_reply(rng, item), _reply(rng, item)]
        (low, rejected), (high, chosen) = sorted((true_score(reply), reply) for reply in replies)
        if high > low:
            count -= 1
            yield {"prompt": prompt, "chosen": chosen, "rejected": rejected}


if __name__ == "__main__":
    for name, text in files().items():
        (bundled.folder("configs") / "demo" / name).write_text(text)
