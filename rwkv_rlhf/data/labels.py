"""What the value of a label means: which response won, or whether one reply is good."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from rwkv_rlhf.data.cells import normalize_name
from rwkv_rlhf.data.fields import Fields
from rwkv_rlhf.errors import UserError

_BOTH_BAD = ("tiebothbad", "bothbad", "bothworse", "neither", "neithergood")
_TIES = ("tie", "tied", "draw", "equal", "same", "both", "bothgood", "tiebothgood", *_BOTH_BAD)
_WINNERS = {
    **dict.fromkeys(("first", "a", "modela", "left"), "first"),
    **dict.fromkeys(("second", "b", "modelb", "right"), "second"),
    **dict.fromkeys(_TIES, "tie"),
}
_GOOD = """true 1 + y t good great up thumbsup thumbup upvote upvoted like liked positive pos
desirable desired accept accepted approve approved chosen preferred correct right helpful ok pass
passed safe excellent 👍 ✅ 好 是 赞"""
_BAD = """false 0 - n f bad poor down thumbsdown thumbdown downvote downvoted dislike disliked
negative neg undesirable undesired reject rejected disapprove disapproved incorrect wrong unhelpful
nothelpful notgood notok fail failed harmful unsafe terrible awful horrible 👎 ❌ 差 坏 否 踩"""
_LABEL_NAME = re.compile("(label|rating|feedback|thumbs?|vote|judge?ment|verdict)$")
_NEGATED_NAME = re.compile("(is)?(thumbs?down|bad|rejected|disliked?|downvoted?|undesirable)")
_RATING_NAME = re.compile("score|rating|reward|stars")
_THUMBS = dict.fromkeys(_GOOD.split(), "good") | dict.fromkeys(_BAD.split(), "bad")


def label_key(value: Any) -> str:
    """The same for each spelling of a label."""
    word = str(value).strip().strip(":").lower().replace(",", ".")
    word = {"yes": "true", "no": "false"}.get(word, word)  # as YAML reads them in data.labels
    if word.lstrip("+-")[:1].isdigit():
        return word.removeprefix("+").removesuffix(".0")
    return normalize_name(word) or word[:1]  # a sign, or an emoji without its skin tone


def winner(row: Fields) -> str:
    """first, second or tie. Raises UserError if the label does not say."""
    label = row.value("label")
    named = {normalize_name(row.names[side]): side for side in ("first", "second")}
    named = {name: side for name, side in named.items() if not name.isdigit()}
    found = (_WINNERS | named | _given_meanings(row)).get(label_key(label))
    if found not in ("first", "second", "tie"):
        example = (
            "{1: first, 2: second, 0: tie}" if label_key(label) == "2" else "{0: first, 1: second}"
        )
        raise UserError(
            f"{row.names['label']} is {label!r:.20}, which does not say whether "
            f"{row.names['first']} (first) or {row.names['second']} (second) won. Say what each "
            f"value means (first, second or tie), in this form: --data.labels '{example}'"
        )
    return str(found)


def is_tie(row: Fields) -> bool:
    """Of a chosen and a rejected response: by their scores, or by a label."""
    if row.names.keys().isdisjoint(("chosen_score", "label", "tie")):
        return False
    chosen, rejected = map(row.number_or_none, ("chosen_score", "rejected_score"))
    if chosen is not None and rejected is not None:
        if chosen < rejected:
            row.notes.add("whose rejected response has the higher score, and still loses")
        if chosen == rejected:
            return True
    for role in row.names.keys() & {"label", "tie"}:
        key = label_key(row.get(role))
        is_flag = "tie" in normalize_name(row.names[role]) and key in ("true", "1")
        if is_flag or (_WINNERS | _given_meanings(row)).get(key) == "tie":
            return True
        row.ignore(role)
    return False


def are_both_bad(row: Fields) -> bool:
    """Whether the label of a comparison says so."""
    return "label" in row.names and label_key(row.row.get(row.names["label"])) in _BOTH_BAD


def thumbs(row: Fields, is_target: bool = False) -> str | None:
    """good or bad, for a reply that is labelled by itself. None if no column says.

    As a target to learn, a label is never a class, and the user's scale replaces 1 and 0.
    """
    found = set()
    has_scale = is_target and any(map(_is_number, _given_meanings(row)))
    for column, value in _label_cells(row, is_target):
        key, name = label_key(value), normalize_name(column)
        is_number = not isinstance(value, bool) and _is_number(key)
        meaning = _given_meanings(row).get(key)
        is_rating = has_scale or column == row.names.get("score") or _RATING_NAME.search(name)
        if not meaning and _NEGATED_NAME.fullmatch(name):
            meaning = {"true": "bad", "1": "bad", "false": "good", "0": "good"}.get(key)
        elif not meaning and not (is_number and is_rating):  # there 0 is a rating
            meaning = "bad" if is_number and key.startswith("-") else _THUMBS.get(key)
        if meaning in ("good", "bad"):
            found.add(meaning)
            row.read.add(column)
    return min(found, default=None)  # any bad wins


def thumbs_of_word(row: Fields, word: str) -> str | None:
    """good or bad, by `data.labels` or as usual. None if it is neither."""
    meaning = (_THUMBS | _given_meanings(row)).get(label_key(word))
    return meaning if meaning in ("good", "bad") else None


def unknown_label(row: Fields) -> tuple[str, str] | None:
    """Where `thumbs` found nothing: a column and its word, which may yet mean bad."""
    if "bad" in row.labels.values():  # the user has said which do
        return None
    for column, value in _label_cells(row):
        if isinstance(value, str) and 0 < len(value.split()) <= 2 and not _is_number(value):
            return column, value
    return None


def _label_cells(row: Fields, is_target: bool = False) -> Iterator[tuple[str, Any]]:
    """Whatever may say whether the reply is good. A label that is the reply is a class."""
    if row.options.columns.get("thumbs", "") is None:
        return
    roles = {name: role for role, name in row.names.items()}
    others = () if row.layout and row.layout.is_exclusive else row.row
    for column in dict.fromkeys([*roles, *others]):
        role = roles.get(column)
        if role in ("label", "thumbs", "score"):
            value = row.peek(role)
        elif role in (None, "rejected") and _is_label_name(column):
            value = row.row[column]
        else:
            continue
        for held in value.values() if isinstance(value, dict) else [value]:
            if isinstance(held, str | int | float) and (is_target or held != row.peek("response")):
                yield column, held


@lru_cache(maxsize=1024)
def _is_label_name(column: str) -> bool:
    name = normalize_name(column)
    return bool(_LABEL_NAME.search(name) or _NEGATED_NAME.fullmatch(name))


def _is_number(word: str) -> bool:
    return word.strip().lstrip("+-").replace(".", "", 1).isdecimal()


def _given_meanings(row: Fields) -> dict[str, str]:
    return {label_key(value): meaning for value, meaning in row.labels.items()}
