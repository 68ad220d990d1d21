"""Stores examples on disk and reads them through memory maps, so that the ranks share one copy.

    tokens.bin    uint32, or with a vision encoder int64: a token's id times two, plus its kind
    notes.bin     a JSON list for each example: the lengths of its parts, and its labels
    sizes.bin     int64: each example's count of tokens and of bytes of notes
    keys.bin      int64: pairs of an example's number and a key for splitting
    digests.bin   each example's `example_digest`
    origins.bin   int32: the number of the file or data set that each example was read from
    files.bin     a JSON line for each image file: `describe_file`

The format has no version, because the cache's key includes the code that wrote it.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rwkv_rlhf.data.record import Place, Record
from rwkv_rlhf.data.tokenized.digests import example_digest
from rwkv_rlhf.data.tokenized.examples import (
    Example,
    Fork,
    Truncation,
    count_earlier_reasoning,
    encode,
    truncate_and_count,
)
from rwkv_rlhf.data.tokenized.split import split_keys, token_keys
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.support.images import Image
from rwkv_rlhf.text import ChatFormat, as_text
from rwkv_rlhf.text.image_marks import images_in, locate_images
from rwkv_rlhf.text.messages import as_json

PARTS = ("tokens", "notes", "sizes", "keys", "digests", "origins", "files")


class Chunk(NamedTuple):
    """Some tokenised records as the cache stores them, with their counts and their bad records."""

    tokens: bytes
    notes: bytes
    sizes: NDArray[np.int64]
    keys: NDArray[np.int64]  # numbered from the chunk's start
    digests: bytes
    origins: bytes
    files: bytes
    counts: Counter[str]
    problems: list[tuple[Place, str]]


def tokenize_chunk(
    records: Sequence[tuple[Place, Record]], chat_format: ChatFormat, truncation: Truncation
) -> Chunk:
    """Tokenises and truncates some records into the cache's format. Worker processes run this."""
    spans, notes, sizes, keys = [np.empty((0, 2), np.int64)], list[bytes](), [], []
    digests, origins, counts, problems = [], [], Counter[str](), []
    for place, record in records:
        try:
            whole = encode(record, chat_format, truncation.for_reward)
            limit = truncation.max_length
            if chat_format.tools and limit and len(whole.prompt) > limit:
                raise UserError(
                    f"the prompt has over {limit:,} tokens, and a cut would take "
                    "the tools' definitions. Raise data.max_length"
                )
            example = truncate_and_count(whole, truncation, counts)
        except UserError as error:
            problems.append((place, str(error)))
            continue
        count_earlier_reasoning(record, chat_format, counts)
        if example:
            parts = (example.prompt, *example.responses, *(fork.tokens for fork in example.forks))
            asked = example.record and (as_json(record.prompt), record.columns)
            labels = (example.margin, example.characters, example.ranks, example.probability)
            keys += [
                (len(notes), key) for key in split_keys(record) + token_keys(record, whole, example)
            ]
            forks = [(fork.response, fork.start) for fork in example.forks]
            note = [list(map(len, parts)), *labels, asked, forks, example.labels, example.ratings]
            shown = [(digest, image.source) for digest, image in example.images.items()]
            notes.append(json.dumps([*note, shown], default=str).encode())
            sizes.append((example.num_tokens, len(notes[-1])))
            digests.append(example_digest(example))
            origins.append(place[0])
            spans += parts
    dtype = np.int64 if chat_format.image_tokens else np.uint32
    tokens = (np.concatenate(spans) @ [2, 1]).astype(dtype).tobytes()
    images = (x for _, record in records for x in images_in(record.prompt, *record.responses))
    files = b"".join(describe_file(image.source) for image in images if image.may_open_path)
    sized, keyed = (np.array(table, np.int64).reshape(-1, 2) for table in (sizes, keys))
    hashed, read_from = b"".join(digests), np.array(origins, np.int32).tobytes()
    return Chunk(tokens, b"".join(notes), sized, keyed, hashed, read_from, files, counts, problems)


def describe_file(path: str) -> bytes:
    """Returns a JSON line with a file's path, size and modification time, to detect changes."""
    try:
        found = Path(path).stat()
    except (OSError, ValueError):
        return json.dumps([path]).encode() + b"\n"
    return json.dumps([path, found.st_size, found.st_mtime_ns]).encode() + b"\n"


class ExampleStore(Sequence[Example]):
    """A sequence of the examples in a cache folder, or of those that the mask `chosen` selects."""

    def __init__(self, folder: Path, chosen: NDArray[Any] | None = None) -> None:
        self.folder = folder
        self._notes = np.memmap(folder / "notes.bin", np.uint8, "r").view(np.ndarray)
        self._sizes = np.fromfile(folder / "sizes.bin", np.int64).reshape(-1, 2)
        is_wide = (folder / "tokens.bin").stat().st_size == 8 * self._sizes[:, 0].sum()
        dtype = np.int64 if is_wide else np.uint32
        self._tokens = np.memmap(folder / "tokens.bin", dtype, "r").view(np.ndarray)
        self._starts = self._sizes.cumsum(0) - self._sizes
        self._chosen = np.arange(len(self._sizes)) if chosen is None else np.flatnonzero(chosen)

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, index: Any) -> Any:
        (start, at), (length, size) = (
            table[self._chosen[index]] for table in (self._starts, self._sizes)
        )
        *note, images = json.loads(self._notes[at : at + size].tobytes())
        lengths, margin, characters, ranks, chance, asked, places, labels, ratings = note
        tokens = np.stack(np.divmod(self._tokens[start : start + length].astype(np.int64), 2), 1)
        prompt, *responses = np.split(tokens, np.cumsum(lengths[:-1], dtype=int))
        forks = tuple(
            Fork(response, start, responses.pop(len(characters))) for response, start in places
        )
        if asked:
            text = asked[0] if isinstance(asked[0], str) else locate_images(as_text(asked[0]))
            asked = Record(text, (), columns=asked[1])
        return Example(
            prompt,
            tuple(responses),
            margin,
            tuple(characters),
            tuple(ranks),
            chance,
            asked,
            forks,
            tuple(labels),
            tuple(map(tuple, ratings)),
            {digest: Image.checked_earlier(source, digest) for digest, source in images},
        )

    def digest(self) -> str:
        """Returns a hash of the selected examples and their order."""
        digests = np.fromfile(self.folder / "digests.bin", np.uint8).reshape(len(self._sizes), -1)
        return hashlib.sha256(digests[self._chosen].tobytes()).hexdigest()

    def origins(self) -> NDArray[np.int32]:
        """Returns, for each selected example, the index of its source in `Reader.sources`."""
        return np.fromfile(self.folder / "origins.bin", np.int32)[self._chosen]

    def keys(self) -> NDArray[np.int64]:
        """Returns the split keys of all examples in the folder, as an array of shape [keys, 2].

        Each row is an example's index and a key that training and validation data must not share.
        """
        return np.fromfile(self.folder / "keys.bin", np.int64).reshape(-1, 2)
