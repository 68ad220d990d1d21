"""Reads what `rwkv-rlhf data --json` prints."""

import re
import shlex


def words(text):
    return text if isinstance(text, str) else "|".join(turn["content"] for turn in text)


def orders(records):
    """As `prompt: best > next = its equal`."""
    lines = []
    for record in records:
        ranks, line = record.get("ranks", range(99)), f"{words(record['prompt'])}:"
        for index, response in enumerate(record["responses"]):
            sign = " =" if ranks[index] == ranks[index - 1] else " >"
            line += f"{sign if index else ''} {words(response)}"
        lines.append(line)
    return lines


def learned(records):
    pieces = [piece for record in records for piece in record["trained"]]
    return [piece.removesuffix("User:").strip() for piece in pieces]


def pasted(message):
    return shlex.split(re.search(r"--data\.(columns|labels) '[^']+'|--data\.\w+ \w+", message)[0])
