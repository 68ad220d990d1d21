"""Defines the schemas, each of which reads a row that has certain roles into records.

`SCHEMAS` lists them all.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Flag, auto
from itertools import combinations, product
from typing import Any, NamedTuple

from rwkv_rlhf.data.files.cells import normalize_name, parse_cell
from rwkv_rlhf.data.record import Record, sort_by_score
from rwkv_rlhf.data.schemas.columns import format_columns
from rwkv_rlhf.data.schemas.fields import Fields
from rwkv_rlhf.data.schemas.labels import is_tie, winner
from rwkv_rlhf.data.schemas.paths import search
from rwkv_rlhf.data.schemas.prompts import before_the_reply, read_prompt, read_response, with_system
from rwkv_rlhf.data.schemas.suggestions import columns_option
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.text import Message, Text
from rwkv_rlhf.text.message_formats import is_message
from rwkv_rlhf.text.messages import as_messages, content
from rwkv_rlhf.text.transcripts import as_conversation, split_conversations

MAX_RANKED = 2000  # responses in one ranking, whose pairs grow as the square of this
TOO_MANY_RANKED = f"over {MAX_RANKED:,} responses are ranked for one prompt; split them up"
_ITEM_TEXTS = ("response", "answer", "completion", "text", "content")
_ITEM_SCORES = ("score", "overallscore", "rating", "reward", "rank")


def _ranked(row: Fields, sides: Sequence[Text], scores: Sequence[float] | None = None) -> Record:
    """Builds a record from the row's prompt and the responses in `sides`.

    They are sorted by `scores` if those are given, and are otherwise taken to be best first.
    """
    prompt = read_prompt(row)
    if not all(isinstance(side, str) for side in sides):
        prompt, sides = split_conversations(prompt, sides)
        prompt = with_system(row, prompt)
    margin = row.number("margin") if row.get("margin") not in (None, "") else 0.0
    record = Record(prompt, tuple(sides), margin)
    return sort_by_score(record, scores) if scores else record


def _two(row: Fields, first: str, second: str, scores: Sequence[float] | None = None) -> Record:
    if first == "first" and "third" in row.names and not row.is_named("second"):
        raise UserError(
            "it has more than two columns of responses. Make them one list beside their scores; "
            "or name two: --data.columns '{first: NAME, second: NAME}'"
        )
    return _ranked(row, [read_response(row, first), read_response(row, second)], scores)


def _soft(row: Fields, first: str, second: str) -> Record:
    if not 0 <= (chance := row.number("probability")) <= 1:
        raise UserError(f"{row.names['probability']} must lie between 0 and 1, and is {chance:g}")
    record = _two(row, first, second, [chance, 1 - chance])
    return record if record.ranks else record._replace(probability=max(chance, 1 - chance))


def _check_chosen(row: Fields) -> None:
    sides = [row.get("first"), row.get("second")]
    if None not in sides and row.get("chosen") not in sides and not row.is_named("chosen"):
        name = row.names["chosen"]
        raise UserError(
            f"{name} is neither {row.names['first']} nor {row.names['second']}. If it says which "
            f"won: --data.columns '{{label: {name}}}'. If it is the reply: '{{chosen: {name}}}'"
        )


def _chosen_alone(row: Fields) -> list[Record]:
    _check_chosen(row)
    return [_ranked(row, [side]) for side in _alternatives(row, "chosen")]


def _alternatives(row: Fields, role: str) -> list[Text]:
    """Returns the responses in a role's cell.

    A list of texts or of conversations is several responses. A list of messages is one response.
    """
    value = row.value(role)
    if _has_list_cells(row):
        value = parse_cell(value)
    if isinstance(value, list) and all(isinstance(item, str | list) for item in value):
        return [read_response(row, role, item) for item in value]
    return [read_response(row, role)]


def _has_list_cells(row: Fields) -> bool:
    """Tells whether a table's chosen and rejected cells both hold lists of texts.

    If only one does, the list may be the text of an answer.
    """
    cells = (row.peek("chosen"), row.peek("rejected")) if row.is_table else ("",)
    lists = (parse_cell(cell) if str(cell).startswith("[") else None for cell in cells)
    return all(isinstance(x, list) and x and all(isinstance(y, str) for y in x) for x in lists)


def _pair(row: Fields) -> Record | list[Record]:
    _check_chosen(row)
    if (
        isinstance(row.get("chosen"), list)
        or isinstance(row.get("rejected"), list)
        or _has_list_cells(row)
    ):
        chosen, rejected = _alternatives(row, "chosen"), _alternatives(row, "rejected")
        if len(chosen) * len(rejected) > MAX_RANKED:
            raise UserError(TOO_MANY_RANKED)
        scores = [0, 0] if is_tie(row) else None
        if row.get("probability") in (None, ""):
            return [_ranked(row, pair, scores) for pair in product(chosen, rejected)]
    if row.get("probability") not in (None, ""):
        return _soft(row, "chosen", "rejected")
    return _two(row, "chosen", "rejected", [0, 0] if is_tie(row) else None)


def _both_lists(row: Fields) -> Record:
    """Reads each chosen and each rejected response once, for scoring rather than for pairing."""
    chosen, rejected = _alternatives(row, "chosen"), _alternatives(row, "rejected")
    if len(chosen) == len(rejected) == 1:
        pair = _pair(row)
        return pair if isinstance(pair, Record) else pair[0]
    return _ranked(row, chosen + rejected)


def _against_the_conversation(row: Fields) -> Record:
    whole = as_messages(row.text("messages", read=as_conversation), "user")
    if whole[-1].role != "assistant":
        raise UserError(f"{row.names['messages']} must end with the reply that was preferred")
    turns = as_messages(read_response(row, "rejected"), "assistant")
    return _ranked(row, [whole, whole[:-1] + turns if turns[0].role == "assistant" else turns])


def _labelled(row: Fields) -> Record:
    scores = {"first": [1, 0], "second": [0, 1], "tie": [0, 0]}[winner(row)]
    return _two(row, "first", "second", scores)


def _two_scores(row: Fields) -> Record:
    return _two(row, "first", "second", [row.number("first_score"), row.number("second_score")])


def _scored(row: Fields) -> Record:
    sides, scores = row.items("responses"), row.items("scores")
    if len(sides) != len(scores) or None in (*sides, *scores):
        raise UserError(f"it has {len(sides)} responses, and not a score for each")
    numbers = [row.number("scores", score) for score in scores]
    return _ranked(row, [read_response(row, "responses", side) for side in sides], numbers)


def _compared_in_pairs(row: Fields) -> Record | list[Record]:
    """Returns a ranking by the number of wins if that gives each pair's winner, or else the pairs.

    The winners are listed for each pair in turn: 1 for the first, 2 for the second, 0 for a tie.
    """
    sides = [read_response(row, "responses", side) for side in row.items("responses")]
    wins, pairs = row.items("scores"), list(combinations(range(len(sides)), 2))
    winners = row.items("winners")
    if winners == [0 if wins[i] == wins[j] else 1 if wins[i] > wins[j] else 2 for i, j in pairs]:
        return _ranked(row, sides, wins)
    row.notes["rows whose preferences make no ranking, and are read as pairs"] = 1
    return [
        _ranked(row, [sides[i], sides[j]], [won == 1, won == 2])
        for (i, j), won in zip(pairs, winners, strict=True)
    ]


def _self_scored(row: Fields) -> Record:
    """Reads responses that are objects, each with its own score or rank. A lower rank is better."""
    sides, scores = [], []
    for item in row.items("responses"):
        cells = item if isinstance(item, dict) else {}
        held = {normalize_name(key): cell for key, cell in cells.items() if cell is not None}
        text, score = (
            next(filter(held.__contains__, names), "") for names in (_ITEM_TEXTS, _ITEM_SCORES)
        )
        name = row.names["responses"]
        if cells and not text:
            raise UserError(
                f"{name} holds objects with the keys {format_columns(cells)}. Give the paths of "
                f'their texts and scores: --data.columns \'{{responses: "{name}[].KEY", scores: '
                f'"{name}[].KEY"}}\''
            )
        if not score:
            path = (
                f"{name}[].{next(x for x in cells if normalize_name(x) == text)}" if text else name
            )
            raise UserError(
                f"{name} has no scores, so its order is unknown. If the best is first, say so: "
                f"{columns_option(row.options.columns | {'ranking': path})}"
            )
        sides.append(read_response(row, "responses", held[text]))
        scores.append(row.number("responses", held[score]) * (-1 if score == "rank" else 1))
    return _ranked(row, sides, scores)


def _ranking(row: Fields, role: str = "ranking") -> Record:
    if role == "ranking" and "responses" in row.names and not row.is_named(role):
        raise UserError(
            f"{row.names[role]} may give the order of {row.names['responses']}, or the rank of "
            "each. Give a list of scores in its place"
        )
    items: list[Any] = [[] if item is None else item for item in row.items(role)]
    return _ranked(row, [read_response(row, role, item) for item in items])


def _completion(row: Fields) -> Record:
    """Reads a prompt and its reply. A list of texts is a ranking, as in Alpaca's schema."""
    value = row.value("response")
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return _ranking(row, "response")
    response = read_response(row, "response")
    if (
        isinstance(response, str)
        and isinstance(row.peek("reasoning"), str)
        and row.peek("reasoning")
    ):
        response = (Message("assistant", response, content(row.text("reasoning"))),)
    return _ranked(row, [response])


def _conversation(row: Fields, role: str = "messages") -> Record:
    """Reads a conversation, whose response runs from the first trained turn to the last.

    Text with no roles is read as a document.
    """
    turns = row.text(role, read=as_conversation) if role == "messages" else read_response(row, role)
    if isinstance(turns, str):
        return Record("", (turns,), document=True)
    if role == "messages" and turns[-1].role != "assistant" and "response" in row.names:
        return _completion(row)
    if not (own := [number for number, turn in enumerate(turns) if turn.is_trained]):
        raise UserError("it has no assistant turn to train on, so there is nothing to learn")
    return Record(with_system(row, turns[: own[0]]), (turns[own[0] : own[-1] + 1],))


def _candidates(row: Fields) -> Record:
    """Reads responses to score. They keep the file's order unless they hold their own scores."""
    with suppress(UserError):
        return _self_scored(row)
    sides = []
    for item in row.items("responses"):
        is_object = isinstance(item, dict) and not is_message(item)
        held = next(filter(None, map(item.get, _ITEM_TEXTS)), item) if is_object else item
        sides.append(read_response(row, "responses", [] if held is None else held))
    return _ranked(row, sides)


def _generated(row: Fields) -> Record:
    """Reads all replies in a row from `generate`: the best first, and those with no score last."""
    texts = search("parse(responses)", row.row)
    if not (isinstance(texts, list) and texts):
        raise UserError("its responses must be a list of replies")
    order = sampled_order(row, len(texts))
    return _ranked(row, [read_response(row, "responses", texts[at]) for at in order])


def sampled_order(row: Fields, count: int) -> list[int]:
    """Returns the positions of the replies in a row from `generate`, sorted by their scores."""
    scores = search("parse(scores)", row.row)
    listed = enumerate(scores if isinstance(scores, list) else [])
    keys = {at: -score for at, score in listed if isinstance(score, int | float)}
    return sorted(range(count), key=lambda at: keys.get(at, math.inf))


def _steps(row: Fields) -> list[Record]:
    records = []
    for path in filter(None, row.value("steps")):
        if not all(label in (0, 1) for _, label in path):
            raise UserError("the label of a step must be true or false")
        steps = tuple((content(row.text("steps", text or "")), bool(label)) for text, label in path)
        solution = "\n".join(text for text, _ in steps)
        records.append(Record(read_prompt(row), (solution,), steps=steps))
    if not records:
        raise UserError("it has no step with a label")
    return records


class Content(Flag):
    """The kinds of data that a schema's rows can be used as."""

    PAIRS = auto()  # responses, and the winner of each pair; the wins may form a cycle
    COMPARISON = auto()  # responses, and which is better
    REPLY = auto()  # one response to imitate
    REPLY_OR_RANKING = auto()  # one reply, or a ranking if the cell is a list of texts
    PROMPT = auto()
    CANDIDATES = auto()  # responses to score, which need no label
    GENERATED = auto()  # the output of `generate`, which is recognised by its layout
    STEPS = auto()  # a response whose steps are each good or bad


class Schema(NamedTuple):
    """A set of column roles, and the function that reads a row with those roles into records."""

    content: Content
    roles: str  # the roles that a row must have, separated by spaces
    read: Callable[[Fields], Record | list[Record]]


RATED = "a response and its score"  # rows that share a prompt are joined into a ranking
GENERATED = "generated replies"
# Among the schemas whose content a command can use, the first that fits a row is taken.
SCHEMAS = {
    "responses compared in pairs": Schema(
        Content.PAIRS, "responses scores winners", _compared_in_pairs
    ),
    "chosen and rejected": Schema(Content.COMPARISON, "chosen rejected", _pair),
    "a conversation and a rejected reply": Schema(
        Content.COMPARISON, "messages rejected", _against_the_conversation
    ),
    "two responses and a label": Schema(Content.COMPARISON, "first second label", _labelled),
    "two responses and a probability": Schema(
        Content.COMPARISON, "first second probability", lambda row: _soft(row, "first", "second")
    ),
    "two responses and their scores": Schema(
        Content.COMPARISON, "first second first_score second_score", _two_scores
    ),
    "responses and their scores": Schema(Content.COMPARISON, "responses scores", _scored),
    "a ranking": Schema(Content.COMPARISON, "ranking", _ranking),
    "scored responses": Schema(Content.COMPARISON, "responses", _self_scored),
    RATED: Schema(Content.COMPARISON, "response score", _completion),
    "chosen and rejected responses": Schema(Content.CANDIDATES, "chosen rejected", _both_lists),
    "candidates": Schema(Content.CANDIDATES, "responses", _candidates),
    "two candidates": Schema(
        Content.CANDIDATES, "first second", lambda row: _two(row, "first", "second")
    ),
    GENERATED: Schema(Content.GENERATED, "responses", _generated),
    "step labels": Schema(Content.STEPS, "steps", _steps),
    "the chosen response alone": Schema(Content.REPLY | Content.PROMPT, "chosen", _chosen_alone),
    "a conversation": Schema(Content.REPLY | Content.REPLY_OR_RANKING, "messages", _conversation),
    "a prompt and its output": Schema(
        Content.REPLY | Content.REPLY_OR_RANKING, "response", _completion
    ),
    "text": Schema(Content.REPLY, "text", lambda row: _conversation(row, "text")),
    **{
        f"a prompt, in {role}": Schema(
            Content.PROMPT, role, lambda row: Record(read_prompt(row), ())
        )
        for role in ("prompt", "instruction", "input", "messages")
    },
    "a prompt, in text": Schema(
        Content.PROMPT, "text", lambda row: Record(before_the_reply(read_response(row, "text")), ())
    ),
    "a prompt, in two conversations": Schema(
        Content.PROMPT, "first second", lambda row: _two(row, "first", "second")
    ),
}


def schemas_with(*contents: Content) -> list[str]:
    """Returns the names of the schemas that have any of the `contents`, ordered by content."""
    names = (name for content in contents for name in SCHEMAS if content in SCHEMAS[name].content)
    return list(dict.fromkeys(names))
