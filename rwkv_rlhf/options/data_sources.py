"""The entries of `data.train` and `data.val`, each of which is one source of data."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.validation import from_keywords, ranged

# A source as a config holds it: its path, or a mapping of `SourceOptions`' fields.
DataSource = str | dict[str, Any]

_EXAMPLE = "{path: a.jsonl, weight: 3, columns: {chosen: best}}"


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """One source of data. All the files that a glob pattern matches are one source."""

    path: str
    weight: float | None = ranged(None, 0, exclusive=True)
    columns: dict[str, str | int | None] | None = None  # if set, it replaces `data.columns`


def parse_sources(sources: Sequence[DataSource], option: str = "the data") -> list[SourceOptions]:
    """Returns the options of each source. For an invalid one, a UserError names `option`."""
    parsed = []
    for number, source in enumerate(sources, 1):
        try:
            parsed.append(_parse_source(source))
        except UserError as error:
            raise UserError(f"Source {number} of {option} is invalid. {error}") from None
    return parsed


def path_of(value: Any) -> Any:
    """Returns the path of a source that is given as a mapping, and any other value unchanged."""
    return value.get("path") if isinstance(value, Mapping) else value


def _parse_source(source: DataSource) -> SourceOptions:
    if isinstance(source, str):
        return SourceOptions(path=source)
    if not (isinstance(source, Mapping) and source.get("path")):
        raise UserError(f"It has no path. Give a path in quotes, or a mapping such as {_EXAMPLE}.")
    weight = source.get("weight")
    if isinstance(weight, str):  # YAML reads 1e-3 as text
        with suppress(ValueError):
            weight = float(weight)
    if weight == 0:
        raise UserError(
            "Its weight must be greater than 0. To leave it out, remove it from the list."
        )
    keywords = {str(key): value for key, value in source.items()}
    return from_keywords(SourceOptions, keywords | {"weight": weight})
