"""Reads what a label means: which response won, or whether one reply is good.

Only a column with one of a role's documented names, or one that the user names, is a label.
"""

from collections.abc import Iterator
from typing import NamedTuple

from rwkv_rlhf.data.files.cells import normalize_name
from rwkv_rlhf.data.schemas.fields import Fields
from rwkv_rlhf.data.schemas.suggestions import columns_option, mapping_option
from rwkv_rlhf.errors import UserError, join_first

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
_BAD = """false 0 -1 - n f bad poor down thumbsdown thumbdown downvote downvoted dislike disliked
negative neg undesirable undesired reject rejected disapprove disapproved incorrect wrong unhelpful
nothelpful notgood notok fail failed harmful unsafe terrible awful horrible 👎 ❌ 差 坏 否 踩"""
_THUMBS = dict.fromkeys(_GOOD.split(), "good") | dict.fromkeys(_BAD.split(), "bad")
_SAME_FLAG = {"true": "1", "false": "0", "1": "true", "0": "false"}
_MAX_VALUES_KEPT = 100  # of a column that holds free text


def label_key(value: object) -> str:
    """Normalises a label, so that `Yes` and `true`, or `1.0` and `1`, give the same key."""
    word = str(value).strip().strip(":").lower().replace(",", ".")
    word = {"yes": "true", "no": "false"}.get(word, word)  # as YAML reads them in data.labels
    if word.lstrip("+-")[:1].isdigit():
        return word.removeprefix("+").removesuffix(".0")
    return normalize_name(word) or word[:1]  # a sign, or an emoji without its skin tone


def winner(row: Fields) -> str:
    """Returns which response won: "first", "second" or "tie".

    Raises UserError if the row's label does not say.
    """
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
    """Tells whether the scores or a label make a chosen and a rejected response equal."""
    if row.names.keys().isdisjoint(("chosen_score", "label", "tie")):
        return False
    chosen, rejected = map(row.number_or_none, ("chosen_score", "rejected_score"))
    if chosen is not None and rejected is not None:
        if chosen < rejected:
            row.notes["whose rejected response has the higher score, and still loses"] = 1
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
    """Tells whether the label of a comparison rejects both responses."""
    return "label" in row.names and label_key(row.row.get(row.names["label"])) in _BOTH_BAD


def thumbs(row: Fields, is_target: bool = False) -> str | None:
    """Returns the unpaired label of a row's reply: "good", "bad", or None if no column says.

    `is_target` means that the label is what is learned, so it may equal the reply's text.
    """
    found = set()
    for cell in _label_cells(row, is_target):
        if cell.meaning:
            found.add(cell.meaning)
            row.get(cell.role)
    return min(found, default=None)  # any bad wins


def thumbs_of_word(row: Fields, word: str) -> str | None:
    """Returns "good" or "bad" for a word, by `data.labels` or the usual words, or else None."""
    meaning = (_THUMBS | _given_meanings(row)).get(label_key(word))
    return meaning if meaning in ("good", "bad") else None


class _LabelCell(NamedTuple):
    role: str
    value: str | int | float
    meaning: str | None  # good or bad


class LabelColumns:
    """Collects the values of each label column, since one row cannot tell thumbs from classes."""

    def __init__(self, is_target: bool) -> None:
        self._is_target = is_target
        self._given: dict[str, str | int | None] = {}  # the `data.columns` of the rows
        self._known: dict[tuple[str, str], dict[str, object]] = {}  # by role and column
        self._unknown: dict[tuple[str, str], dict[str, object]] = {}

    def add(self, row: Fields) -> None:
        """Collects the label values of a row that has a single reply."""
        if "bad" in row.labels.values():  # the user has said which values are bad
            return
        for role, value, meaning in _label_cells(row, self._is_target):
            self._given = row.options.columns
            # As a target, an unknown word makes its own row a bad record.
            if meaning or not self._is_target or _is_number(label_key(value)):
                seen = self._known if meaning else self._unknown
                values = seen.setdefault((role, row.names[role]), {})
                if len(values) < _MAX_VALUES_KEPT:
                    values[label_key(value)] = value

    def check(self) -> None:
        """Raises UserError for a column in which only some values read as thumbs."""
        for key, values in self._known.items():
            if values.keys() >= {"-1", "0"}:  # in a column that also holds -1, 0 may mean neutral
                self._unknown.setdefault(key, {})["0"] = values.pop("0")
        for role, column in sorted(self._known.keys() & self._unknown.keys()):
            known, unknown = (list(x[role, column].values()) for x in (self._known, self._unknown))
            given = self._given
            usual = {value: _THUMBS.get(label_key(value), "good") for value in known}
            meanings = mapping_option("labels", usual | dict.fromkeys(unknown[:10], "bad"))
            fixes = [f"Say whether each value is good or bad, in this form: {meanings}"]
            if not self._is_target:
                option = columns_option(given | {role: None})
                fixes.append(f"If they are classes, and every reply is to be learned: {option}")
            if all(_is_number(label_key(value)) for value in known + unknown):
                option = columns_option(given | {role: None, "score": column})
                fixes.append(f"If they are ratings: {option}")
            raise UserError(
                f"The column {column} holds {_listed(known)}, which may be thumbs up or down, but "
                f"also {_listed(unknown)}.\n  " + "\n  ".join(fixes)
            )


def _label_cells(row: Fields, is_target: bool) -> Iterator[_LabelCell]:
    given = _given_meanings(row)
    for role in ("label", "thumbs", "score"):
        value = row.peek(role)
        if not isinstance(value, str | int | float) or not (key := label_key(value)):
            continue
        if value != value or (not is_target and value == row.peek("response")):
            continue  # NaN is an empty cell, and a label that is the reply is a class
        if key in given:
            yield _LabelCell(role, value, given[key] if given[key] in ("good", "bad") else None)
        elif not _is_number(key):
            yield _LabelCell(role, value, _THUMBS.get(key))
        elif role != "score":  # a numeric score is a rating. A user's scale replaces 1 and 0
            yield _LabelCell(role, value, None if any(map(_is_number, given)) else _THUMBS.get(key))


def _listed(values: list[object]) -> str:
    return join_first([f"{value!r:.20}" for value in values])


def _is_number(word: str) -> bool:
    return word.strip().lstrip("+-").replace(".", "", 1).isdecimal()


def _given_meanings(row: Fields) -> dict[str, str]:
    """Returns the meanings in `data.labels`, by `label_key`.

    If only true, false, 1 or 0 are given, true also stands for 1 and false for 0, and vice versa.
    """
    given = {label_key(value): meaning for value, meaning in row.labels.items()}
    if given.keys() <= _SAME_FLAG.keys():
        return {_SAME_FLAG[key]: meaning for key, meaning in given.items()} | given
    return given
