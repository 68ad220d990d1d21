"""Tokenises a data set once, in parallel, and caches it.

The first rank to arrive builds the cache, and the other ranks wait for it.
"""

import hashlib
import json
import multiprocessing
import os
import pickle
import re
import shutil
import sys
import tempfile
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import fields
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rwkv_rlhf import console
from rwkv_rlhf.data.schemas.reader import Reader
from rwkv_rlhf.data.tokenized.examples import Truncation
from rwkv_rlhf.data.tokenized.store import PARTS, Chunk, describe_file, tokenize_chunk
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.run import DataOptions, ReadOptions
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.storage.ownership import list_files
from rwkv_rlhf.text import ChatFormat

_CHUNK, _CHUNK_WITH_IMAGES, _MAX_WORKERS = 1000, 50, 8
_job: tuple[ChatFormat, Truncation]  # workers inherit it, as a tokenizer may not be picklable


def cache_folder(options: DataOptions) -> Path:
    """Returns the cache folder, creating it if needed: `data.cache_dir`, or one in `~/.cache`."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(options.cache_dir).expanduser() if options.cache_dir else home / "rwkv_rlhf/data"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"Cannot write to {folder}: {error.strerror}. Set data.cache_dir."
        ) from error
    return folder


def load_or_build_cache(
    reader: Reader, chat_format: ChatFormat, truncation: Truncation, options: DataOptions
) -> tuple[Path, dict[str, Any]]:
    """Tokenises the reader's records into the cache, unless they are there already.

    Returns the cache entry's folder and its `about.json`, which holds counts, remarks and the
    template that was chosen.
    """
    folder = cache_folder(options) / _key(reader, chat_format, truncation, options)
    with FileLock(folder.with_suffix(".lock")):
        if not _is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            try:
                with atomic.naming_failures(folder):
                    _build(folder, reader, chat_format, truncation, options)
            except BaseException:
                shutil.rmtree(folder)
                raise
    return folder, json.loads((folder / "about.json").read_text())


def cache_entries(folder: Path) -> dict[Path, int]:
    """Returns the size in bytes of each cache entry in the folder. Other files are ignored."""
    entries = {}
    own_files = {"about.json", *(f"{part}.bin" for part in PARTS)}
    for path in sorted(folder.iterdir()):
        if re.fullmatch(r"reference-[0-9a-f]{32}\.safetensors", path.name):
            entries[path] = path.stat().st_size
        elif (
            re.fullmatch("[0-9a-f]{32}", path.name)
            and path.is_dir()
            and list_files(path) <= own_files
        ):
            entries[path] = sum(file.stat().st_size for file in path.iterdir())
    return entries


def remove_cache_entry(path: Path) -> bool:
    """Deletes a cache entry and returns True, or returns False if a run is building it."""
    lock_file = path.with_suffix(".lock")
    try:
        with FileLock(lock_file).acquire(blocking=False):
            atomic.remove_atomically(path)
            lock_file.unlink()
    except Timeout:
        return False
    return True


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / "about.json").read_text())["sizes"]
        if any((folder / f"{part}.bin").stat().st_size != sizes[part] for part in PARTS):
            return False
        with (folder / "files.bin").open("rb") as lines:
            return all(describe_file(json.loads(line)[0]) == line for line in lines)
    except (OSError, ValueError):
        return False


def _key(
    reader: Reader, chat_format: ChatFormat, truncation: Truncation, options: DataOptions
) -> str:
    tokenizer, package = chat_format.tokenizer, Path(__file__).parents[2]
    settings: list[Any] = [
        [(x.digest(), x.position, x.columns, x.group) for x in reader.sources],
        reader.kind.name,
        reader.kind.attributes,
        truncation,
    ]
    settings += [getattr(options, field.name) for field in fields(ReadOptions)]
    settings += [
        options.template,
        chat_format.as_stored(),
        chat_format.tools,
        tokenizer.name,
        tokenizer.special_tokens,
    ]
    if chat_format.image_tokens:
        settings += [chat_format.image_tokens, [x.folder.absolute() for x in reader.sources]]
    code = map(
        Path.read_bytes, sorted([*package.glob("data/**/*.py"), *package.glob("text/**/*.py")])
    )
    everything = b"".join([repr(settings).encode(), *tokenizer.files().values(), *code])
    return hashlib.sha256(everything).hexdigest()[:32]


def _build(
    folder: Path,
    reader: Reader,
    chat_format: ChatFormat,
    truncation: Truncation,
    options: DataOptions,
) -> None:
    with ExitStack() as stack:
        # All records are read first, to check them and to choose the template. They wait on disk.
        waiting = stack.enter_context(tempfile.TemporaryFile(dir=folder))
        reader.decodes_images = False
        size = _CHUNK_WITH_IMAGES if chat_format.image_tokens else _CHUNK
        records, chunks, has_roles, columns = iter(reader), 0, False, dict[str, None]()
        while chunk := list(islice(records, size)):
            for _, record in chunk:
                has_roles |= record.has_roles
                columns |= dict.fromkeys(record.columns or ())
            pickle.dump(chunk, waiting)
            chunks += 1
        reader.check_bad_records()
        chat_format = chat_format.resolve(options.template, has_roles)

        waiting.seek(0)
        files = {part: stack.enter_context((folder / f"{part}.bin").open("wb")) for part in PARTS}
        count, counts = 0, Counter(reader.notes)
        work = (pickle.load(waiting) for _ in range(chunks))
        tokenized = _in_parallel(work, chunks, chat_format, truncation)
        for made in console.progress("Tokenising, once", "chunks", chunks, tokenized):
            for place, cause in made.problems:
                reader.reject(place, cause)
            keys = made.keys + (count, 0)  # noqa: RUF005
            written = (made.tokens, made.notes, made.sizes.tobytes(), keys.tobytes(), made.digests)
            for part, data in zip(PARTS, (*written, made.origins, made.files), strict=True):
                files[part].write(data)
            count += len(made.sizes)
            counts.update(made.counts)
        sizes = {part: file.tell() for part, file in files.items()}
    about = {
        "count": count,
        "template": chat_format.template,
        "counts": +counts,
        "columns": list(columns),
        "schemas": list(reader.schemas),
        "remarks": reader.remarks(),
        "left_out": reader.check_bad_records(),
        "sizes": sizes,
    }
    (folder / "about.json").write_text(json.dumps(about))


def _in_parallel(
    work: Iterable[Any], chunks: int, chat_format: ChatFormat, truncation: Truncation
) -> Iterator[Chunk]:
    """Tokenises chunks in worker processes and yields them in order, holding few at a time."""
    global _job
    _job = (chat_format, truncation)
    if sys.platform != "linux" or chunks < 4:
        yield from map(_work, work)
        return
    chat_format.tokenizer.encode("loaded before the fork")
    workers = min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        pending = deque[Future[Chunk]]()
        for job in work:
            pending.append(pool.submit(_work, job))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _work(records: Any) -> Chunk:
    return tokenize_chunk(records, *_job)
