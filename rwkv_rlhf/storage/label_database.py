"""The SQLite database in which the `label` command stores answers. No answer is ever deleted."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.support.json_files import check_format

FORMAT_VERSION = 1
SUFFIXES = (".db", ".sqlite", ".sqlite3")
_APPLICATION_ID = int.from_bytes(b"RWKV")
# Users keep these files, so no name here may change.
_SCHEMA = f"""
BEGIN IMMEDIATE;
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
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""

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


class Answer(NamedTuple):
    """One labeller's verdict on one pair, which has not been undone."""

    pair_id: int
    labeller: str
    winner: Winner


class LabelDatabase:
    """Stores pairs of responses and the labellers' answers in an SQLite file.

    Each change is committed before its method returns. Use it from one thread at a time.
    """

    def __init__(self, path: Path, create: bool = False) -> None:
        is_new = create and not (path.exists() and path.stat().st_size)
        try:
            if is_new:
                path.touch()  # SQLite would leave out the group's write bit, whatever the umask
            uri = f"{path.absolute().as_uri()}?mode=rw"
            self._connection = sqlite3.connect(uri, 30, uri=True, check_same_thread=False)
            if is_new:
                self._connection.executescript(_SCHEMA)
            application, version = (
                self._connection.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("application_id", "user_version")
            )
        except (OSError, sqlite3.Error) as error:
            raise UserError(f"Cannot open {path} as a label database: {error}.") from error
        if application != _APPLICATION_ID:
            raise UserError(f"{path} is not from `rwkv-rlhf label`, and is left as it is.")
        check_format(path, version, FORMAT_VERSION)

    def add_pairs(self, pairs: Sequence[Pair]) -> list[int]:
        """Inserts pairs and returns their ids. A known pair keeps its id and its response order."""
        insert = "INSERT OR IGNORE INTO pairs (digest, prompt, first, second) VALUES (?, ?, ?, ?)"
        rows = [(pair.digest, *map(json.dumps, pair)) for pair in pairs]
        with self._connection:
            self._connection.executemany(insert, rows)
        ids = dict(self._connection.execute("SELECT digest, id FROM pairs"))
        return [ids[digest] for digest, *_ in rows]

    def pair(self, pair_id: int) -> Pair | None:
        """Returns the pair with this id, or None if there is none."""
        select = "SELECT prompt, first, second FROM pairs WHERE id = ?"
        row = self._connection.execute(select, [pair_id]).fetchone()
        return Pair(*map(json.loads, row)) if row else None

    def answers(self) -> list[Answer]:
        """Returns all answers that have not been undone, oldest first."""
        select = "SELECT pair_id, labeller, winner FROM labels WHERE NOT undone ORDER BY id"
        return list(map(Answer._make, self._connection.execute(select)))

    def answered_digests(self) -> set[str]:
        """Returns the digests of the pairs that have at least one answer that is not undone."""
        select = "SELECT digest FROM pairs JOIN labels ON pairs.id = pair_id WHERE NOT undone"
        return {digest for (digest,) in self._connection.execute(select)}

    def add_answer(self, answer: Answer, comment: str, first_on_left: bool) -> None:
        """Stores an answer, and marks the labeller's earlier answer to the same pair as undone."""
        insert = """INSERT INTO labels (pair_id, labeller, winner, comment, first_on_left)
            VALUES (?, ?, ?, ?, ?)"""
        with self._connection:
            self._mark_undone(answer.pair_id, answer.labeller)
            self._connection.execute(insert, [*answer, comment, first_on_left])

    def undo_last(self, labeller: str) -> tuple[int, str] | None:
        """Undoes the labeller's newest answer, and returns its pair id and comment, or None."""
        select = """SELECT pair_id, comment FROM labels WHERE labeller = ? AND NOT undone
            ORDER BY id DESC"""
        with self._connection:
            if last := self._connection.execute(select, [labeller]).fetchone():
                self._mark_undone(last[0], labeller)
        return (last[0], last[1]) if last else None

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yields a row of preference training data for each answer that is not a skip or undone."""
        select = """SELECT prompt, first, second, winner, labeller, comment, created
            FROM labels JOIN pairs ON pairs.id = pair_id
            WHERE NOT undone AND winner != 'skip' ORDER BY labels.id"""
        names = ("prompt", "response_a", "response_b", "winner", "labeller", "comment", "created")
        for row in self._connection.execute(select).fetchall():
            yield dict(zip(names, [*map(json.loads, row[:3]), *row[3:]], strict=True))

    def close(self) -> None:
        """Closes the connection. All changes have already been committed."""
        self._connection.close()

    def _mark_undone(self, pair_id: int, labeller: str) -> None:
        update = "UPDATE labels SET undone = 1 WHERE pair_id = ? AND labeller = ?"
        self._connection.execute(update, [pair_id, labeller])
