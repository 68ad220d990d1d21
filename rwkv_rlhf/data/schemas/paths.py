"""Evaluates JMESPath expressions over a row, with the extra functions that the layouts need."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple, TypeVar

import jmespath
from jmespath.exceptions import JMESPathError
from jmespath.functions import Functions, signature

from rwkv_rlhf.data.files.cells import parse_cell
from rwkv_rlhf.data.schemas.step_labels import marked_steps, rated_step_paths
from rwkv_rlhf.errors import UserError, first_line

Function = TypeVar("Function", bound=Callable[..., Any])
_NAME = re.compile(r"""'[^']*'|`[^`]*`|(\.\s*)?(?:"([^"]+)"|(\w+))(\()?""")


class ColumnPath(NamedTuple):
    """A JMESPath expression, and the columns of the row that it reads."""

    expression: str
    columns: tuple[str, ...]


def parse_path(expression: str, columns: Sequence[str]) -> ColumnPath:
    """Finds which of the `columns` a JMESPath expression reads.

    Raises UserError if the expression looks like a path into a column but is not valid JMESPath.
    """
    found = _NAME.findall(expression)
    names = (quoted or name for dot, quoted, name, call in found if not dot and not call)
    path = ColumnPath(expression, tuple(dict.fromkeys(name for name in names if name in columns)))
    try:
        jmespath.compile(expression)
    except JMESPathError as error:
        if path.columns and re.search(r"[.\[]", expression):
            raise UserError(
                f"{expression} is not a column or a JMESPath ({first_line(error).rstrip(':')}). A "
                "name with other than ASCII letters goes in double quotes"
            ) from None
        return ColumnPath(expression, ())
    return path


def search(expression: str, row: Mapping[str, Any], columns: Sequence[str] = ()) -> Any:
    """Evaluates a JMESPath expression on a row.

    Any of the `columns` that the expression indexes into is parsed first if it holds JSON as text.
    """
    nested = {
        name: parse_cell(row[name])
        for name in columns
        if isinstance(row.get(name), str)
        and row[name].startswith(("{", "["))
        and re.search(rf'{re.escape(name)}"?[.\[]', expression)
    }
    try:
        return jmespath.search(expression, {**row, **nested}, _OPTIONS)
    except UserError:
        raise
    except (JMESPathError, TypeError, LookupError, ValueError) as error:
        where = " or ".join(columns) or "a column"
        raise UserError(
            f"{where} does not hold what is expected: {first_line(error):.120}"
        ) from None


def _takes(*types: str) -> Callable[[Function], Function]:
    """Declares the JMESPath types of a function's arguments. An empty string allows any type."""
    arguments: list[Any] = [{"types": [kind] if kind else []} for kind in types]
    return signature(*arguments)


class _Functions(Functions):
    @_takes("")
    def _func_parse(self, cell: Any) -> Any:
        return parse_cell(cell) if isinstance(cell, str) else cell

    @_takes("array", "array")
    def _func_dialogue(self, questions: list[Any], answers: list[Any]) -> list[dict[str, Any]]:
        if len(questions) != len(answers):
            raise UserError(f"it has {len(questions)} questions and {len(answers)} answers")
        return [
            {"role": role, "content": words}
            for turn in zip(questions, answers, strict=True)
            for role, words in zip(("user", "assistant"), turn, strict=True)
        ]

    @_takes("array")
    def _func_one_hot(self, flags: list[Any]) -> int:
        """Returns the index of the set flag. If none is set, an absent last flag counts as set."""
        values = [parse_cell(str(flag or 0).strip().lower()) for flag in flags]
        if flags[-1] is None and values.count(0) == len(values):
            return len(values) - 1
        if values.count(1) != 1 or values.count(0) != len(values) - 1:
            raise UserError(f"one column of winners must be 1 and the others 0, not {flags!r:.40}")
        return values.index(1)

    @_takes("array", "number")
    def _func_wins(self, winners: list[Any], count: int) -> list[int]:
        """Returns how many other responses each of `count` responses beats.

        `winners` has 1 (the first), 2 (the second) or 0 (a tie) for each pair in turn.
        """
        pairs = list(combinations(range(count), 2))
        if len(winners) != len(pairs) or not all(winner in (0, 1, 2) for winner in winners):
            raise UserError(f"its preferences must be {len(pairs)} numbers, each 0, 1 or 2")
        wins = [0] * count
        for pair, winner in zip(pairs, winners, strict=True):
            if winner:
                wins[pair[int(winner) - 1]] += 1
        return wins

    @_takes("array", "array")
    def _func_labelled_steps(self, texts: list[Any], labels: list[Any]) -> list[Any]:
        if len(texts) != len(labels):
            raise UserError(f"it has {len(texts)} steps and {len(labels)} labels")
        return [list(zip(texts, labels, strict=True))]

    @_takes("string", "string", "string")
    def _func_marked_steps(self, text: str, labelled: str, marker: str) -> list[Any]:
        return [marked_steps(text, labelled, marker)]

    @_takes("array", "array")
    def _func_scored(self, items: list[Any], scores: list[Any]) -> list[Any]:
        if len(items) != len(scores):  # the schema reports this mismatch
            return items
        return [item for item, score in zip(items, scores, strict=True) if score is not None]

    @_takes("string", "string")
    def _func_before(self, text: str, start: str) -> str:
        return text.partition(start)[0].strip()

    @_takes("array")
    def _func_rated_steps(self, steps: list[Any]) -> list[Any]:
        return rated_step_paths(steps)


_OPTIONS = jmespath.Options(custom_functions=_Functions())
