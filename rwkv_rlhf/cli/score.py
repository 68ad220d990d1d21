"""`rwkv-rlhf score`"""

import json
from typing import Any

import torch
from rich.text import Text

from rwkv_rlhf import console
from rwkv_rlhf.data.kinds import SCORABLE
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.records import read_records
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models.device import best_device
from rwkv_rlhf.options.commands import ScoreOptions
from rwkv_rlhf.rewards.model import ModelReward
from rwkv_rlhf.text import as_prompt, as_text
from rwkv_rlhf.text.messages import as_json, content


def score(options: ScoreOptions) -> None:
    """`rwkv-rlhf score`"""
    if bool(options.data) == bool(options.response):
        raise UserError("Give --response TEXT (once for each response), or else --data FILE.")
    if options.data:
        records = read_records(options.data, SCORABLE, options, keep=True)
    else:
        records = [Record(as_prompt(options.prompt), tuple(map(as_text, options.response)))]
    if not all(record.responses for record in records):
        raise UserError("The data has prompts with no response to score.")
    reward = ModelReward(options.model, options.normalize, trusted=options.trust_remote_code)
    if options.spread and reward.size == 1:
        raise UserError(
            "--spread needs an ensemble: several --model, or one trained with rm.heads."
        )
    if options.explain and len(reward.models) > 1:
        raise UserError("--explain takes one --model.")
    reward.to(best_device(options.device), getattr(torch, options.dtype))

    rows: list[tuple[Any, ...]] = []
    members = reward.score_heads(records, show_progress=True).split(
        [len(record.responses) for record in records]
    )
    for number, (record, own) in enumerate(zip(records, members, strict=True), 1):
        result: dict[str, list[Any]] = {"scores": own.mean(-1).tolist()}
        if options.spread:
            result["spreads"] = own.std(-1, correction=0).tolist()
        shown: list[Any] = list(map(content, record.responses))
        rows += zip([number] * len(shown), *result.values(), shown, strict=True)
        if options.explain:
            result["traces"] = [_trace(reward, record, index) for index in range(len(shown))]
            for index, trace in enumerate(result["traces"], len(rows) - len(shown)):
                rows[index] = (*rows[index][:-1], _coloured(trace))
        if options.json:
            given = {"responses": list(map(as_json, record.responses)), "record": record.columns}
            print(json.dumps(result | given if options.data else result, default=str))
    if not options.json:
        header = ("Record", "Score", *["Spread"] * options.spread, "Response")
        console.out.print(console.table(header, rows))
        if options.explain:
            console.info("Green is where the score of the prefix rose, and red where it fell.")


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
