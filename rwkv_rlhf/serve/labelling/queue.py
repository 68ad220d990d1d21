"""Hands the pairs out to the people who are labelling."""

import random
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import Literal

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.storage.label_database import Answer, LabelDatabase, Pair, Winner

Choice = Literal["left", "right", "tie", "both bad", "skip"]
_RESERVED_SECONDS = 600


class LabelQueue:
    """Assigns pairs of replies to labellers, and records their answers in the database.

    A pair normally goes to one labeller, and to another only if it is skipped. `repeat_fraction` of
    the pairs go to every labeller, to measure agreement.
    """

    def __init__(
        self, database: LabelDatabase, pairs: Sequence[Pair], repeat_fraction: float
    ) -> None:
        self.database, self.order = database, database.add_pairs(pairs)
        self._for_everyone = {
            pair_id
            for pair_id, pair in zip(self.order, pairs, strict=True)
            if int(pair.digest[:8], 16) < repeat_fraction * 16**8
        }
        self._winners: dict[int, dict[str, Winner]] = defaultdict(dict)  # by pair, and person
        for pair_id, labeller, winner in database.answers():
            self._winners[pair_id][labeller] = winner
        self._shown: dict[str, tuple[int, float]] = {}  # to each person: a pair, and since when

    def next_pair(self, labeller: str) -> int | None:
        """Returns the id of the pair to show this labeller, or None if none is available.

        The same pair is returned until they answer it. It is reserved for them for ten minutes.
        """
        now = time.monotonic()
        others = (shown for name, shown in self._shown.items() if name != labeller)
        reserved = {pair_id for pair_id, since in others if now - since < _RESERVED_SECONDS}
        reserved -= self._for_everyone
        free = (pair_id for pair_id in self.pairs_left(labeller) if pair_id not in reserved)
        pair_id = self._shown[labeller][0] if labeller in self._shown else next(free, None)
        if pair_id is not None:
            self._shown[labeller] = pair_id, now
        return pair_id

    def pairs_left(self, labeller: str) -> list[int]:
        """Returns the ids of the pairs that this labeller can still be asked about, in order."""
        return [
            pair_id
            for pair_id in self.order
            if labeller not in (winners := self._winners[pair_id])
            and (pair_id in self._for_everyone or set(winners.values()) <= {"skip"})
        ]

    def count_answers(self, labeller: str) -> int:
        """Returns the number of pairs that this labeller has answered, including skips."""
        return sum(labeller in winners for winners in self._winners.values())

    def is_first_on_left(self, pair_id: int, labeller: str) -> bool:
        """Returns whether this labeller sees the pair's first response on the left.

        The side is random, but stays the same when the page is reloaded.
        """
        return random.Random(f"{pair_id} {labeller}").random() < 0.5

    def answer(self, labeller: str, pair_id: int, choice: Choice, comment: str) -> None:
        """Stores a labeller's choice for a pair, mapping left and right to first and second."""
        first_on_left = self.is_first_on_left(pair_id, labeller)
        winner: Winner
        if choice == "left" or choice == "right":
            winner = "first" if (choice == "left") == first_on_left else "second"
        else:
            winner = choice
        if self._winners[pair_id].get(labeller, winner) != winner:
            raise UserError(f"{labeller} answered this pair differently in another tab. Reload.")
        self.database.add_answer(Answer(pair_id, labeller, winner), comment, first_on_left)
        self._winners[pair_id][labeller] = winner
        self._shown.pop(labeller, None)

    def undo(self, labeller: str) -> str:
        """Undoes the labeller's last answer, and returns its comment. That pair is shown next."""
        if not (last := self.database.undo_last(labeller)):
            return ""
        pair_id, comment = last
        self._winners[pair_id].pop(labeller, None)
        self._shown[labeller] = pair_id, time.monotonic()
        return comment

    def agreement(self) -> tuple[int, int]:
        """Returns (agreements, comparisons), over every two labellers who answered the same pair.

        Skips are not counted.
        """
        given = ([x for x in own.values() if x != "skip"] for own in self._winners.values())
        same = [one == other for own in given for one, other in combinations(own, 2)]
        return sum(same), len(same)
