"""What the value of a label means: which response won, or whether one reply is good."""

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
passed safe 👍 ✅ 好 是 赞"""
_BAD = """false 0 - n f bad poor down thumbsdown thumbdown downvote downvoted dislike disliked
negative neg undesirable undesired reject rejected disapprove disapproved incorrect wrong unhelpful
nothelpful notgood notok fail failed harmful unsafe 👎 ❌ 差 坏 否 踩"""
_THUMBS = dict.fromkeys(_GOOD.split(), "good") | dict.fromkeys(_BAD.split(), "bad")


def label_key(value: Any) -> str:
    """The same for each spelling of a label."""
    word = str(value).strip().lower().replace(",", ".")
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
    score = row.number_or_none("chosen_score")
    if score is not None and score == row.number_or_none("rejected_score"):
        return True
    if "label" not in row.names:
        return False
    if (_WINNERS | _given_meanings(row)).get(label_key(row.get("label"))) == "tie":
        return True
    row.ignore("label")
    return False


def are_both_bad(row: Fields) -> bool:
    """Whether the label of a comparison says so."""
    return "label" in row.names and label_key(row.row.get(row.names["label"])) in _BOTH_BAD


def thumbs(row: Fields) -> str | None:
    """good or bad, for a reply that is labelled by itself. None if no column says."""
    found = set()
    for role in row.names.keys() & {"label", "thumbs", "score"}:
        value = row.get(role)
        key, is_number = (
            label_key(value),
            not isinstance(value, bool) and _is_number(label_key(value)),
        )
        meaning = _given_meanings(row).get(key)
        if not meaning and not (role == "score" and is_number):  # where 0 is a rating like others
            meaning = "bad" if is_number and key.startswith("-") else _THUMBS.get(key)
        if meaning in ("good", "bad"):
            found.add(meaning)
        else:
            row.ignore(role)
    return min(found, default=None)  # any bad wins


def unknown_label(row: Fields) -> tuple[str, str] | None:
    """Where `thumbs` found nothing: the column and the word that may yet be one."""
    for role in ("label", "thumbs"):
        value = row.row.get(row.names.get(role, ""))
        if isinstance(value, str) and 0 < len(value.split()) <= 2 and not _is_number(value):
            return row.names[role], value
    return None


def _is_number(word: str) -> bool:
    return word.strip().lstrip("+-").replace(".", "", 1).isdecimal()


def _given_meanings(row: Fields) -> dict[str, str]:
    return {label_key(value): meaning for value, meaning in row.labels.items()}
