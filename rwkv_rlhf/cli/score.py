"""The `rwkv-rlhf score` command, which scores responses with a reward model."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from rich.text import Text

from rwkv_rlhf import console
from rwkv_rlhf.data.files.sources import File, find_sources
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.schemas.kinds import SCORABLE
from rwkv_rlhf.data.schemas.reader import read_records
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models import control_tokens_of
from rwkv_rlhf.models.device import best_device
from rwkv_rlhf.models.parameters import weights_digest
from rwkv_rlhf.models.reward.inputs import as_records
from rwkv_rlhf.options.commands import ScoreOptions
from rwkv_rlhf.rewards.model import ModelReward
from rwkv_rlhf.storage.replies_file import RepliesFile, replies_row
from rwkv_rlhf.support.json_files import to_json
from rwkv_rlhf.text.messages import as_json, content

_ROWS_IN_A_WRITE = 256


def score(options: ScoreOptions) -> None:
    """Scores the responses in `--response` or `--data`, and prints or writes the scores."""
    if bool(options.data) == bool(options.response):
        raise UserError("Give --response TEXT (once for each response), or else --data FILE.")
    if options.to and (options.response or options.json or options.spread or options.explain):
        raise UserError(
            "--to writes the scores of --data. Leave out --json, --spread and --explain."
        )
    if options.data and options.image:
        raise UserError("--image goes with --prompt. A file names its images in a column.")
    if options.data:
        tokens = control_tokens_of(options.model, options.trust_remote_code)
        records = read_records(options.data, SCORABLE, options, keep=True, control_tokens=tokens)
    else:
        shown = [{"role": "user", "content": options.prompt, "images": options.image}]
        records = as_records(shown if options.image else options.prompt, options.response)
    if not all(record.responses for record in records):
        raise UserError("The data has prompts with no response to score.")
    reward = ModelReward(options.model, options.normalize, trusted=options.trust_remote_code)
    if options.spread and reward.size == 1:
        raise UserError(
            "--spread needs an ensemble: several --model, or one trained with rm.heads."
        )
    if options.explain and len(reward.models) > 1:
        raise UserError("--explain takes one --model.")
    if options.explain and reward.models[0].reads_steps:
        raise UserError("A process reward model shows each step's score. Leave --explain out.")
    if options.to:
        _write_scores(reward, records, options, RepliesFile(Path(options.to).expanduser()))
        return
    reward.to(best_device(options.device), options.dtype)

    results = _score_records(reward, records, options)
    if not options.json:
        _print_table(records, results)
        if options.explain:
            console.info("Green is where the score of the prefix rose, and red where it fell.")
        return
    for record, result in zip(records, results, strict=True):
        given = {"responses": list(map(as_json, record.responses)), "record": record.columns}
        print(to_json(result | given if options.data else result))


def _write_scores(
    reward: ModelReward, records: Sequence[Record], options: ScoreOptions, output: RepliesFile
) -> None:
    """Writes each record's row with its scores, and resumes if the file is incomplete."""
    inputs = (x.path.resolve() for x in find_sources(options.data) if isinstance(x, File))
    if output.path.resolve() in inputs:
        raise UserError(f"{output.path} is the data itself. Name another file with --to.")
    settings = {"model": list(map(weights_digest, reward.models)), "normalize": options.normalize}
    with output.lock():
        done = output.prepare(settings, (x.columns for x in records), options.overwrite)
        if done:
            console.info(f"{output.path} has {done:,} of the {len(records):,} rows already.")
        reward.to(best_device(options.device), options.dtype)
        with console.progress("Scoring", "rows", len(records) - done) as bar:
            for start in range(done, len(records), _ROWS_IN_A_WRITE):
                part = records[start : start + _ROWS_IN_A_WRITE]
                scores = reward.score_heads(part).mean(-1).split([len(x.responses) for x in part])
                output.append(map(_scored_row, part, scores))
                bar.update(len(part))
    console.info(f"The scores of {len(records):,} rows are in {output.path}.")


def _scored_row(record: Record, scores: torch.Tensor) -> dict[str, Any]:
    cut_off = record.cut_off or [False] * len(record.responses)
    reasons = ["length" if is_cut_off else "stop" for is_cut_off in cut_off]
    return replies_row(record.columns, record.prompt, record.responses, scores.tolist(), reasons)


def _score_records(
    reward: ModelReward, records: Sequence[Record], options: ScoreOptions
) -> Iterator[dict[str, Any]]:
    """Yields, for each record, a dict of its scores and any details that the options ask for."""
    by_model = [iter(model.predict(records, show_progress=True)) for model in reward.models]
    for record in records:
        predictions = [list(islice(own, len(record.responses))) for own in by_model]
        members = reward.rewards_from(predictions)
        result: dict[str, Any] = {"scores": members.mean(-1).tolist()}
        if options.spread:
            result["spreads"] = members.std(-1, correction=0).tolist()
        if len(reward.models) == 1:
            result |= reward.models[0].readout.details(predictions[0])
        if options.explain:
            result["traces"] = [_trace(reward, record, index) for index in range(len(members))]
        yield result


def _print_table(records: Sequence[Record], results: Iterable[dict[str, Any]]) -> None:
    rows, header = list[tuple[Any, ...]](), list[str]()
    for number, (record, result) in enumerate(zip(records, results, strict=True), 1):
        texts: Iterable[Any] = map(content, record.responses)
        columns = [("Score", result["scores"]), *result.get("attributes", {}).items()]
        if "spreads" in result:
            columns.append(("Spread", result["spreads"]))
        if "step_scores" in result:
            steps = [" ".join(f"{x:.2f}" for x in own) for own in result["step_scores"]]
            columns.append(("Steps", steps))
        if "traces" in result:
            texts = map(_coloured, result["traces"])
        header, values = map(list, zip(*columns, strict=True))
        rows += [(number, *cells) for cells in zip(*values, texts, strict=True)]
    console.out.print(console.table(("Record", *header, "Response"), rows))


def _trace(reward: ModelReward, record: Record, index: int) -> dict[str, Any]:
    texts = map(as_json, (record.prompt, record.responses[index]))
    trace = reward.models[0].trace(*texts, normalize=reward.normalize)
    return trace._asdict() | {"scores": trace.scores.tolist()}


def _coloured(trace: dict[str, Any]) -> Text:
    changes = torch.tensor([trace["start"], *trace["scores"]]).diff()
    text, largest = Text(), max(float(changes.abs().max()), 1e-9)
    for token, change in zip(
        [*trace["tokens"][:-1], trace["tokens"][-1] or "¶"], changes.tolist(), strict=True
    ):
        pale = round(255 - 150 * abs(change) / largest)
        colour = f"{pale},255,{pale}" if change > 0 else f"255,{pale},{pale}"
        text.append(console.escape_controls(token), f"black on rgb({colour})")
    return text
