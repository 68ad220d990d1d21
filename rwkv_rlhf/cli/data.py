"""`rwkv-rlhf data`"""

import json
from contextlib import suppress
from itertools import groupby, islice

import numpy as np
from rich.text import Text

from rwkv_rlhf import console
from rwkv_rlhf.data import purposes
from rwkv_rlhf.data.columns import Fields, listed
from rwkv_rlhf.data.examples import Example, Limit
from rwkv_rlhf.data.records import Reader, read_records
from rwkv_rlhf.data.schemas import SCHEMAS
from rwkv_rlhf.data.sources import Source, find_sources
from rwkv_rlhf.data.survey import Survey, survey
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.tools import SurveyOptions
from rwkv_rlhf.packing import Kind
from rwkv_rlhf.run.models import codec_of
from rwkv_rlhf.text import Codec
from rwkv_rlhf.text.messages import as_turns


def data(options: SurveyOptions) -> None:
    given = options.data
    if not given.train:
        raise UserError("Name the data: rwkv-rlhf data FILE")
    sources = find_sources(given.train)
    purpose = purposes.BY_TASK[options.task] if options.task else _likeliest(sources, options)
    checked, has_roles = Reader(sources, purpose, given), False
    for _, record in checked:
        has_roles |= record.has_roles
    if left_out := checked.conclude(complete=True):
        console.say(left_out, "yellow")
    records = (record for _, record in Reader(sources, purpose, given))
    if options.json:
        for record in records:
            print(json.dumps(record.as_json()))
        return

    codec = codec_of(options.model).settled(given.template, has_roles)
    val = read_records(given.val, purpose, given, held_out=True) if given.val else []
    found = survey(records, val, codec, Limit(given.max_length, purpose is purposes.COMPARISON))
    found.cut.update(checked.notes)
    console.out.print(f"Schema: {' or '.join(checked.schemas)}, read as {purpose.name}.")
    if checked.unused:
        console.out.print(f"These columns are not used: {listed(checked.unused)}.")
    console.out.print(f"Tokenizer {codec.tokenizer.name}, template {codec.template}.")
    if found.first:
        _show(found.first, codec)
    _summarise(found, given.max_length, len(val))


def _likeliest(sources: list[Source], options: SurveyOptions) -> purposes.Purpose:
    for row in islice(sources[0].rows(options.data), 100):
        with suppress(UserError):
            fields = Fields(row.values, options.data)
            name = purposes.ANYTHING.schema(fields)
            if len(roles := SCHEMAS[name].roles.split()) > 1:
                return purposes.COMPARISON
            if roles == ["messages"] and as_turns(fields.text("messages"), "")[-1].role == "user":
                return purposes.QUESTION
            count = len(SCHEMAS[name].read(fields).responses)
            return purposes.BY_TASK[("ppo", "sft", "rm")[min(count, 2)]]
    return purposes.COMPARISON


def _show(example: Example, codec: Codec) -> None:
    console.out.print(
        "\nThe first record as the model sees it. Responses are green, and ¶ is the end token."
    )
    parts = {"Prompt": example.prompt} | {
        f"Response {n}": x for n, x in enumerate(example.responses, 1)
    }
    for title, tokens in parts.items():
        shown = Text(f"{title}:\n", "bold")
        for (end, kind), run in groupby(
            tokens.tolist(), lambda x: (x[0] == codec.tokenizer.end, x[1])
        ):
            ids = [token for token, _ in run]
            words = "¶" * len(ids) if end else console.inert(codec.tokenizer.decode(ids))
            shown.append(words, "not bold " + ("green" if kind == Kind.RESPONSE else "blue"))
        console.out.print(shown, soft_wrap=True)


def _summarise(found: Survey, max_length: int, val: int) -> None:
    rows = [
        (name, *(f"{x:,.0f}" for x in np.percentile(lengths, [0, 50, 90, 99, 100])))
        for name, lengths in found.lengths.items()
        if lengths
    ]
    console.out.print(console.table(("Tokens", "Least", "Median", "90%", "99%", "Most"), rows))
    cut = {
        f"At max_length {max_length}: {what}": n
        for what, n in (+found.cut).items()
        if "cut" in what
    }
    facts: dict[str, object] = {
        "Records": found.records,
        **(cut or {f"Cut at max_length {max_length}": 0}),
    }
    facts |= {what.capitalize(): n for what, n in (+found.cut).items() if "cut" not in what}
    facts["Duplicates"] = found.duplicates
    if found.longer:
        facts |= {"Tied pairs": found.ties, "Contradictory pairs": found.contradictions}
        facts["The longer response wins"] = float(np.mean(found.longer))
    if val:
        facts["Validation records that overlap"] = f"{found.overlap} of {val}"
    console.out.print(console.table(("", "Count"), facts.items()))
