"""Reads rows from what a user gives: files, globs, saved data sets, hub ids or Python objects."""

import glob
import hashlib
import json
import sqlite3
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from rwkv_rlhf.data.files.json_rows import json_rows
from rwkv_rlhf.data.files.rows import Row, open_bytes, open_text
from rwkv_rlhf.data.files.tables import csv_rows, sheet_rows
from rwkv_rlhf.distributed import compat
from rwkv_rlhf.errors import UserError, describe_missing_path, first_line
from rwkv_rlhf.options.data_sources import DataSource, parse_sources
from rwkv_rlhf.options.run import ReadOptions
from rwkv_rlhf.storage import label_database
from rwkv_rlhf.storage.hub import parse_hub_name
from rwkv_rlhf.support import bundled
from rwkv_rlhf.support.images import as_image, is_pillow_image
from rwkv_rlhf.support.imports import PythonObject

_JSON, _DELIMITERS = (".jsonl", ".ndjson", ".json"), {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_SUFFIXES = (*_JSON, *_DELIMITERS, ".parquet", ".xlsx", *label_database.SUFFIXES)
_BATCH = 128  # rows, which may hold images


class Source(ABC):
    """A file, a data set or a list that rows are read from."""

    name: str
    unit = "row"  # what error messages call a position in this source: row or line
    is_table = False  # true for CSV, TSV and xlsx, whose cells are all text
    folder = Path()  # image paths are relative to this folder
    position = 0  # in the user's list of sources; the files of one glob pattern share it
    columns: dict[str, str | int | None] | None = None  # if set, it replaces `data.columns`
    group = 0  # rated rows are compared only with those of the same group

    def own_options(self, options: ReadOptions) -> ReadOptions:
        """Returns the options with which to read this source, given those for all sources."""
        return options if self.columns is None else replace(options, columns=self.columns)

    @abstractmethod
    def rows(self, options: ReadOptions) -> Iterator[Row]:
        """Yields the source's rows. Each call starts again from the first row."""

    @abstractmethod
    def digest(self) -> str:
        """Returns a hash that changes whenever the source's content changes."""


class File(Source):
    """A data file, whose suffix decides the format that it is read in."""

    def __init__(self, path: Path, part: str | None) -> None:
        self.path, self.part, self.name = path, part, str(path)
        self.folder = path.parent
        self.suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if self.suffix not in _SUFFIXES:
            raise UserError(
                f"Cannot tell the format of {path}. Use {', '.join(_SUFFIXES)}, or their .gz."
            )
        if part and self.suffix != ".xlsx":
            raise UserError(f"{path} has no parts. Leave out #{part}.")
        self.unit = "row" if self.suffix not in (*_JSON, *_DELIMITERS) else "line"

    @property
    def is_table(self) -> bool:  # type: ignore[override]
        return self.suffix in (*_DELIMITERS, ".xlsx")

    def digest(self) -> str:
        with self.path.open("rb") as file:
            return f"{hashlib.file_digest(file, 'sha256').hexdigest()}{self.suffix}{self.part}"

    def rows(self, options: ReadOptions) -> Iterator[Row]:
        try:
            yield from self._rows(options)
        except UnicodeError as error:
            raise UserError(
                f"{self.path} is not {options.encoding or 'UTF-8'} text. Name its encoding: "
                "--data.encoding gbk (Chinese), shift_jis (Japanese), cp1252 (Western), and so on."
            ) from error
        except UserError as error:
            raise UserError(f"Cannot read {self.path}: {str(error).rstrip('.')}.") from error
        except (OSError, EOFError, ValueError, zlib.error, sqlite3.Error) as error:
            raise UserError(f"Cannot read {self.path}: {first_line(error)}.") from error

    def _rows(self, options: ReadOptions) -> Iterator[Row]:
        if self.suffix == ".xlsx":
            yield from sheet_rows(self.path, self.part, options)
        elif self.suffix in label_database.SUFFIXES:
            with closing(label_database.LabelDatabase(self.path)) as database:
                yield from (Row(number, row) for number, row in enumerate(database.rows(), 1))
        elif self.suffix == ".parquet":
            from pyarrow import parquet

            with open_bytes(self.path) as data:
                yield from _arrow_rows(parquet.ParquetFile(data).iter_batches(_BATCH))
        else:
            with open_text(self.path, options.encoding) as file:
                if self.suffix in _JSON:
                    yield from json_rows(file, options)
                else:
                    yield from csv_rows(file, options, _DELIMITERS[self.suffix])


class HuggingFaceDataset(Source):
    """A source whose rows come from a `datasets.Dataset`."""

    def __init__(self, name: str, dataset: Any) -> None:
        self.name, self.dataset = name, dataset

    def digest(self) -> str:
        return compat.dataset_digest(self.dataset)

    def rows(self, options: ReadOptions) -> Iterator[Row]:
        return _arrow_rows(self.dataset.with_format("arrow").iter(_BATCH))


class DictList(Source):
    """A source whose rows are Python dicts. They are read as if they had been saved as JSON."""

    def __init__(self, name: str, rows: Iterable[Any]) -> None:
        self.name, self._rows = name, list(rows)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for row in self._rows:
            digest.update(_to_json(row).encode())
        return digest.hexdigest()

    def rows(self, options: ReadOptions) -> Iterator[Row]:
        for number, row in enumerate(self._rows, 1):
            if isinstance(row, Mapping):
                yield Row(number, json.loads(_to_json(row)))
            else:
                yield Row(number, {}, "each record must be a dict")


def _to_json(row: object) -> str:
    def convert(value: Any) -> object:
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, bytes) or is_pillow_image(value):
            return as_image(value).source
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return json.dumps(row, default=convert)


def _from_python(name: str, data: Any) -> Source:
    if isinstance(data, Source):
        return data
    if isinstance(data, Mapping) or hasattr(data, "to_records") or not isinstance(data, Iterable):
        raise UserError(
            f"The data is a {type(data).__name__}. Give a path, a list of dicts or one "
            'datasets.Dataset, such as splits["train"] or frame.to_dict("records").'
        )
    # Arrow's rows would skip a transform that is applied on access.
    if hasattr(data, "cache_files") and getattr(data, "format", {}).get("type") != "custom":
        return HuggingFaceDataset(name, data)
    return DictList(name, data)


def _load_dataset(
    name: str, part: str | None, splits: Sequence[str], revision: str | None = None
) -> Source:
    """Loads a data set from a folder that `datasets` saved, or from the hub.

    Code that comes with the data set is never run.
    """
    import datasets

    subset, _, split = (part or "").rpartition("/")
    saved = any(Path(name, marker).is_file() for marker in ("state.json", "dataset_dict.json"))
    try:
        found = (
            datasets.load_from_disk(name)
            if saved
            else datasets.load_dataset(name, subset or None, revision=revision)
        )
    except Exception as error:  # the library raises many kinds of errors
        where = "" if Path(name).exists() else f"{describe_missing_path(Path(name))} "
        raise UserError(
            f"{where}Cannot load the data set {name}: {first_line(error)}. "
            "Name a subset and its split as NAME#SUBSET/SPLIT"
        ) from error
    if isinstance(found, dict):
        split = split or next((usual for usual in splits if usual in found), "")
        if split not in found:
            raise UserError(f"Name a split of {name}, as in {name}#SPLIT: {', '.join(found)}.")
        found = found[split]
    elif part:
        raise UserError(f"{name} has no parts. Leave out #{part}.")
    return HuggingFaceDataset(f"{name}#{part}" if part else name, found)


def find_sources(names: Sequence[DataSource], held_out: bool = False) -> list[Source]:
    """Returns the sources that the given paths, globs and hub ids refer to.

    A data set's default split is `train`, or with `held_out` its validation or test split.
    """
    splits = ("validation", "val", "test") if held_out else ("train",)
    given, found = parse_sources(names), []
    # A record must belong to one source if it is to count towards that source's share.
    is_weighted = not held_out and any(options.weight for options in given)
    for position, options in enumerate(given):
        for source in _found(options.path, splits):
            source.position, source.columns = position, options.columns
            source.group = position if is_weighted else 0
            found.append(source)
    return found


def split_part(name: str) -> tuple[str, str | None]:
    """Splits `NAME#PART` into the name and the part, unless a file has that whole name."""
    whole = bundled.resolve(name).exists() or "#" not in name
    return (name, None) if whole else (name.rpartition("#")[0], name.rpartition("#")[2])


def _found(name: str, splits: Sequence[str]) -> list[Source]:
    if isinstance(name, PythonObject):
        return [_from_python(name, name.value)]
    name, part = split_part(name)
    path = bundled.resolve(name)
    if path.is_dir():
        if not any(
            (path / marker).is_file() for marker in ("state.json", "dataset_dict.json", "README.md")
        ):
            raise UserError(f"{path} is a folder. Name its files, as in '{path}/*.jsonl'.")
        return [_load_dataset(str(path), part, splits)]
    if path.is_file():
        return [File(path, part)]
    if matches := sorted(filter(Path.is_file, map(Path, glob.glob(str(path), recursive=True)))):  # noqa: PTH207
        return [File(match, part) for match in matches]
    hub = parse_hub_name(name)
    if hub and not hub.file and not hub.repo.lower().endswith((*_SUFFIXES, ".gz")):
        return [_load_dataset(hub.repo, part, splits, hub.revision)]
    raise UserError(describe_missing_path(path))


def _arrow_rows(batches: Iterable[Any]) -> Iterator[Row]:
    def rows_of(batch: Any) -> Iterable[Any]:
        schema, rows = str(batch.schema), batch.to_pylist()
        rows = map(_without_null_arguments, rows) if "arguments: struct" in schema else rows
        return map(_with_images_as_text, rows) if "bytes: binary" in schema else iter(rows)

    rows = (row for batch in batches for row in rows_of(batch))
    return (Row(number, row) for number, row in enumerate(rows, 1))


def _with_images_as_text(value: Any) -> Any:
    """Replaces each Image feature with a data URI or a path, so that a row can be saved as JSON."""
    if isinstance(value, list):
        return list(map(_with_images_as_text, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == {"bytes", "path"}:
        return as_image(value["bytes"]).source if value["bytes"] else value["path"]
    return {key: _with_images_as_text(item) for key, item in value.items()}


def _without_null_arguments(value: Any, in_arguments: bool = False) -> Any:
    """Removes the null arguments that Arrow adds to give all tool calls the same keys."""
    if isinstance(value, list):
        return [_without_null_arguments(item, in_arguments) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_null_arguments(item, in_arguments or key == "arguments")
        for key, item in value.items()
        if item is not None or not in_arguments
    }
