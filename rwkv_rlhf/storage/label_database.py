"""The SQLite database in which the `label` command stores answers. No answer is ever deleted."""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rwkv_rlhf import console
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.support.images import Image, as_image
from rwkv_rlhf.support.json_files import check_format

FORMAT_VERSION = 2
SUFFIXES = (".db", ".sqlite", ".sqlite3")
_APPLICATION_ID = int.from_bytes(b"RWKV")
_IMAGE_PREFIX = "sha256:"  # a message refers to a row of `images` by this and the row's digest
# Users keep these files, so no name here may change. Each script makes one version from the last.
_MIGRATIONS = (
    f"""
    CREATE TABLE pairs (
        id INTEGER PRIMARY KEY,
        digest TEXT NOT NULL UNIQUE,
        prompt TEXT NOT NULL,  -- as JSON, of text or of messages, as are the two responses
        first TEXT NOT NULL,
        second TEXT NOT NULL
    );
    CREATE TABLE labels (
        id INTEGER PRIMARY KEY,
        pair_id INTEGER NOT NULL REFERENCES pairs,
        labeller TEXT NOT NULL,
        winner TEXT NOT NULL CHECK (winner IN ('first', 'second', 'tie', 'both bad', 'skip')),
        comment TEXT NOT NULL,
        first_on_left INTEGER NOT NULL,
        created TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ')),
        undone INTEGER NOT NULL DEFAULT 0
    );
    CREATE UNIQUE INDEX one_answer ON labels (pair_id, labeller) WHERE NOT undone;
    PRAGMA application_id = {_APPLICATION_ID};
    """,
    """
    CREATE TABLE images (digest TEXT PRIMARY KEY, bytes BLOB NOT NULL);
    CREATE TABLE shown (
        labeller TEXT PRIMARY KEY,
        pair_id INTEGER NOT NULL REFERENCES pairs,
        since REAL NOT NULL  -- in seconds from 1970
    );
    """,
)

Winner = Literal["first", "second", "tie", "both bad", "skip"]


class Pair(NamedTuple):
    """A prompt and two responses to compare. Each is a string or a list of messages."""

    prompt: Any
    first: Any
    second: Any

    @property
    def digest(self) -> str:
        """Returns a hash that identifies the pair, whatever the order of its two responses."""
        texts = [json.dumps(part, sort_keys=True) for part in self]
        return hashlib.sha256("\n".join([texts[0], *sorted(texts[1:])]).encode()).hexdigest()

    def map_images(self, change: Callable[[str], str]) -> "Pair":
        """Returns the pair with `change` applied to the source of each of its images."""

        def changed(turn: dict[str, Any]) -> dict[str, Any]:
            return turn | {"images": [*map(change, turn["images"])]} if "images" in turn else turn

        return Pair(*(part if isinstance(part, str) else [*map(changed, part)] for part in self))


class Answer(NamedTuple):
    """One labeller's verdict on one pair."""

    pair_id: int
    labeller: str
    winner: Winner
    comment: str
    first_on_left: bool
    undone: bool = False


class LabelDatabase:
    """Stores pairs of responses, their images and the labellers' answers in an SQLite file.

    Each change is committed before its method returns. Use it from one thread at a time.
    """

    def __init__(self, path: Path, for_writing: bool = False) -> None:
        """Opens the database. Only `for_writing` is it created, or migrated to the new format."""
        is_new = for_writing and not (path.exists() and path.stat().st_size)
        self._unsaved: dict[str, Image] = {}  # by reference
        try:
            if is_new:
                path.touch()  # SQLite would leave out the group's write bit, whatever the umask
            uri = f"{path.absolute().as_uri()}?mode=rw"
            self._connection = sqlite3.connect(uri, 30, uri=True, check_same_thread=False)
            application, version = (
                self._connection.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("application_id", "user_version")
            )
            if not is_new:
                if application != _APPLICATION_ID:
                    raise UserError(f"{path} is not from `rwkv-rlhf label`, and is left as it is.")
                check_format(path, version, FORMAT_VERSION)
            if for_writing:
                self._migrate(version)
        except (OSError, sqlite3.Error) as error:
            raise UserError(f"Cannot open {path} as a label database: {error}.") from error

    def refer_to(self, image: Image) -> str:
        """Returns the source under which a pair names an image, which depends only on its bytes.

        The image is copied into the database when its pair is first shown.
        """
        self._unsaved[reference := _IMAGE_PREFIX + hashlib.sha256(image.read()).hexdigest()] = image
        return reference

    def with_inline_images(self, pair: Pair) -> Pair:
        """Returns a pair that has been shown, with its stored images as data URIs."""

        def inline(source: str) -> str:
            if not source.startswith(_IMAGE_PREFIX):
                return source  # a path, from version 1
            select = "SELECT bytes FROM images WHERE digest = ?"
            digest = source.removeprefix(_IMAGE_PREFIX)
            return as_image(self._connection.execute(select, [digest]).fetchone()[0]).source

        return pair.map_images(inline)

    def add_pairs(self, pairs: Sequence[Pair]) -> list[int]:
        """Inserts pairs and returns their ids. A known pair keeps its id and its response order."""
        insert = "INSERT OR IGNORE INTO pairs (digest, prompt, first, second) VALUES (?, ?, ?, ?)"
        rows = [(pair.digest, *map(json.dumps, pair)) for pair in pairs]
        with self._connection:
            self._connection.executemany(insert, rows)
        ids = dict(self._connection.execute("SELECT digest, id FROM pairs"))
        return [ids[digest] for digest, *_ in rows]

    def pair(self, pair_id: int) -> Pair:
        """Returns the pair with this id. Raises UserError if there is none."""
        select = "SELECT prompt, first, second FROM pairs WHERE id = ?"
        if not (row := self._connection.execute(select, [pair_id]).fetchone()):
            raise UserError("This pair is not in the server's database. Reload the page.")
        return Pair(*map(json.loads, row))

    def started_pairs(self) -> dict[int, Pair]:
        """Returns, by id, the pairs that someone has answered, even if that was undone."""
        ids = self._connection.execute("SELECT DISTINCT pair_id FROM labels").fetchall()
        return {pair_id: self.pair(pair_id) for (pair_id,) in ids}

    def shown(self) -> dict[str, tuple[int, float]]:
        """Returns, for each labeller, the pair that they were last shown and when that was."""
        rows = self._connection.execute("SELECT labeller, pair_id, since FROM shown")
        return {labeller: (pair_id, since) for labeller, pair_id, since in rows}

    def mark_shown(self, labeller: str, pair_id: int, now: float) -> None:
        """Records that a labeller is looking at a pair, and stores the pair's images."""
        with self._connection:
            self.pair(pair_id).map_images(self._save_image)
            self._connection.execute(
                "REPLACE INTO shown VALUES (?, ?, ?)", [labeller, pair_id, now]
            )

    def answers(self) -> list[Answer]:
        """Returns all answers, including those that were undone, oldest first."""
        select = f"SELECT {', '.join(Answer._fields)} FROM labels ORDER BY id"
        return list(map(Answer._make, self._connection.execute(select)))

    def add_answer(self, answer: Answer) -> None:
        """Stores an answer, and the images of its pair."""
        insert = f"INSERT INTO labels ({', '.join(Answer._fields)}) VALUES (?, ?, ?, ?, ?, ?)"
        with self._connection:
            self.pair(answer.pair_id).map_images(self._save_image)
            self._connection.execute(insert, answer)

    def undo(self, answer: Answer) -> None:
        """Marks an answer as undone."""
        update = "UPDATE labels SET undone = 1 WHERE pair_id = ? AND labeller = ?"
        with self._connection:
            self._connection.execute(update, [answer.pair_id, answer.labeller])

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yields a row of preference data for each answer that is not undone.

        A skip has a row only if it has a comment. Readers of training data leave that row out.
        """
        select = """SELECT pair_id, winner, labeller, comment, created FROM labels
            WHERE NOT undone AND (winner != 'skip' OR comment != '') ORDER BY id"""
        names = ("prompt", "response_a", "response_b", "winner", "labeller", "comment", "created")
        for pair_id, *answer in self._connection.execute(select).fetchall():
            pair = self.with_inline_images(self.pair(pair_id))
            yield dict(zip(names, [*pair, *answer], strict=True))

    def close(self) -> None:
        """Closes the connection. All changes have already been committed."""
        self._connection.close()

    def _save_image(self, reference: str) -> str:
        if image := self._unsaved.get(reference):
            digest = reference.removeprefix(_IMAGE_PREFIX)
            select = "SELECT 1 FROM images WHERE digest = ?"
            if not self._connection.execute(select, [digest]).fetchone():
                self._connection.execute("INSERT INTO images VALUES (?, ?)", [digest, image.read()])
        return reference

    def _migrate(self, version: int) -> None:
        """Adds the newer tables, and copies in the images that answered pairs name by path.

        A pair whose image is missing keeps its path, and is tried again the next time.
        """
        if script := "".join(_MIGRATIONS[version:]):
            self._connection.executescript(
                f"BEGIN IMMEDIATE; {script} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"
            )
        failures = []
        for pair_id, pair in self.started_pairs().items():
            try:
                if (copied := pair.map_images(self._as_reference)) != pair:
                    self._replace_pair(pair_id, copied)
            except UserError as error:
                failures.append(error)
        if failures:
            console.info(
                f"The images of {len(failures):,} answered pairs are not in the database, as "
                f"{failures[0]}. Put them back, and run this command again.",
                "yellow",
            )

    def _as_reference(self, source: str) -> str:
        is_stored = source.startswith(_IMAGE_PREFIX)
        return source if is_stored else self.refer_to(Image(source, may_open_path=True))

    def _replace_pair(self, pair_id: int, pair: Pair) -> None:
        with self._connection:
            pair.map_images(self._save_image)
            update = "UPDATE pairs SET prompt = ?, first = ?, second = ? WHERE id = ?"
            self._connection.execute(update, [*map(json.dumps, pair), pair_id])
            # Another pair has this digest if it named the same image by another path.
            update = "UPDATE OR IGNORE pairs SET digest = ? WHERE id = ?"
            self._connection.execute(update, [pair.digest, pair_id])
