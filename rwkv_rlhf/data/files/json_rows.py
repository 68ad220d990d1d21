"""Reads JSON Lines and JSON: an array, consecutive objects, or an object that wraps an array.

The file's content decides which form it is, not its name. An array is read incrementally.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, TextIO

from rwkv_rlhf.data.files.rows import MAX_CHARACTERS, MAX_NESTING, TOO_LARGE, Row, bounded_lines
from rwkv_rlhf.data.schemas.columns import count_known_columns
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.run import ReadOptions
from rwkv_rlhf.text.message_formats import is_message

_PIECE = 2**20
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_TREE_KEYS = {"message_id", "replies", "children"}
_TOO_DEEP = f"it is nested more than {MAX_NESTING} deep"


def json_rows(file: TextIO, options: ReadOptions) -> Iterator[Row]:
    """Yields the rows of a JSON Lines file or a JSON file."""
    start = file.read(_PIECE).lstrip()
    file.seek(0)
    is_array = start.startswith("[") and not _opens_with_a_message(start)
    for row in _lines(file) if not is_array and _is_lines(start) else _values(file, is_array):
        lists = [value for value in row.values.values() if isinstance(value, list) and value]
        wraps = len(lists) == 1 and isinstance(lists[0][0], dict)
        if (
            wraps
            and not count_known_columns(row.values, options)
            and count_known_columns(lists[0][0], options) > 0
        ):
            yield from (_row(row.line, item, 0) for item in lists[0])
        else:
            yield row


def _is_lines(start: str) -> bool:
    for line in islice(filter(str.strip, start.split("\n")), 20):
        with suppress(ValueError, RecursionError):
            if line.startswith(start[0] if start[0] == "[" else "{") and json.loads(line):
                return True
    return not start.startswith(("[", "{"))


def _opens_with_a_message(start: str) -> bool:
    """Tells whether a JSON file's first array holds chat messages, and not data set rows."""
    with suppress(ValueError, RecursionError):
        return _is_turn(_DECODER.raw_decode(start[1:].lstrip())[0])
    return False


def _is_turn(value: object) -> bool:
    """Tells whether the value is a chat message, and not a message tree's row with a role."""
    return isinstance(value, dict) and is_message(value) and _TREE_KEYS.isdisjoint(value)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    made = dict(pairs)
    return made if len(made) == len(pairs) else made | {"": _REPEATED}


_REPEATED = object()
_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _lines(file: TextIO) -> Iterator[Row]:
    for line, text in enumerate(bounded_lines(file), 1):
        if text := text.strip().lstrip("\ufeff"):  # joined files keep their byte-order marks
            try:
                yield _row(line, _DECODER.decode(text), text.count("[") + text.count("{"))
            except RecursionError:
                yield Row(line, {}, _TOO_DEEP)
            except ValueError as error:
                yield Row(line, {}, f"not valid JSON ({getattr(error, 'msg', 'a huge number')})")


def _values(file: TextIO, in_array: bool) -> Iterator[Row]:
    text, at, line, blank = "", 0, 1, 0
    brackets = "[]" if in_array else ""  # the array's brackets that have not been read yet

    def move(to: int) -> None:
        nonlocal at, line
        at, line = to, line + text.count("\n", at, to)

    while True:
        end = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
        if (blank := blank + end - at) > MAX_CHARACTERS:
            raise UserError(f"over {MAX_CHARACTERS:,} characters in a row are blank")
        move(end)
        if brackets and text[at : at + 1] == brackets[0]:
            at, brackets = at + 1, brackets[1:]
            continue
        try:
            value, end = _DECODER.raw_decode(text, at)
        except RecursionError:
            raise UserError(f"line {line}: {_TOO_DEEP}") from None
        except ValueError as error:
            where = line + text.count("\n", at, getattr(error, "pos", at))
            problem = f"line {where}: not valid JSON ({getattr(error, 'msg', 'a huge number')})"
            if len(text) - at > MAX_CHARACTERS:
                raise UserError(f"{problem}, or {TOO_LARGE}") from None
            if more := file.read(max(len(text) - at, _PIECE)):
                text, at = text[at:] + more, 0
                continue
            if at < len(text) or brackets:
                raise UserError(f"{problem}; is the file cut off?") from None
            return
        yield _row(line, value, text.count("[", at, end) + text.count("{", at, end))
        move(end)
        blank = 0


def _row(line: int, value: Any, brackets: int) -> Row:
    if isinstance(value, list) and value and _is_turn(value[0]):
        value = {"messages": value}
    if not isinstance(value, dict):
        return Row(line, {}, "each record must be one JSON object, or a list of messages")
    if value.get("") is _REPEATED:
        return Row(line, {}, "it has the same key twice")
    level: list[Any] = [value] if brackets > MAX_NESTING else []
    for _ in range(MAX_NESTING):
        if not level:
            break
        inner = (
            item
            for container in level
            for item in (container.values() if isinstance(container, dict) else container)
        )
        level = [item for item in inner if isinstance(item, dict | list)]
    return Row(line, {}, _TOO_DEEP) if level else Row(line, value)
