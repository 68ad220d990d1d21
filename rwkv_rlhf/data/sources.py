"""From what a user names (files, globs, saved data sets, hub ids) to rows."""

import glob
import hashlib
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rwkv_rlhf import bundled
from rwkv_rlhf.data.json_rows import json_rows
from rwkv_rlhf.data.rows import Row, open_bytes, open_text
from rwkv_rlhf.data.tables import csv_rows, sheet_rows
from rwkv_rlhf.errors import UserError, describe_missing_path, first_line
from rwkv_rlhf.options.run import ReadOptions

_JSON, _DELIMITERS = (".jsonl", ".ndjson", ".json"), {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_SUFFIXES = (*_JSON, *_DELIMITERS, ".parquet", ".xlsx")
_HUB = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_BATCH = 1000


class Source(ABC):
    name: str
    unit = "row"  # what the number in a message counts

    @abstractmethod
    def rows(self, options: ReadOptions) -> Iterator[Row]: ...

    @abstractmethod
    def digest(self) -> str:
        """Changes when the content does."""


class File(Source):
    def __init__(self, path: Path, part: str | None) -> None:
        self.path, self.part, self.name = path, part, str(path)
        self.suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if self.suffix not in _SUFFIXES:
            raise UserError(
                f"Cannot tell the format of {path}. Use {', '.join(_SUFFIXES)}, or their .gz."
            )
        if part and self.suffix != ".xlsx":
            raise UserError(f"{path} has no parts. Leave out #{part}.")
        self.unit = "row" if self.suffix in (".xlsx", ".parquet") else "line"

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
        except (OSError, EOFError, ValueError, zlib.error) as error:
            raise UserError(f"Cannot read {self.path}: {first_line(error)}.") from error

    def _rows(self, options: ReadOptions) -> Iterator[Row]:
        if self.suffix == ".xlsx":
            yield from sheet_rows(self.path, self.part, options)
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
    """Of the `datasets` library: saved to a folder, or on the hub. Its code is never run."""

    def __init__(self, name: str, part: str | None, splits: Sequence[str]) -> None:
        import datasets

        self.name = f"{name}#{part}" if part else name
        subset, _, split = (part or "").rpartition("/")
        saved = any(Path(name, each).is_file() for each in ("state.json", "dataset_dict.json"))
        try:
            found = (
                datasets.load_from_disk(name)
                if saved
                else datasets.load_dataset(name, subset or None)
            )
        except Exception as error:  # its errors are of many kinds
            where = "" if Path(name).exists() else f"{describe_missing_path(Path(name))} "
            raise UserError(
                f"{where}Cannot load the data set {name}: {first_line(error)}. "
                "A subset and its split are named so: NAME#SUBSET/SPLIT"
            ) from error
        if isinstance(found, dict):
            split = split or next((each for each in splits if each in found), "")
            if split not in found:
                raise UserError(f"Name a split of {name}, as in {name}#SPLIT: {', '.join(found)}.")
            found = found[split]
        elif part:
            raise UserError(f"{name} has no parts. Leave out #{part}.")
        self.found = found

    def digest(self) -> str:
        return str(self.found._fingerprint)

    def rows(self, options: ReadOptions) -> Iterator[Row]:
        return _arrow_rows(self.found.with_format("arrow").iter(_BATCH))


def find_sources(names: Sequence[str], held_out: bool = False) -> list[Source]:
    splits = ("validation", "val", "test") if held_out else ("train",)
    return [source for name in names for source in _found(name, splits)]


def split_part(name: str) -> tuple[str, str | None]:
    whole = bundled.resolve(name).exists() or "#" not in name
    return (name, None) if whole else (name.rpartition("#")[0], name.rpartition("#")[2])


def _found(name: str, splits: Sequence[str]) -> list[Source]:
    name, part = split_part(name)
    path = bundled.resolve(name)
    if path.is_dir():
        if not any((path / x).is_file() for x in ("state.json", "dataset_dict.json", "README.md")):
            raise UserError(f"{path} is a folder. Name its files, as in '{path}/*.jsonl'.")
        return [HuggingFaceDataset(str(path), part, splits)]
    if path.is_file():
        return [File(path, part)]
    if matches := sorted(filter(Path.is_file, map(Path, glob.glob(str(path), recursive=True)))):  # noqa: PTH207
        return [File(each, part) for each in matches]
    if _HUB.fullmatch(name) and not name.lower().endswith((*_SUFFIXES, ".gz")):
        return [HuggingFaceDataset(name, part, splits)]
    raise UserError(describe_missing_path(path))


def _arrow_rows(batches: Iterable[Any]) -> Iterator[Row]:
    rows = (row for batch in batches for row in batch.to_pylist())
    return (Row(number, row) for number, row in enumerate(rows, 1))
