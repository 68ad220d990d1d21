"""Parses names on the Hugging Face hub, and downloads models from there.

Files are requested by name, one at a time, as transformers does. Some mirrors serve files but
cannot list a repository.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import cache
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

from rwkv_rlhf import console
from rwkv_rlhf.errors import UserError, first_line, join_first
from rwkv_rlhf.support.json_files import read_json

_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/\w+|[\w.-]+))?"
    r"(?:[/:](?P<file>.+\.\w+))?"
)
_ADAPTER_FILES = (
    "adapter.json",
    "adapter_config.json",
    "adapter_model.safetensors",
    "earlier.safetensors",
)
_CONFIGS = ("config.json", "tokenizer_config.json")
_SMALL_FILES = (
    *_CONFIGS,
    "generation_config.json",
    "preprocessor_config.json",
    "chat_template.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "spm.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "rwkv_vocab_v20230424.txt",
)
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w+)\s+import", re.MULTILINE)
# BlinkDL's file names, such as rwkv7-g1k-2.9b-20260930-ctx25600.pth. `rwkv7a` is another family.
_RELEASE = re.compile(
    r"(?P<family>[^-]+)-(?:.*-)?(?P<size>\d[\d.]*[bm]\d*)-(?:.*-)?(?P<date>\d{8})\b.*\.pth",
    re.IGNORECASE,
)


class HubName(NamedTuple):
    """The parts of `owner/repo[@revision][/file]`."""

    repo: str
    revision: str | None
    file: str | None


def parse_hub_name(text: str) -> HubName | None:
    """Parses `owner/repo[@revision][/file]`. Returns None if the text does not have that form."""
    match = _NAME.fullmatch(text)
    return HubName(**match.groupdict()) if match else None


@cache  # a command locates its model several times
def download(name: HubName, main_files: Sequence[str]) -> Path:
    """Downloads a file or a model from the hub, and returns its path in the local cache.

    If `name` has no file, the result is a folder with the config and tokenizer files, and the
    first of `main_files` that exists.

    Raises ConnectionError if the hub cannot be reached and the cache lacks the file, and
    FileNotFoundError if nothing shows that the repository exists.
    """
    repository = _Repository(name)
    found = repository.fetch(name.file) if name.file else repository.fetch_folder(main_files)
    if found:
        return found
    if kept := _earlier_download(name):
        console.info(f"The hub no longer serves {name.file}, so the cached copy is used: {kept}")
        return kept
    if repository.failure:
        raise ConnectionError(f"the connection failed, and it is not cached ({repository.failure})")
    files = _list_files(name)
    if not files and not repository.fetched:
        problem = f"it has no {name.file or main_files[0]}, or does not exist"
        if release := _RELEASE.fullmatch(name.file or ""):
            problem += f". Older releases get deleted, so look there for a newer {release['size']}"
        raise FileNotFoundError(problem)
    if name.file and (newest := _newest_of_its_size(name.file, files)):
        revision = f"@{name.revision}" if name.revision else ""
        raise UserError(
            f"The hub repository {name.repo} has no {name.file}. Older releases get deleted. The "
            f"newest file of that size is: {name.repo}{revision}/{newest}"
        )
    if name.file:
        nearest = get_close_matches(name.file, files, n=len(files), cutoff=0)
        raise UserError(
            f"The hub repository {name.repo} has no {name.file}. It has: {join_first(nearest, 20)}."
        )
    listing = f", of {join_first(files, 20)}" if files else ""
    raise UserError(
        f"The hub repository {name.repo} has no standard file. Name one: {name.repo}/FILE{listing}"
    )


class _Repository:
    """Fetches files of one revision. After a failed connection, it reads only the cache."""

    def __init__(self, name: HubName) -> None:
        self.name = name
        self.fetched: dict[str, Path] = {}
        self.failure: str | None = None

    def fetch(self, file: str) -> Path | None:
        """Downloads one file and returns its path, or None if it is absent or unreachable."""
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        repo, revision, _ = self.name
        try:
            path = hf_hub_download(
                repo, file, revision=revision, local_files_only=bool(self.failure)
            )
        except LocalEntryNotFoundError as error:
            # A mirror's 404 lacks the header by which the client knows that a file is absent.
            response = getattr(error.__cause__, "response", None)
            if getattr(response, "status_code", None) != HTTPStatus.NOT_FOUND:
                self.failure = self.failure or first_line(error.__cause__ or error)
            return None
        except EntryNotFoundError:
            return None
        self.fetched[file] = Path(path)
        return Path(path)

    def fetch_folder(self, main_files: Sequence[str]) -> Path | None:
        """Downloads a model's files, and returns their folder, or None if it has no weights.

        The main file is fetched last, so a cache that holds it also holds the config and tokenizer.
        """
        for file in _SMALL_FILES:
            self.fetch(file)
        self._fetch_code()
        if "config.json" in self.fetched and "format_version" in read_json(
            self.fetched["config.json"]
        ):
            for file in _ADAPTER_FILES:
                self.fetch(f"adapter/{file}")
        if not (main := next(filter(None, map(self.fetch, main_files)), None)):
            return None
        if main.name.endswith(".index.json"):
            shards = sorted(set(read_json(main).get("weight_map", {}).values()))
            if not all(map(self.fetch, shards)):
                return None
        if not all(path.is_relative_to(main.parent) for path in self.fetched.values()):
            raise UserError(f"{self.name.repo} changed during the download. Run the command again.")
        return main.parent

    def _fetch_code(self) -> None:
        """Downloads the Python modules that `model.trust_remote_code` would run, but runs none."""
        configs = (read_json(self.fetched[name]) for name in _CONFIGS if name in self.fetched)
        pending = {module for config in configs for module in _own_modules(config.get("auto_map"))}
        while pending:
            file = f"{pending.pop()}.py"
            if file not in self.fetched and (path := self.fetch(file)):
                pending.update(_RELATIVE_IMPORT.findall(path.read_text(errors="replace")))


def _own_modules(auto_map: object) -> Iterator[str]:
    """Yields the module of each `module.Class` in a config's `auto_map`.

    An entry that contains `--` refers to another repository, and is skipped.
    """
    if isinstance(auto_map, str) and "--" not in auto_map:
        yield auto_map.partition(".")[0]
    elif isinstance(auto_map, dict | list):
        for entry in auto_map.values() if isinstance(auto_map, dict) else auto_map:
            yield from _own_modules(entry)


def _earlier_download(name: HubName) -> Path | None:
    """Returns the cached copy of a file that the repository's newest revision lacks, if any.

    A run that started from the file needs these very weights to resume.
    """
    from huggingface_hub import constants

    if name.revision or not name.file:
        return None
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.repo.replace('/', '--')}", "snapshots")
    copies = filter(Path.is_file, (snapshot / name.file for snapshot in snapshots.glob("*")))
    return max(copies, key=lambda copy: copy.lstat().st_mtime_ns, default=None)


def _newest_of_its_size(missing: str, files: Sequence[str]) -> str | None:
    """Returns the file with the latest date in its name, of the missing file's family and size."""

    def kind(release: re.Match[str]) -> tuple[str, str]:
        return release["family"].lower(), release["size"].lower()

    if not (wanted := _RELEASE.fullmatch(missing)):
        return None
    releases = filter(None, map(_RELEASE.fullmatch, files))
    dated = [(release["date"], release[0]) for release in releases if kind(release) == kind(wanted)]
    return max(dated)[1] if dated else None


def _list_files(name: HubName) -> list[str]:
    from huggingface_hub import list_repo_files

    with suppress(Exception):  # it only adds to a message about another error
        return list_repo_files(name.repo, revision=name.revision)
    return []
