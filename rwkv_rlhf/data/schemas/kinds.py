"""Defines the kinds of data that commands need, and which schemas each kind may be read from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import cycle, pairwise

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.schemas.attributes import numeric_columns, read_ratings
from rwkv_rlhf.data.schemas.columns import format_columns
from rwkv_rlhf.data.schemas.definitions import (
    GENERATED,
    MAX_RANKED,
    SCHEMAS,
    TOO_MANY_RANKED,
    Content,
    sampled_order,
    schemas_with,
)
from rwkv_rlhf.data.schemas.fields import Fields
from rwkv_rlhf.data.schemas.labels import are_both_bad, thumbs
from rwkv_rlhf.data.schemas.paths import search
from rwkv_rlhf.data.schemas.rated_rows import THUMBS_DOWN
from rwkv_rlhf.data.schemas.suggestions import columns_option, suggest_option
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.text import Text, as_text
from rwkv_rlhf.text.messages import Turns, as_messages, split_prefill
from rwkv_rlhf.text.templates.renderer import join_prefill


class LeftOut(Exception):
    """Raised for a valid row that has nothing to teach.

    The message is shown after the count of such rows, as in "3 left out, as deleted".
    """


@dataclass(frozen=True, eq=False)
class DatasetKind:
    """A kind of data that a command needs, such as preferences, and how rows are read as it."""

    name: str
    schemas: Sequence[str]  # the first that fits is taken
    example_roles: str
    finish: Callable[[Record, Fields], Record | None] = lambda record, _: record
    attributes: tuple[str, ...] = ()  # the names of the rated attributes, for ratings

    def read(self, row: Fields) -> tuple[str, list[Record]]:
        """Returns the name of the schema that fits the row, and the row's records.

        Raises UserError for a bad row, and LeftOut for a valid row that has nothing to teach.
        """
        if row.layout:
            self._check_layout(row)
        read = SCHEMAS[schema := self.schema(row)].read(row)
        records = [read] if isinstance(read, Record) else read[: 1 if self is PROMPT_ONLY else None]
        finished = (self.finish(record, row) for record in _with_cut_off(records, row))
        return schema, [record for record in finished if record]

    def schema(self, row: Fields) -> str:
        """Returns the name of the schema that fits the row. Raises UserError if none does."""
        if self is SCORABLE and _is_generated(row):
            return GENERATED
        if not (name := _first_fit(self, tuple(row.names), tuple(row.options.columns))):
            raise UserError(self._explain_no_schema(row))
        return name

    def _check_layout(self, row: Fields) -> None:
        assert row.layout
        row.read.update(row.layout.markers)
        for when, reason, kinds in row.layout.omissions:
            if (PREFERENCE if self is UNPAIRED else self).name in kinds and search(when, row.row):
                raise LeftOut(f"left out, as {reason}")
        if "steps" in row.names and self not in (STEPWISE, PROMPT_ONLY):
            raise UserError(
                f"these are {row.layout.name}, which rate the steps of one response, and this "
                f"command needs {self.name}"
            )
        if row.layout.ratings and not row.is_named("score") and self in (PREFERENCE, SUPERVISED):
            given = row.options.columns
            raise UserError(
                "it has several ratings. Name the one that ranks the responses: "
                f"{columns_option(given | {'score': row.layout.ratings[0]})}. For SFT on every "
                f"response, however it is rated: {columns_option(given | {'score': None})}"
            )

    def _explain_no_schema(self, row: Fields) -> str:
        guess = suggest_option(row, 2 if self is PREFERENCE else 1)
        if row.names.keys() >= {"first", "second"}:
            option = guess or "--data.columns '{label: NAME}'"
            return f"nothing says which response won. Name that column: {option}"
        roles = self.example_roles.split()
        named = ", ".join(f"{role}: NAME" for role in dict.fromkeys(["prompt", *roles]))
        fix = (
            f"Name yours, perhaps with {guess}"
            if guess
            else f"Name yours: --data.columns '{{{named}}}'"
        )
        if not row.names and not guess:
            numbers = ", ".join(f"{role}: {number}" for number, role in enumerate(roles, 1))
            fix += f". If the file has no header, say where each is, such as '{{{numbers}}}'"
        return f"no {self.name} are found in the columns {format_columns(row.row)}. {fix}"


@lru_cache(maxsize=256)
def _first_fit(kind: DatasetKind, roles: tuple[str, ...], named: tuple[str, ...]) -> str | None:
    """Returns the first schema that fits the roles, preferring those whose roles the user named."""
    fitting = {name: set(SCHEMAS[name].roles.split()) for name in kind.schemas}
    fitting = {name: needed for name, needed in fitting.items() if needed.issubset(roles)}
    return max(fitting, key=lambda name: len(fitting[name].intersection(named)), default=None)


def _is_generated(row: Fields) -> bool:
    return bool(row.layout and "finish_reasons" in row.layout.has)


def _with_cut_off(records: list[Record], row: Fields) -> list[Record]:
    """Marks the responses that `generate` cut off, in whichever order the schema has put them."""
    if not (_is_generated(row) and any(record.responses for record in records)):
        return records
    texts, reasons = (search(f"parse({name})", row.row) for name in ("responses", "finish_reasons"))
    if not (isinstance(texts, list) and isinstance(reasons, list) and len(texts) == len(reasons)):
        raise UserError("it needs one of its finish_reasons for each of its responses")
    row.read.add("finish_reasons")

    def last_turn(text: Text) -> Turns:
        return as_messages(text, "assistant")[-1:]

    # Responses with equal text take their flags in the records' order: by score, then by position.
    by_text: dict[Turns, list[bool]] = {}
    for at in sampled_order(row, len(texts)):
        by_text.setdefault(last_turn(as_text(texts[at])), []).append(reasons[at] != "stop")
    pending = {text: cycle(flags) for text, flags in by_text.items()}

    def marked(record: Record) -> Record:
        flags = tuple(x in pending and next(pending[x]) for x in map(last_turn, record.responses))
        return record._replace(cut_off=flags) if any(flags) else record

    return list(map(marked, records))


def is_single_reply(row: Fields) -> bool:
    """Tells whether the row has one reply, so that a label or score is not about a comparison."""
    is_pair = "rejected" in row.names and not isinstance(row.peek("rejected"), bool)
    return not is_pair and row.names.keys().isdisjoint(("first", "responses", "ranking"))


def _as_preference(record: Record, row: Fields) -> Record:
    if len(record.responses) > MAX_RANKED:
        raise UserError(TOO_MANY_RANKED)
    if len(record.responses) < 2 and not row.names.keys() >= {"response", "score"}:
        is_labelled = "label" in row.names or thumbs(row)
        kind = "a reply that is labelled by itself" if is_labelled else "one response"
        fix = (
            f". Name the columns, perhaps with {guess}" if (guess := suggest_option(row, 2)) else ""
        )
        if not fix and (rated := numeric_columns(row)):
            fix = f". If {format_columns(rated)} are ratings, rm learns those in --rm.attributes"
        raise UserError(f"it has {kind}, and a preference needs two to compare{fix}")
    if len(record.responses) < 2 and not (record.prompt or row.peek("images")):
        raise UserError("the prompt is empty, so nothing says what to compare the response with")
    return record


def _as_supervised(record: Record, row: Fields) -> Record | None:
    """Returns the record with only its best response that was not cut off, for SFT.

    Returns None if the responses were sampled and all are cut off, or the best is empty.
    """
    if are_both_bad(row) or (not record.document and is_single_reply(row) and thumbs(row) == "bad"):
        raise LeftOut(THUMBS_DOWN)
    cut_off = record.cut_off or (False,)
    row.notes["replies left out, as they were cut off"] += sum(cut_off)
    if all(cut_off):
        return None
    response = record.responses[cut_off.index(False)]
    prompt, turns = record.prompt, as_messages(response, "assistant")
    own = [index for index, turn in enumerate(turns) if turn.is_trained]
    if not any(turns[index].assistant_text().strip() for index in own):
        if not (row.layout and row.layout.is_sampled):
            raise UserError("the reply is empty, so there is nothing to learn")
        row.notes["replies left out, as they are empty"] += 1
        return None
    if all(turn.loss for turn in turns):
        return Record(prompt, (response,), document=record.document)
    return _from_turn(prompt, turns[: own[-1] + 1], own[0])


def _from_turn(prompt: Text, turns: Turns, start: int) -> Record:
    """Returns a record whose response begins at that turn. The earlier ones join the prompt."""
    before = as_messages(prompt, "user") if prompt else ()
    if not start:
        return Record(before, (turns,))
    history, prefill = split_prefill(before)
    return Record(history + join_prefill(prefill, turns)[:start], (turns[start:],))


def _as_unpaired(record: Record, row: Fields) -> Record:
    """Labels the record's responses as good or bad, for KTO.

    A label covers only the last reply, and earlier turns join the prompt. A preference pair gives
    one good and one bad reply.
    """
    if len(record.responses) > 2:
        raise UserError(
            "it ranks several responses, and only thumbs or pairs can be read as labels"
        )
    if len(record.responses) == 2:
        pair = Record(record.prompt, record.responses, cut_off=record.cut_off)
        if is_single_reply(row) and thumbs(row, is_target=True):
            raise UserError("it has one label for two responses. Give each a row of its own")
        if are_both_bad(row):
            return pair._replace(labels=(False, False))
        if record.ranks:
            raise LeftOut("left out, as a tie says of neither response whether it is good")
        return pair._replace(labels=(True, False))
    if not (label := thumbs(row, is_target=True)):
        raise UserError(
            "nothing says whether the reply is good. Name the column with --data.columns "
            "'{label: NAME}', and what its values mean with --data.labels '{5: good, 1: bad}'"
        )
    turns = as_messages(record.responses[0], "assistant")
    own = [at for at, turn in enumerate(turns) if turn.role == "assistant"]
    reply_starts = (
        at
        for before, at in pairwise([-1, *own])
        if any(turn.role in ("user", "system") for turn in turns[before + 1 : at])
    )
    if start := max(reply_starts, default=0):
        record = _from_turn(record.prompt, turns, start)._replace(cut_off=record.cut_off)
    return record._replace(labels=(label == "good",))


def _as_rated(attributes: Sequence[str], record: Record, row: Fields) -> Record:
    ratings = read_ratings(row, attributes, len(record.responses))
    if all(rating is None for rating in ratings[0]):
        hint = " (repeat the flag for each attribute)" if "," in attributes[0] else ""
        raise LeftOut(f"left out, as they have no rating for {' or '.join(attributes)}{hint}")
    return Record(record.prompt, record.responses, document=record.document, ratings=ratings)


def ratings_kind(attributes: Sequence[str]) -> DatasetKind:
    """Returns the kind for responses that are rated on `attributes`.

    Some ratings may be missing.
    """
    scored = ["responses and their scores", "two responses and their scores", "chosen and rejected"]
    schemas, finish = [*scored, *schemas_with(Content.REPLY)], partial(_as_rated, attributes)
    return DatasetKind("ratings", schemas, "response", finish, tuple(attributes))


def _as_prompt(record: Record, row: Fields) -> Record:
    if not (record.prompt or row.peek("images")):
        raise UserError("the prompt is empty")
    return Record(record.prompt, (), columns=row.original)


PREFERENCE = DatasetKind(
    "preferences",
    schemas_with(Content.PAIRS, Content.COMPARISON, Content.REPLY_OR_RANKING),
    "chosen rejected",
    _as_preference,
)
SUPERVISED = DatasetKind(
    "replies", schemas_with(Content.REPLY, Content.COMPARISON), "response", _as_supervised
)
UNPAIRED = DatasetKind(
    "labelled replies",
    schemas_with(Content.COMPARISON, Content.REPLY),
    "response label",
    _as_unpaired,
)
PROMPT_ONLY = DatasetKind("prompts", schemas_with(Content.PROMPT), "prompt", _as_prompt)
STEPWISE = DatasetKind("step labels", schemas_with(Content.STEPS), "")
ANY_KIND = DatasetKind(
    "records",
    schemas_with(Content.STEPS, Content.COMPARISON, Content.REPLY, Content.PROMPT),
    "chosen rejected",
)
_UNLABELLED = {
    "chosen and rejected": "chosen and rejected responses",
    "scored responses": "candidates",
}
SCORABLE = DatasetKind(
    "responses",
    [
        *(_UNLABELLED.get(name, name) for name in schemas_with(Content.COMPARISON, Content.REPLY)),
        *schemas_with(Content.CANDIDATES, Content.PROMPT),
    ],
    "response",
)
# For each kind, one command that reads it.
BY_TASK = {"rm": PREFERENCE, "sft": SUPERVISED, "ppo": PROMPT_ONLY, "kto": UNPAIRED}
