"""Names on the Hugging Face hub, and downloads of models from there."""

import re
from collections.abc import Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from rwkv_rlhf.errors import UserError, join_first

_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/\w+|[\w.-]+))?"
    r"(?:[/:](?P<file>.+\.\w+))?"
)
_SMALL_FILES = ["config.json", "tokenizer*.json", "rwkv_vocab*.txt", "special_tokens_map.json"]
_SMALL_FILES += ["chat_template.jinja", "tokenizer.model", "vocab.*", "merges.txt", "*.py"]
_SMALL_FILES += ["generation_config.json"]


class HubName(NamedTuple):
    """`owner/repo`, then perhaps `@revision`, then perhaps `/file`."""

    repo: str
    revision: str | None
    file: str | None


def parse_hub_name(text: str) -> HubName | None:
    """None if it cannot be one."""
    match = _NAME.fullmatch(text)
    return HubName(**match.groupdict()) if match else None


def download(name: HubName, wanted: Sequence[list[str]]) -> Path:
    """The named file; or a folder with the first of the `wanted` patterns that matches there."""
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import EntryNotFoundError

    if name.file:
        try:
            return Path(hf_hub_download(name.repo, name.file, revision=name.revision))
        except EntryNotFoundError:
            files = _list_files(name)
            if not files or name.file in files:  # it is the connection that has failed
                raise
        nearest = get_close_matches(name.file, files, n=len(files), cutoff=0)
        raise UserError(
            f"The hub repository {name.repo} has no {name.file}. It has: {join_first(nearest, 20)}."
        )
    for patterns in wanted:
        allowed = [*_SMALL_FILES, *patterns]
        folder = Path(snapshot_download(name.repo, revision=name.revision, allow_patterns=allowed))
        if any(folder.glob(patterns[0])):
            return folder
    listing = f", of {join_first(files, 20)}" if (files := _list_files(name)) else ""
    raise UserError(
        f"The hub repository {name.repo} has no standard file. Name one: {name.repo}/FILE{listing}"
    )


def _list_files(name: HubName) -> list[str]:
    from huggingface_hub import list_repo_files

    with suppress(Exception):  # it only adds to a message about another error
        return list_repo_files(name.repo, revision=name.revision)
    return []
