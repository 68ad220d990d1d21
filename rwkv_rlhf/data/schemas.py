"""What a row means. `SCHEMAS` is the one table."""

from collections.abc import Callable, Sequence
from enum import Flag, auto
from typing import Any, NamedTuple

from rwkv_rlhf.data.columns import Fields, format_columns, normalize_name
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.text import Text
from rwkv_rlhf.text.messages import as_messages

_WINNERS = {
    **dict.fromkeys(("first", "a", "modela", "left"), "first"),
    **dict.fromkeys(("second", "b", "modelb", "right"), "second"),
    **dict.fromkeys(("tie", "tiebothbad", "draw", "equal", "same", "both", "neither"), "tie"),
}
_ITEM_TEXTS = ("response", "answer", "completion", "text", "content")
_ITEM_SCORES = ("score", "overallscore", "rating", "reward", "rank")


def _prompt(row: Fields) -> Text:
    """With the system message and the history, whichever columns hold them."""
    given = [role for role in ("prompt", "instruction", "input") if row.get(role) not in (None, "")]
    parts = list(dict.fromkeys(map(row.text, given)))
    if not parts and row.get("messages") is not None:
        prompt = _before_the_reply(row.text("messages"))
    elif all(isinstance(part, str) for part in parts):
        prompt = "\n".join(map(str, parts))
        prompt = as_messages(prompt, "user") if "instruction" in given else prompt
    elif len(parts) > 1:
        raise UserError(
            f"it has two prompts, in {format_columns(row.names[role] for role in given)}"
        )
    else:
        (prompt,) = parts
    if row.get("history") not in (None, "[]"):
        pairs = row.items("history")
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise UserError("history must be a list of [question, answer] pairs")
        said = [
            {"role": r, "content": text}
            for pair in pairs
            for r, text in zip(("user", "assistant"), pair, strict=True)
        ]
        prompt = as_messages(row.text("history", said), "user") + as_messages(prompt, "user")
    return _with_system(row, prompt)


def _with_system(row: Fields, prompt: Text) -> Text:
    if not row.get("system"):
        return prompt
    turns = as_messages(prompt, "user") if prompt else ()
    system = (
        () if turns and turns[0].role == "system" else as_messages(row.text("system"), "system")
    )
    return system + turns


def _before_the_reply(turns: Text) -> Text:
    while not isinstance(turns, str) and turns and turns[-1].role == "assistant":
        turns = turns[:-1]
    return turns


def _ranked(row: Fields, sides: Sequence[Text], scores: Sequence[float] | None = None) -> Record:
    """Without scores, the best is first."""
    prompt = _prompt(row)
    if not all(isinstance(side, str) for side in sides):
        prompt, sides = _parted(prompt, sides)
        prompt = _with_system(row, prompt)
    margin = row.number("margin") if row.get("margin") not in (None, "") else 0.0
    record = Record(prompt, tuple(sides), margin)
    return sort_by_score(record, scores) if scores else record


def sort_by_score(record: Record, scores: Sequence[float]) -> Record:
    """Puts the responses best first. Equal scores become a tie."""
    order = sorted(range(len(scores)), key=lambda index: -scores[index])
    levels = {score: rank for rank, score in enumerate(sorted(set(scores), reverse=True))}
    ranks = tuple(levels[scores[i]] for i in order) if len(levels) < len(scores) else ()
    return record._replace(responses=tuple(record.responses[i] for i in order), ranks=ranks)


def _parted(prompt: Text, sides: Sequence[Text]) -> tuple[Text, Sequence[Text]]:
    """Sides may be whole conversations. The prompt is what they share before a reply."""
    turns = [as_messages(side, "assistant") for side in sides]
    if all(side and side[0].role == "assistant" for side in turns):
        return prompt, turns
    for shared in reversed(range(1, min(map(len, turns)))):
        opening = turns[0][:shared]
        if all(side[:shared] == opening and side[shared].role == "assistant" for side in turns):
            return opening, [side[shared:] for side in turns]
    raise UserError("the responses are conversations that do not share a prompt before a reply")


def _two(row: Fields, first: str, second: str, scores: Sequence[float] | None = None) -> Record:
    if first == "first" and "third" in row.names and not row.is_named("second"):
        raise UserError(
            "it has more than two columns of responses. Make them one list beside their scores; "
            "or name two: --data.columns '{first: NAME, second: NAME}'"
        )
    return _ranked(row, [row.text(first), row.text(second)], scores)


def _soft(row: Fields, first: str, second: str) -> Record:
    if not 0 <= (chance := row.number("probability")) <= 1:
        raise UserError(f"{row.names['probability']} must lie between 0 and 1, and is {chance:g}")
    record = _two(row, first, second, [chance, 1 - chance])
    return record if record.ranks else record._replace(probability=max(chance, 1 - chance))


def _check_chosen(row: Fields) -> None:
    sides = [row.get("first"), row.get("second")]
    if None not in sides and row.get("chosen") not in sides and not row.is_named("chosen"):
        name = row.names["chosen"]
        raise UserError(
            f"{name} is neither {row.names['first']} nor {row.names['second']}. If it says which "
            f"won: --data.columns '{{label: {name}}}'. If it is the reply: '{{chosen: {name}}}'"
        )


def _chosen_alone(row: Fields) -> Record:
    _check_chosen(row)
    return _ranked(row, [row.text("chosen")])


def _pair(row: Fields) -> Record:
    _check_chosen(row)
    if row.get("probability") not in (None, ""):
        return _soft(row, "chosen", "rejected")
    return _two(row, "chosen", "rejected")


def _against_the_conversation(row: Fields) -> Record:
    whole, rejected = as_messages(row.text("messages"), "user"), row.text("rejected")
    if whole[-1].role != "assistant":
        raise UserError(f"{row.names['messages']} must end with the reply that was preferred")
    turns = as_messages(rejected, "assistant")
    return _ranked(row, [whole, whole[:-1] + turns if turns[0].role == "assistant" else turns])


def _labelled(row: Fields) -> Record:
    def key(value: Any) -> str:
        word = str(value).strip().lower().replace(",", ".")
        word = {"yes": "true", "no": "false"}.get(word, word)  # as YAML reads them in data.labels
        return word.removesuffix(".0") if word.lstrip("-")[:1].isdigit() else normalize_name(word)

    label = row.value("label")
    named = {normalize_name(row.names[side]): side for side in ("first", "second")}
    named = {name: side for name, side in named.items() if not name.isdigit()}
    winners = (
        _WINNERS | named | {key(value): meaning for value, meaning in row.options.labels.items()}
    )
    if key(label) not in winners:
        example = "{1: first, 2: second}" if key(label) == "2" else "{0: first, 1: second}"
        raise UserError(
            f"{row.names['label']} is {label!r:.20}, which does not say whether "
            f"{row.names['first']} (first) or {row.names['second']} (second) won. Say what each "
            f"value means, in this form: --data.labels '{example}'"
        )
    scores = {"first": [1, 0], "second": [0, 1], "tie": [0, 0]}[winners[key(label)]]
    return _two(row, "first", "second", scores)


def _two_scores(row: Fields) -> Record:
    return _two(row, "first", "second", [row.number("first_score"), row.number("second_score")])


def _scored(row: Fields) -> Record:
    sides, scores = row.items("responses"), row.items("scores")
    if len(sides) != len(scores) or None in (*sides, *scores):
        raise UserError(f"it has {len(sides)} responses, and not a score for each")
    numbers = [row.number("scores", score) for score in scores]
    return _ranked(row, [row.text("responses", side) for side in sides], numbers)


def _self_scored(row: Fields) -> Record:
    """Each response is an object that holds its own score, or its rank from the best."""
    sides, scores = [], []
    for item in row.items("responses"):
        cells = item if isinstance(item, dict) else {}
        held = {normalize_name(key): cell for key, cell in cells.items() if cell is not None}
        text, score = (
            next(filter(held.__contains__, names), "") for names in (_ITEM_TEXTS, _ITEM_SCORES)
        )
        if not (text and score):
            name = row.names["responses"]
            raise UserError(
                f"{name} has no scores, so its order is unknown. If the best is first, say so: "
                f"--data.columns '{{ranking: {name}}}'"
            )
        sides.append(row.text("responses", held[text]))
        scores.append(row.number("responses", held[score]) * (-1 if score == "rank" else 1))
    return _ranked(row, sides, scores)


def _ranking(row: Fields, role: str = "ranking") -> Record:
    if role == "ranking" and "responses" in row.names and not row.is_named(role):
        raise UserError(
            f"{row.names[role]} may give the order of {row.names['responses']}, or the rank of "
            "each. Give a list of scores in its place"
        )
    return _ranked(row, [row.text(role, [] if item is None else item) for item in row.items(role)])


def _completion(row: Fields) -> Record:
    """In Alpaca's schema, a list of texts is a ranking."""
    value = row.value("response")
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return _ranking(row, "response")
    return _ranked(row, [row.text("response")])


def _conversation(row: Fields, role: str = "messages") -> Record:
    """All from the assistant's first turn to its last. Text with no roles is a document."""
    if isinstance(turns := row.text(role), str):
        return Record("", (turns,), document=True)
    if role == "messages" and turns[-1].role != "assistant" and "response" in row.names:
        return _completion(row)
    own = [number for number, turn in enumerate(turns) if turn.role == "assistant"]
    if isinstance(given := row.value(role), list):
        learned = [i for i in own if given[i].get("weight", given[i].get("loss_weight")) != 0]
        if learned and learned != own[own.index(learned[0]) :][: len(learned)]:
            raise UserError(
                "a reply of weight 0 lies between two that count; split the conversation"
            )
        own = learned
    if not own:
        raise UserError("no turn is the assistant's, so there is nothing to learn")
    return Record(_with_system(row, turns[: own[0]]), (turns[own[0] : own[-1] + 1],))


class Content(Flag):
    """What a schema's rows can serve as."""

    COMPARISON = auto()  # responses, and which is better
    REPLY = auto()  # one response to imitate
    REPLY_OR_RANKING = auto()  # only the cell tells whether it lists several, best first
    PROMPT = auto()


class Schema(NamedTuple):
    """A layout of columns."""

    content: Content
    roles: str  # that its row has
    read: Callable[[Fields], Record]


RATED = "a response and its score"  # rows that share a prompt are joined into a ranking
# Of those with the content that is wanted, the first that fits a row is taken.
SCHEMAS = {
    "chosen and rejected": Schema(Content.COMPARISON, "chosen rejected", _pair),
    "a conversation and a rejected reply": Schema(
        Content.COMPARISON, "messages rejected", _against_the_conversation
    ),
    "two responses and a label": Schema(Content.COMPARISON, "first second label", _labelled),
    "two responses and a probability": Schema(
        Content.COMPARISON, "first second probability", lambda row: _soft(row, "first", "second")
    ),
    "two responses and their scores": Schema(
        Content.COMPARISON, "first second first_score second_score", _two_scores
    ),
    "responses and their scores": Schema(Content.COMPARISON, "responses scores", _scored),
    "a ranking": Schema(Content.COMPARISON, "ranking", _ranking),
    "scored responses": Schema(Content.COMPARISON, "responses", _self_scored),
    RATED: Schema(Content.COMPARISON, "response score", _completion),
    "the chosen response alone": Schema(Content.REPLY | Content.PROMPT, "chosen", _chosen_alone),
    "a conversation": Schema(Content.REPLY | Content.REPLY_OR_RANKING, "messages", _conversation),
    "a prompt and its output": Schema(
        Content.REPLY | Content.REPLY_OR_RANKING, "response", _completion
    ),
    "text": Schema(Content.REPLY, "text", lambda row: _conversation(row, "text")),
    **{
        f"a prompt, in {role}": Schema(Content.PROMPT, role, lambda row: Record(_prompt(row), ()))
        for role in ("prompt", "instruction", "input", "messages")
    },
    "a prompt, in text": Schema(
        Content.PROMPT, "text", lambda row: Record(_before_the_reply(row.text("text")), ())
    ),
}


def schemas_with(*contents: Content) -> list[str]:
    """The names of the schemas that have the first content, then the second, and so on."""
    names = (name for content in contents for name in SCHEMAS if content in SCHEMAS[name].content)
    return list(dict.fromkeys(names))
