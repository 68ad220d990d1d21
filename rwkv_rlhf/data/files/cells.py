"""Parses what a table's cell holds: a column name, a list, or messages."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.text.message_formats import is_message

_PUNCTUATION = re.compile(r"[\W_]+")
# The end of an item, and the space that numpy writes in place of a comma.
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?|[\d.}\]])(\s+(?=['"{\[\d-]))?""")
_ROLE = re.compile(r"""['"]role['"]: ['"](system|user|assistant)""")


def normalize_name(name: object) -> str:
    """Returns a column name in lower case, without spaces, underscores or punctuation."""
    return _PUNCTUATION.sub("", str(name).lower())


def messages_in(cell: object) -> Any:
    """Returns the messages that a string holds as JSON or as a Python literal.

    Any other value, including any other JSON, is returned unchanged.
    """
    if not isinstance(cell, str) or not cell.startswith(("[{", "{")):
        return cell
    held = parse_cell(cell)
    if isinstance(held, str) and cell.startswith("[{") and _ROLE.search(cell):
        raise UserError("the messages are cut off or garbled; save them as JSON")
    turns = held if isinstance(held, list) else [held]
    return turns if any(map(is_message, turns)) else cell


def parse_cell(text: str) -> Any:
    """Parses a cell as JSON, or as the `repr` that pandas writes. Other text is returned as is."""

    def from_repr(text: str) -> Any:
        return ast.literal_eval(_ITEM.sub(lambda found: found[1] + ("," if found[2] else ""), text))

    for parse in (json.loads, from_repr):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return text
