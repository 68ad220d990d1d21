"""What each command needs of a row, and so which schemas it picks from."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rwkv_rlhf.data.columns import Fields, format_columns
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.schemas import SCHEMAS, Content, schemas_with
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.text.messages import as_messages

MAX_RANKED = 2000  # the pairs grow as its square
TOO_MANY_RANKED = f"over {MAX_RANKED:,} responses are ranked for one prompt; split them up"


class DatasetKind(NamedTuple):
    """What a command needs of a row."""

    name: str
    schemas: Sequence[str]  # the first that fits is taken
    example_roles: str
    finish: Callable[[Record, Fields], Record] = lambda record, _: record

    def schema(self, row: Fields) -> str:
        """The name of the schema that fits the row. Raises UserError if none does."""
        fitting = [
            name for name in self.schemas if row.names.keys() >= set(SCHEMAS[name].roles.split())
        ]
        if not fitting:
            raise UserError(self._explain_no_schema(row))
        given = row.options.columns.keys()  # what the user has named goes first
        return max(fitting, key=lambda name: len(given & SCHEMAS[name].roles.split()))

    def _explain_no_schema(self, row: Fields) -> str:
        if row.names.keys() >= {"first", "second"}:
            return (
                "nothing says which response won. Name that column: --data.columns '{label: NAME}'"
            )
        roles = self.example_roles.split()
        named = ", ".join(f"{role}: NAME" for role in dict.fromkeys(["prompt", *roles]))
        fix = f"Name yours: --data.columns '{{{named}}}'"
        if not row.names:
            numbers = ", ".join(f"{role}: {number}" for number, role in enumerate(roles, 1))
            fix += f". If the file has no header, say where each is, such as '{{{numbers}}}'"
        return f"no {self.name} are found in the columns {format_columns(row.row)}. {fix}"


def _is_marked_bad(row: Fields) -> bool:
    return "first" not in row.names and str(row.get("label")).lower() in ("false", "0")


def _as_preference(record: Record, row: Fields) -> Record:
    if len(record.responses) > MAX_RANKED:
        raise UserError(TOO_MANY_RANKED)
    if len(record.responses) < 2 and "score" not in row.names:
        kind = "a reply that is labelled by itself" if "label" in row.names else "one response"
        raise UserError(f"it has {kind}, and a preference needs two to compare")
    if len(record.responses) < 2 and not record.prompt:
        raise UserError("the prompt is empty, so nothing says what to compare the response with")
    return record


def _as_supervised(record: Record, row: Fields) -> Record:
    best = as_messages(record.responses[0], "assistant")
    if not any(turn.role == "assistant" and turn.content.strip() for turn in best):
        raise UserError("the reply is empty, so there is nothing to learn")
    if not record.document and _is_marked_bad(row):
        raise UserError(f"its {row.names['label']} marks the reply as bad, so it is no example")
    return Record(record.prompt, record.responses[:1], document=record.document)


def _as_prompt(record: Record, row: Fields) -> Record:
    if not record.prompt:
        raise UserError("the prompt is empty")
    return Record(record.prompt, (), columns=row.row)


PREFERENCE = DatasetKind(
    "preferences",
    schemas_with(Content.COMPARISON, Content.REPLY_OR_RANKING),
    "chosen rejected",
    _as_preference,
)
SUPERVISED = DatasetKind(
    "replies", schemas_with(Content.REPLY, Content.COMPARISON), "response", _as_supervised
)
PROMPT_ONLY = DatasetKind("prompts", schemas_with(Content.PROMPT), "prompt", _as_prompt)
ANY_KIND = DatasetKind(
    "records", schemas_with(Content.COMPARISON, Content.REPLY, Content.PROMPT), "chosen rejected"
)
BY_TASK = {"rm": PREFERENCE, "sft": SUPERVISED, "ppo": PROMPT_ONLY}
