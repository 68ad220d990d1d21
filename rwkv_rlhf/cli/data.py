"""The `rwkv-rlhf data` command, which shows a dataset as training would read it."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby, islice

import numpy as np
from rich.text import Text

from rwkv_rlhf import console
from rwkv_rlhf.data.files.sources import Source, find_sources
from rwkv_rlhf.data.files.trees import flatten_trees
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.schemas import kinds
from rwkv_rlhf.data.schemas.definitions import SCHEMAS
from rwkv_rlhf.data.schemas.feedback import detect_feedback
from rwkv_rlhf.data.schemas.fields import Fields
from rwkv_rlhf.data.schemas.prompts import before_the_reply
from rwkv_rlhf.data.schemas.reader import Reader, read_records
from rwkv_rlhf.data.statistics import (
    DataStatistics,
    compute_statistics,
    length_baseline,
    length_rule,
)
from rwkv_rlhf.data.tokenized.examples import (
    EARLIER_REASONING,
    Example,
    Truncation,
    count_earlier_reasoning,
    encode,
    truncate_and_count,
)
from rwkv_rlhf.data.tokenized.mixture import describe_sources
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.methods.launch import find_method
from rwkv_rlhf.models.factory import load_chat_format
from rwkv_rlhf.models.hf.model import is_transformer
from rwkv_rlhf.options.commands import DataCommandOptions
from rwkv_rlhf.options.data_sources import parse_sources
from rwkv_rlhf.options.run import UNCUT_MAX_LENGTH
from rwkv_rlhf.packing import TokenKind
from rwkv_rlhf.storage.locate import locate
from rwkv_rlhf.support.json_files import to_json
from rwkv_rlhf.text import ChatFormat
from rwkv_rlhf.text.image_marks import decode_with_marks
from rwkv_rlhf.text.messages import as_json, as_messages, content
from rwkv_rlhf.text.templates.settings import for_training
from rwkv_rlhf.text.transcripts import as_conversation, prompt_turns


def data(options: DataCommandOptions) -> None:
    """Validates a dataset, and prints its schema, its first record and its length statistics.

    With `--json`, it prints every parsed record instead.
    """
    given = options.data
    if not given.train:
        raise UserError("Name the data: rwkv-rlhf data FILE")
    sources = find_sources(given.train)
    kind = _choose_kind(sources, options)
    model_format = load_chat_format(options.model)

    def control_tokens() -> list[str]:
        return model_format.tokenizer.control_tokens

    read = partial(Reader, sources, kind, given, control_tokens=control_tokens)
    checked, has_roles, has_images = read(), False, False
    sizes = [0] * len(given.train)
    for (number, _), record in checked:
        sizes[sources[number].position] += 1
        has_roles |= record.has_roles
        has_images |= record.has_images
    if left_out := checked.check_bad_records(complete=True):
        console.info(left_out, "yellow")
    if len(sizes) > 1 and any(sizes):
        report = describe_sources(parse_sources(given.train), sizes, sum(sizes), "an epoch")
        if options.json:
            console.info(report)
        else:
            console.out.print(console.escape_controls(report), soft_wrap=True)
    max_length = given.max_length
    if options.model.base and is_transformer(locate(options.model.base)):
        max_length = max_length or UNCUT_MAX_LENGTH
    truncation, generates = _truncation(options, kind, max_length), kind is kinds.PROMPT_ONLY
    chat_format = for_training(model_format, given, generates, options.sampling.thinking).resolve(
        given.template, has_roles
    )
    if has_images and not chat_format.image_tokens:
        console.info("With no --model.vision, each image is counted as one token.")
        chat_format = replace(chat_format, image_tokens=1)
    records = (record for _, record in read())
    if options.json:
        counts = checked.notes + _print_json(records, chat_format, truncation, options.task)
        for remark in [*checked.remarks(), *(f"{n:,} {note}." for note, n in counts.items())]:
            console.info(remark)
        return

    val = []
    if given.val:
        val = read_records(given.val, kind, given, held_out=True, control_tokens=control_tokens)
    found = compute_statistics(records, val, chat_format, truncation)
    found.cut.update(checked.notes)
    console.out.print(f"Schema: {' or '.join(checked.schemas)}, read as {kind.name}.")
    for remark in checked.remarks():
        console.out.print(remark, soft_wrap=True)
    console.out.print(f"Tokenizer {chat_format.tokenizer.name}, template {chat_format.template}.")
    if kind is kinds.STEPWISE:
        _show_steps(next(record for _, record in read()))
    elif found.first:
        _show(found.first, chat_format, truncation.for_reward)
        for ratings in found.first.ratings:
            console.out.print(
                console.table(kind.attributes, [["" if x is None else x for x in ratings]])
            )
    _summarise(found, max_length, len(val))


def _choose_kind(sources: list[Source], options: DataCommandOptions) -> kinds.DatasetKind:
    if options.attributes:
        return kinds.ratings_kind(options.attributes)
    if options.task == "rm":
        return detect_feedback(sources, options.data)
    if task := options.task:  # asking the method itself imports Lightning, which takes seconds
        return kinds.BY_TASK.get(task) or find_method(task).module_class.dataset_kind
    return _likeliest(sources, options)


def _likeliest(sources: list[Source], options: DataCommandOptions) -> kinds.DatasetKind:
    own = sources[0].own_options(options.data)
    for row in flatten_trees(islice(sources[0].rows(own), 100)):
        with suppress(UserError):
            fields = Fields(row.values, own)
            name = kinds.ANY_KIND.schema(fields)
            roles = SCHEMAS[name].roles.split()
            if roles == ["steps"]:
                return kinds.STEPWISE
            if len(roles) > 1 or roles == ["responses"] or "second" in fields.names:
                return kinds.PREFERENCE
            if roles == ["messages"]:
                turns = fields.text("messages", read=as_conversation)
                if not isinstance(turns, str) and len(before_the_reply(turns)) == len(turns):
                    return kinds.PROMPT_ONLY
            count = len(kinds.ANY_KIND.read(fields)[1][0].responses)
            return kinds.BY_TASK[("ppo", "sft", "rm")[min(count, 2)]]
    return kinds.PREFERENCE


def _truncation(
    options: DataCommandOptions, kind: kinds.DatasetKind, max_length: int | None
) -> Truncation:
    if kind is not kinds.PROMPT_ONLY:
        is_compared = kind is kinds.PREFERENCE and options.task != "dpo"
        return Truncation(max_length, keep_eos=is_compared or bool(kind.attributes))
    # Training refuses limits that leave no room for the prompt, but the data can still be shown.
    for_prompt = (max_length or 0) - options.sampling.token_limit()
    return Truncation(for_prompt if for_prompt > 1 else max_length)


def _print_json(
    records: Iterable[Record], chat_format: ChatFormat, truncation: Truncation, task: str | None
) -> Counter[str]:
    """Prints each record as a line of JSON, and returns counts of notes such as truncations."""
    counts = Counter[str]()
    for record in records:
        fields = record.as_json()
        if isinstance(record.prompt, str) and chat_format.is_chat and chat_format.version > 1:
            turns = prompt_turns(record.prompt)
            if turns != as_messages(record.prompt, "user"):
                fields["prompt"] = as_json(turns if turns[-1].content else turns[:-1])
        count_earlier_reasoning(record, chat_format, counts)
        if task in ("sft", "dpo", "kto"):
            example = truncate_and_count(encode(record, chat_format, False), truncation, counts)
            fields["trained"] = _trained_text(example, chat_format) if example else []
        print(to_json(fields))
    return counts


def _trained_text(example: Example, chat_format: ChatFormat) -> list[str]:
    """Returns the text of each consecutive span of tokens that the loss is computed on.

    An end token that has no text of its own is left out.
    """
    tokenizer, texts = chat_format.tokenizer, []
    for sequence in example.sequences():
        for kind, run in groupby(sequence.tolist(), lambda token: token[1]):
            if kind == TokenKind.RESPONSE:
                texts.append(tokenizer.decode([token for token, _ in run]).removesuffix("\0"))
    return texts


def _show_steps(record: Record) -> None:
    rows = [(text, "good" if label else "bad") for text, label in record.steps]
    console.out.print(f"\nThe first record: {console.escape_controls(content(record.prompt))}")
    console.out.print(console.table(("Step", "Label"), rows))


def _show(example: Example, chat_format: ChatFormat, for_reward: bool) -> None:
    marked = "Responses are" if for_reward else "Text that is trained is"
    console.out.print(
        f"\nThe first record as the model sees it. {marked} ⟦green⟧, and ¶ is the end token."
    )
    parts = {"Prompt": example.prompt}
    for index in range(len(example.responses)):
        *forks, whole = example.branches(index)
        parts |= {f"Response {index + 1}, fork {n}": fork for n, fork in enumerate(forks, 1)}
        parts[f"Response {index + 1}"] = whole
    tokenizer = chat_format.tokenizer
    for title, tokens in parts.items():
        shown = Text(f"{title}:\n", "bold")
        for kind, run in groupby(tokens.tolist(), lambda token: token[1]):
            ids = groupby(
                (token for token, _ in run), lambda token: token == tokenizer.eos_token_id
            )
            words = "".join(
                "¶" * len(list(same)) if is_end else decode_with_marks(list(same), tokenizer)
                for is_end, same in ids
            )
            words, is_response = console.escape_controls(words), kind == TokenKind.RESPONSE
            shown.append(
                f"⟦{words}⟧" if is_response else words,
                "not bold green" if is_response else "not bold blue",
            )
        console.out.print(shown, soft_wrap=True)


def _summarise(found: DataStatistics, max_length: int | None, val: int) -> None:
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
    facts: dict[str, object] = {"Records": found.records}
    if max_length:
        facts |= cut or {f"Cut at max_length {max_length}": 0}
    if count := found.cut.pop(EARLIER_REASONING, 0):  # a table would wrap the option's name
        console.out.print(f"{count:,} records {EARLIER_REASONING}.", soft_wrap=True)
    facts |= {what.capitalize(): n for what, n in (+found.cut).items() if "cut" not in what}
    facts["Duplicates"] = found.duplicates
    if found.longer:
        facts |= {"Tied pairs": found.ties, "Contradictory pairs": found.contradictions}
        longer = float(np.mean(found.longer))
        facts[length_rule(longer).capitalize()] = length_baseline(longer)
    if val:
        facts["Validation records that overlap"] = f"{found.overlap} of {val}"
    console.out.print(console.table(("", "Count"), facts.items()))
