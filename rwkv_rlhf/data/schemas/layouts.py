"""Describes public data sets and exports whose columns do not have the usual names.

`LAYOUTS` lists them all. A layout only says where each role is, as a JMESPath expression, and the
schemas then read the row.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from rwkv_rlhf.data.files.cells import normalize_name
from rwkv_rlhf.data.schemas.paths import search


class Omission(NamedTuple):
    """A rule for a layout's valid rows that have nothing to teach.

    They are left out and counted.
    """

    when: str
    reason: str
    kinds: tuple[str, ...] = ("preferences", "ratings", "replies", "responses")  # `DatasetKind`s


@dataclass(frozen=True, eq=False)
class Layout:
    """A public data format: the columns that identify it, and the JMESPath of each role."""

    name: str
    has: tuple[str, ...]
    columns: Mapping[str, str] = field(default_factory=dict)  # by role
    labels: Mapping[Any, str] = field(default_factory=dict)  # as `data.labels`
    may_have: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()
    when: str | None = None  # a JMESPath condition that a row must also meet
    lifted: str | None = None  # an object whose keys count as columns
    markers: tuple[str, ...] = ()  # columns that only its omissions read
    omissions: tuple[Omission, ...] = ()
    is_exclusive: bool = False  # if true, other columns get no role from their names
    is_sampled: bool = False  # a model wrote its responses, so they are never transcripts
    ratings: tuple[str, ...] = ()  # its rated attributes, the overall one first


_ANNOTATIONS = "annotations[?!was_cancelled].result[]"
_WINNER_COLUMNS = "one_hot([winner_model_a, winner_model_b, winner_tie])"
_WINNER_INDICES = {0: "first", 1: "second", 2: "tie"}
_BY_SIGN = {0: "tie"} | {n: "first" if n < 0 else "second" for n in (-3, -2, -1, 1, 2, 3)}
_PREDICTIONS = ", ".join(f'"prediction {number}"' for number in range(1, 5))

_GENERATED = {"prompt": "generation_prompt || prompt"}
_SCORED = "scored(parse(responses), parse(scores))"
_SCORES = "scored(parse(scores), parse(scores))"

LAYOUTS = (
    Layout(
        "scored replies from generate",
        has=("prompt", "responses", "scores", "finish_reasons"),
        columns=_GENERATED | {"responses": _SCORED, "scores": _SCORES},
        is_exclusive=True,
        is_sampled=True,
        omissions=(
            Omission(f"!{_SCORES}", "no reply has a score", ("replies", "preferences", "ratings")),
            Omission(
                f"length({_SCORES}) == `1` && length(parse(scores)) > `1`",
                "only one reply has a score",
                ("preferences",),
            ),
        ),
    ),
    Layout(
        "replies from generate",
        has=("prompt", "responses", "finish_reasons"),
        columns=_GENERATED | {"chosen": "parse(responses)"},
        is_exclusive=True,
        is_sampled=True,
    ),
    Layout(
        "answers from label",
        has=("prompt", "response_a", "response_b", "winner", "labeller"),
        is_sampled=True,
        omissions=(Omission("winner == 'skip'", "the labeller skipped the pair"),),
    ),
    *(
        Layout(
            "sides that hold their messages",
            has=("chosen", rejected),
            when=f"chosen.messages && {rejected}.messages",
            columns={"chosen": "chosen.messages", "rejected": f"{rejected}.messages"},
        )
        for rejected in ("rejected", "reject")
    ),
    Layout(
        "xLAM's tool calls",
        has=("tools", "answers"),
        when="type(parse(answers)[0].name) == 'string' && parse(answers)[0].arguments != null",
        columns={"response": "[{role: 'assistant', tool_calls: parse(answers)}]"},
    ),
    Layout(
        "Arena 55k",
        has=("prompt", "response_a", "response_b"),
        may_have=("winner_model_a", "winner_model_b", "winner_tie"),
        when="starts_with(to_string(prompt), '[') && type(parse(prompt)[0]) == 'string' "
        "&& type(parse(response_a)) == 'array' && type(parse(response_b)) == 'array'",
        columns={
            "first": "dialogue(parse(prompt), parse(response_a))",
            "second": "dialogue(parse(prompt), parse(response_b))",
            "label": _WINNER_COLUMNS,
        },
        labels=_WINNER_INDICES,
    ),
    Layout(
        "one column for each winner",
        has=("winner_model_a", "winner_model_b"),
        may_have=("winner_tie",),
        lacks=("winner",),
        columns={"label": _WINNER_COLUMNS},
        labels=_WINNER_INDICES,
    ),
    Layout(
        "SHP",
        has=("history", "human_ref_A", "human_ref_B", "labels"),
        columns={
            "prompt": "history",
            "first": "human_ref_A",
            "second": "human_ref_B",
            "label": "labels",
        },
        labels={1: "first", 0: "second"},
    ),
    Layout(
        "HelpSteer3",
        has=("response1", "response2", "overall_preference"),
        columns={"label": "overall_preference"},
        labels=_BY_SIGN,
    ),
    Layout(
        "HelpSteer2's preferences",
        has=("response_1", "response_2", "preference_strength"),
        columns={"label": "preference_strength"},
        labels=_BY_SIGN,
    ),
    Layout(
        "HelpSteer",
        has=("response", "helpfulness", "correctness"),
        ratings=("helpfulness", "correctness", "coherence", "complexity", "verbosity"),
    ),
    Layout(
        "FineGrainedRLHF",
        has=(*(f"prediction {number}" for number in range(1, 5)), "preference"),
        columns={
            "responses": f"[{_PREDICTIONS}]",
            "scores": "wins(parse(preference), `4`)",
            "winners": "preference",
        },
    ),
    Layout(
        "distilabel",
        has=("generations", "ratings"),
        lacks=("responses", "completions"),
        columns={"responses": "generations"},
    ),
    Layout(
        "OpenAI preferences",
        has=("input", "preferred_output", "non_preferred_output"),
        when="input.messages",
        columns={
            "prompt": "input.messages",
            "tools": "input.tools",
            "chosen": "preferred_output",
            "rejected": "non_preferred_output",
        },
    ),
    Layout(
        "WebGPT",
        has=("question", "answer_0", "answer_1"),
        when="question.full_text",
        columns={"prompt": "question.full_text"},
    ),
    Layout(
        "Summarize from feedback",
        has=("info", "summaries", "choice"),
        columns={
            "prompt": 'join(`"\\n\\n"`, [info.title, info.post || info.article][?@])',
            "first": "summaries[0].text",
            "second": "summaries[1].text",
            "label": "choice",
        },
        labels={0: "first", 1: "second"},
    ),
    Layout(
        "Label Studio",
        has=("data", "annotations"),
        when="type(data) == 'object'",
        lifted="data",
        columns={
            # The share of the annotators who chose the left one. Choosing neither counts half.
            "probability": f"avg(({_ANNOTATIONS} | [?type == 'pairwise'].value.selected)"
            "[].to_number((@ == 'left' && `1`) || (@ == 'right' && `0`) || `0.5`))",
            "thumbs": f"{_ANNOTATIONS}.value.choices[] | [0]",
        },
        omissions=(Omission(f"!({_ANNOTATIONS})", "cancelled or not yet annotated"),),
    ),
    Layout(
        "a message tree",  # as `trees.py` flattens it
        has=("prompt", "responses", "scores", "fork"),
        markers=("fork",),
        omissions=(
            Omission(
                "fork == 'deleted'", "deleted", ("preferences", "replies", "responses", "prompts")
            ),
            Omission("fork == 'unranked'", "not ranked"),
            Omission("!responses", "a prompt with no reply"),
            Omission("length(responses) == `1`", "the only reply to its prompt", ("preferences",)),
        ),
    ),
    *(
        Layout(
            "TRL's step labels",
            has=(steps, labels),
            lacks=("scores", "ratings", "rewards"),
            when=f"type(parse({steps})) == 'array' && type(parse({labels})) == 'array'",
            columns={"steps": f"labelled_steps(parse({steps}), parse({labels}))"},
        )
        for steps in ("completions", "steps")
        for labels in ("labels", "label")
    ),
    Layout(
        "Math-Shepherd's step labels",
        has=("input", "label"),
        when="type(input) == 'string' && contains(input, ' ки') && contains(input, 'Step 1:')",
        columns={"prompt": "before(input, 'Step 1:')", "steps": "marked_steps(input, label, 'ки')"},
    ),
    Layout(
        "PRM800K's step labels",
        has=("question", "label"),
        when="question.problem && type(label.steps) == 'array'",
        columns={"prompt": "question.problem", "steps": "rated_steps(label.steps)"},
    ),
)
LAYOUT_COLUMNS = {"human_ref_A", "human_ref_B", "generations", "summaries"}
"""Column names that identify a table's header, in addition to the roles' usual names."""


def find_layout(row: Mapping[str, Any]) -> tuple[Layout | None, Mapping[str, Any]]:
    """Returns the known data set layout that a row has, and the row with that layout's spelling
    of its column names. If no layout fits, it returns None and the unchanged row.
    """
    for layout, names in _with_columns(tuple(row)):
        renamed = dict(zip(names, row.values(), strict=True))
        if not layout.when or search(layout.when, renamed, layout.has):
            return layout, renamed
    return None, row


@lru_cache(maxsize=256)
def _with_columns(columns: tuple[str, ...]) -> list[tuple[Layout, list[str]]]:
    present, found = list(map(normalize_name, columns)), []
    for layout in LAYOUTS:
        has, lacks = (set(map(normalize_name, names)) for names in (layout.has, layout.lacks))
        if has.issubset(present) and lacks.isdisjoint(present):
            spellings = {normalize_name(name): name for name in (*layout.has, *layout.may_have)}
            names = [
                spellings.get(key, name) if present.count(key) == 1 else name
                for key, name in zip(present, columns, strict=True)
            ]
            found.append((layout, names))
    return found
