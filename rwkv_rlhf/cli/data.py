"""`rwkv-rlhf data`"""

import json
from contextlib import suppress
from itertools import groupby, islice

import numpy as np
from rich.text import Text

from rwkv_rlhf import console
from rwkv_rlhf.data import kinds
from rwkv_rlhf.data.columns import Fields, format_columns
from rwkv_rlhf.data.examples import Example, Truncation
from rwkv_rlhf.data.records import Reader, read_records
from rwkv_rlhf.data.schemas import SCHEMAS
from rwkv_rlhf.data.sources import Source, find_sources
from rwkv_rlhf.data.statistics import DataStatistics, compute_statistics
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models.factory import load_chat_format
from rwkv_rlhf.options.tools import DataCommandOptions
from rwkv_rlhf.packing import TokenKind
from rwkv_rlhf.text import ChatFormat
from rwkv_rlhf.text.messages import as_messages


def data(options: DataCommandOptions) -> None:
    """`rwkv-rlhf data`"""
    given = options.data
    if not given.train:
        raise UserError("Name the data: rwkv-rlhf data FILE")
    sources = find_sources(given.train)
    kind = kinds.BY_TASK[options.task] if options.task else _likeliest(sources, options)
    checked, has_roles = Reader(sources, kind, given), False
    for _, record in checked:
        has_roles |= record.has_roles
    if left_out := checked.check_bad_records(complete=True):
        console.info(left_out, "yellow")
    records = (record for _, record in Reader(sources, kind, given))
    if options.json:
        for record in records:
            print(json.dumps(record.as_json()))
        return

    chat_format = load_chat_format(options.model).resolve(given.template, has_roles)
    val = read_records(given.val, kind, given, held_out=True) if given.val else []
    found = compute_statistics(
        records, val, chat_format, Truncation(given.max_length, kind is kinds.PREFERENCE)
    )
    found.cut.update(checked.notes)
    console.out.print(f"Schema: {' or '.join(checked.schemas)}, read as {kind.name}.")
    if checked.unused:
        console.out.print(f"These columns are not used: {format_columns(checked.unused)}.")
    console.out.print(f"Tokenizer {chat_format.tokenizer.name}, template {chat_format.template}.")
    if found.first:
        _show(found.first, chat_format)
    _summarise(found, given.max_length, len(val))


def _likeliest(sources: list[Source], options: DataCommandOptions) -> kinds.DatasetKind:
    for row in islice(sources[0].rows(options.data), 100):
        with suppress(UserError):
            fields = Fields(row.values, options.data)
            name = kinds.ANY_KIND.schema(fields)
            if len(roles := SCHEMAS[name].roles.split()) > 1:
                return kinds.PREFERENCE
            if (
                roles == ["messages"]
                and as_messages(fields.text("messages"), "")[-1].role == "user"
            ):
                return kinds.PROMPT_ONLY
            count = len(SCHEMAS[name].read(fields).responses)
            return kinds.BY_TASK[("ppo", "sft", "rm")[min(count, 2)]]
    return kinds.PREFERENCE


def _show(example: Example, chat_format: ChatFormat) -> None:
    console.out.print(
        "\nThe first record as the model sees it. Responses are green, and ¶ is the end token."
    )
    parts = {"Prompt": example.prompt} | {
        f"Response {n}": response for n, response in enumerate(example.responses, 1)
    }
    for title, tokens in parts.items():
        shown = Text(f"{title}:\n", "bold")
        for (end, kind), run in groupby(
            tokens.tolist(), lambda x: (x[0] == chat_format.tokenizer.eos_token_id, x[1])
        ):
            ids = [token for token, _ in run]
            words = (
                "¶" * len(ids)
                if end
                else console.escape_controls(chat_format.tokenizer.decode(ids))
            )
            shown.append(words, "not bold " + ("green" if kind == TokenKind.RESPONSE else "blue"))
        console.out.print(shown, soft_wrap=True)


def _summarise(found: DataStatistics, max_length: int, val: int) -> None:
    rows = [
        (name, *(f"{length:,.0f}" for length in np.percentile(lengths, [0, 50, 90, 99, 100])))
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
