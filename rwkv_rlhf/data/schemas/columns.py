"""Decides which column of a row plays which role, such as prompt, chosen or label."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from rwkv_rlhf.data.files.cells import normalize_name
from rwkv_rlhf.data.schemas.layouts import LAYOUT_COLUMNS, Layout
from rwkv_rlhf.data.schemas.paths import ColumnPath, parse_path
from rwkv_rlhf.errors import UserError, did_you_mean, join_first
from rwkv_rlhf.options.run import ReadOptions
from rwkv_rlhf.text.message_formats import OTHER_MEDIA

_SIDES = "response{0} answer{0} output{0} completion{0} text{0} reply{0} conversation{0}"
# Each role's column names, by priority. Case, spaces and underscores do not count.
ROLES = {
    "prompt": "prompt question query context",
    "instruction": "instruction",
    "input": "input",
    "system": "system system_prompt",
    "images": "images image",
    "history": "history",
    "tools": "tools functions",
    "messages": "messages conversations conversation",
    "text": "text",
    "chosen": "chosen preferred chosen_messages chosen_response",
    "rejected": "rejected reject alternate rejected_messages rejected_response",
    "chosen_score": "chosen_score score_chosen chosen_rating rating_chosen chosen_avg_rating "
    "chosen_reward reward_chosen",
    "rejected_score": "rejected_score score_rejected rejected_rating rating_rejected "
    "rejected_avg_rating rejected_reward reward_rejected",
    "tie": "tie is_tie status",
    "margin": "margin",
    "probability": "probability",
    "response": "response completion output solution answer",
    "reasoning": "reasoning_content thinking",
    "score": "score rating reward",
    "responses": "responses completions answers outputs",
    "scores": "scores ratings rewards",
    "ranking": "ranking",
    "first": "first " + " ".join(map(_SIDES.format, "a01")),
    "second": "second " + " ".join(map(_SIDES.format, "b21")),
    "first_score": "first_score score_a score0 score1",
    "second_score": "second_score score_b score2 score1",
    "label": "label winner preference choice better_response_id",
    "thumbs": "kto_tag thumbs thumbs_up feedback",
}
_THIRD = " ".join(map(_SIDES.format, "abc0123"))  # names of a third response, which is refused
_PROMPTS = {"prompt", "instruction", "input", "messages"}


class ColumnRoles(NamedTuple):
    """The column or JMESPath that holds each role of a row, and the meanings of its labels."""

    names: dict[str, str]  # by role: the column's name, or what error messages call the path
    paths: dict[str, ColumnPath]
    labels: Mapping[Any, str]  # what the values of the label mean


_KNOWN = {
    normalize_name(name)
    for names in (ROLES | {"thumbs": "", "tie": ""}).values()
    for name in names.split()
}
_KNOWN |= set(map(normalize_name, [*LAYOUT_COLUMNS, "problem"]))


def count_known_columns(cells: Iterable[str], options: ReadOptions) -> int:
    """Counts the cells that are known column names, which tells a header from other rows."""
    return len(
        set(map(normalize_name, cells))
        & (_KNOWN | set(map(normalize_name, options.columns.values())))
    )


def check_roles(options: ReadOptions) -> None:
    """Raises UserError if `data.columns` names a role that does not exist."""
    for role in options.columns.keys() - ROLES.keys():
        raise UserError(
            f"data.columns maps roles to columns, and {role} is not a role."
            f"{did_you_mean(role, ROLES)} There are: {', '.join(ROLES)}."
        )
    if {str, int} <= set(map(type, options.columns.values())):
        raise UserError("data.columns takes names, or numbers for a file with no header; not both.")


def resolve_columns(
    columns: Iterable[str], options: ReadOptions, layout: Layout | None
) -> ColumnRoles:
    """Assigns roles to columns: by `data.columns`, then by the layout, then by the usual names."""
    labels = tuple((str(value), meaning) for value, meaning in options.labels.items())  # True == 1
    return _resolve(tuple(columns), tuple(options.columns.items()), labels, layout)


@lru_cache(maxsize=256)
def _resolve(
    columns: tuple[str, ...],
    named: tuple[tuple[str, Any], ...],
    labels: tuple[tuple[Any, str], ...],
    layout: Layout | None,
) -> ColumnRoles:
    free: dict[str, list[str]] = {}
    for column in columns:
        free.setdefault(normalize_name(column), []).append(column)
    given = dict(named)
    paths = _layout_paths(layout, columns, given, bool(labels)) if layout else {}
    found = {role: [path.columns[0]] for role, path in paths.items()}
    meanings = {**(layout.labels if layout and "label" in paths else {}), **dict(labels)}
    for role, name in given.items():
        if name is None or role in paths:
            continue
        if normalize_name(name) in free:
            found[role] = free.pop(normalize_name(name))
        elif (path := parse_path(str(name), columns)).columns:
            found[role], paths[role] = [name], path
        else:
            raise UserError(
                f"data.columns names {name}, and the columns are {format_columns(columns)}"
            )
    for path in paths.values():
        for column in path.columns:
            free.pop(normalize_name(column), None)
    if layout and layout.is_exclusive:
        free.clear()
    for role, names in (ROLES | {"third": _THIRD} | {kind: kind for kind in OTHER_MEDIA}).items():
        name = next((alias for alias in map(normalize_name, names.split()) if alias in free), "")
        if name and role not in found and role not in given:
            found[role] = free.pop(name)
    if "problem" in free and _PROMPTS.isdisjoint(found):  # otherwise it repeats the prompt
        found["prompt"] = free.pop("problem")
    for twins in found.values():
        if len(twins) > 1:
            raise UserError(f"the columns {format_columns(twins)} have the same name; rename one")
    return ColumnRoles({role: name for role, (name,) in found.items()}, paths, meanings)


def _layout_paths(
    layout: Layout, columns: tuple[str, ...], given: Mapping[str, Any], has_labels: bool
) -> dict[str, ColumnPath]:
    """Returns where a known public data set keeps each role, such as `prompt` or `chosen`.

    Roles that the user has mapped in `data.columns` (`given`) are left out. If the user has given
    one of that data set's columns a different role, only its prompt column is still used.
    """
    paths = {role: parse_path(path, columns) for role, path in layout.columns.items()}
    used = {column for path in paths.values() for column in path.columns}
    if any(name in used and role not in paths for role, name in given.items()):
        paths = {role: path for role, path in paths.items() if role == "prompt"}
    return {
        role: path
        for role, path in paths.items()
        if path.columns
        and (
            role not in given
            or (given[role] in path.columns and not (role == "label" and has_labels))
        )
    }


def format_columns(columns: Iterable[str]) -> str:
    """Formats the first few column names for an error message."""
    return join_first([f"{name!r:.30}" for name in columns], 12)
