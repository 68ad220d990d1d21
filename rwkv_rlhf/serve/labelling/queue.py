"""Hands the pairs out to the people who are labelling, and keeps each one's history."""

import random
import time
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Literal

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.storage.label_database import Answer, LabelDatabase, Pair, Winner

Choice = Literal["left", "right", "tie", "both bad", "skip"]
RESERVED_SECONDS = 600


@dataclass(eq=False)
class Labeller:
    """One person, and the history of their answers."""

    name: str  # as they first wrote it
    # Their newest answer to each pair, in the order in which they first answered the pairs.
    history: dict[int, Answer] = field(default_factory=dict)
    actions: int = 0  # how many answers and undos they have made

    @property
    def standing(self) -> list[Answer]:
        """The answers that are not undone."""
        return [answer for answer in self.history.values() if not answer.undone]

    @property
    def reopened(self) -> list[int]:
        """The ids of the pairs whose answers were undone, in the order to answer them again."""
        return [answer.pair_id for answer in self.history.values() if answer.undone]

    def sees_first_on_left(self, pair_id: int) -> bool:
        """Returns whether the pair's first response is on the left: at random, but always alike."""
        if earlier := self.history.get(pair_id):
            return bool(earlier.first_on_left)
        return random.Random(f"{pair_id} {self.name}").random() < 0.5

    def earlier_choice(self, pair_id: int) -> Choice | None:
        """Returns the button that they last chose for a pair, if any."""
        if not (earlier := self.history.get(pair_id)):
            return None
        if earlier.winner == "first" or earlier.winner == "second":
            return "left" if (earlier.winner == "first") == earlier.first_on_left else "right"
        return earlier.winner


class LabelQueue:
    """Assigns pairs of replies to labellers, and records their answers in the database.

    A pair normally goes to one labeller, and to another only if it is skipped. `repeat_fraction` of
    the pairs go to every labeller, to measure agreement. All of its state is in the database, so a
    restart changes nothing.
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
        self._labellers: dict[str, Labeller] = {}
        for answer in database.answers():
            labeller = self.labeller(answer.labeller)
            labeller.history[answer.pair_id] = answer
            labeller.actions += 1 + answer.undone
        self._shown = {self.labeller(name): shown for name, shown in database.shown().items()}

    def labeller(self, name: str) -> Labeller:
        """Returns the person with this name, whatever its case, spacing or Unicode form."""
        key = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
        return self._labellers.setdefault(key, Labeller(name))

    def next_pair(self, labeller: Labeller) -> int | None:
        """Returns the id of the pair to show this labeller, or None if none is available.

        The same pair is returned until they answer it. It is reserved for them, with those that
        they have reopened, until they have been away for ten minutes.
        """
        now, reserved = time.time(), set[int]()
        for other, (pair_id, since) in self._shown.items():
            if other is not labeller and now - since < RESERVED_SECONDS:
                is_answered = pair_id in other.history
                reserved.update(other.reopened, () if is_answered else [pair_id])
        reserved -= self._for_everyone
        free = [pair_id for pair_id in self.pairs_left(labeller) if pair_id not in reserved]
        free.sort(key=lambda pair_id: pair_id != self._shown.get(labeller, [None])[0])
        if (chosen := next(iter(labeller.reopened or free), None)) is not None:
            self.database.mark_shown(labeller.name, chosen, now)
            self._shown[labeller] = chosen, now
        return chosen

    def pairs_left(self, labeller: Labeller) -> list[int]:
        """Returns the ids of the pairs that this labeller can still be asked about, in order."""
        taken = self._verdicts().keys() - self._for_everyone
        new = (x for x in self.order if x not in labeller.history and x not in taken)
        return [*labeller.reopened, *new]

    def answer(self, labeller: Labeller, pair_id: int, choice: Choice, comment: str) -> None:
        """Stores a labeller's choice for a pair, mapping left and right to first and second."""
        if (earlier := labeller.history.get(pair_id)) and not earlier.undone:
            raise UserError(f"{labeller.name} has answered this pair already. Reload the page.")
        first_on_left = labeller.sees_first_on_left(pair_id)
        winner: Winner
        if choice == "left" or choice == "right":
            winner = "first" if (choice == "left") == first_on_left else "second"
        else:
            winner = choice
        name = earlier.labeller if earlier else labeller.name  # a file may hold several spellings
        answer = Answer(pair_id, name, winner, comment, first_on_left)
        self.database.add_answer(answer)
        labeller.history[pair_id] = answer
        labeller.actions += 1

    def undo(self, labeller: Labeller) -> None:
        """Undoes the labeller's last answer, if there is one. That pair is shown next."""
        for last in labeller.standing[-1:]:
            self.database.undo(last)
            labeller.history[last.pair_id] = last._replace(undone=True)
            labeller.actions += 1

    def agreement(self) -> tuple[int, int]:
        """Returns (agreements, comparisons), over every two labellers who judged the same pair."""
        same = [a == b for given in self._verdicts().values() for a, b in combinations(given, 2)]
        return sum(same), len(same)

    def _verdicts(self) -> dict[int, list[Winner]]:
        """Returns, by pair, the answers that are neither skips nor undone."""
        verdicts: dict[int, list[Winner]] = defaultdict(list)
        for labeller in self._labellers.values():
            for answer in labeller.standing:
                if answer.winner != "skip":
                    verdicts[answer.pair_id].append(answer.winner)
        return verdicts
