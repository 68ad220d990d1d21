"""`rwkv-rlhf generate`"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rwkv_rlhf import console
from rwkv_rlhf.data.kinds import PROMPT_ONLY
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.records import read_records
from rwkv_rlhf.errors import UserError, join_first
from rwkv_rlhf.generation import Reply, Request
from rwkv_rlhf.generation.loading import open_language_model
from rwkv_rlhf.generation.text_generation import build_request
from rwkv_rlhf.generation.workers import GenerationJob, Result
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.device import best_device
from rwkv_rlhf.models.parameters import fingerprint
from rwkv_rlhf.options.tools import GenerateOptions
from rwkv_rlhf.storage.replies_file import RepliesFile
from rwkv_rlhf.text import Text
from rwkv_rlhf.text.messages import as_json, without_prefill
from rwkv_rlhf.text.settings import for_generation, with_chat_options

if TYPE_CHECKING:
    from rwkv_rlhf.rewards import WeightedReward

_OUR_COLUMNS = ("generation_prompt", "responses", "scores", "finish_reasons")


def generate(options: GenerateOptions) -> None:
    """`rwkv-rlhf generate`"""
    output, devices = RepliesFile(Path(options.to).expanduser()), _devices(options.device)
    with output.lock():
        records = read_records(options.data, PROMPT_ONLY, options, keep=True)
        # One prompt with roles decides as all do, and is less to hand to other processes.
        with_roles = [record.prompt for record in records if record.has_roles][:1]
        model = (open_model := partial(_open_model, options, with_roles))()
        requests = _build_requests(options, model, records)
        reward = _load_reward(options, records, devices[0])
        done = output.prepare(_settings(options, model, requests), options.overwrite)
        del model
        if done >= len(records):
            console.info(f"{output.path} is complete already. --overwrite starts again.")
            return
        if done:
            console.info(f"{output.path} has {done:,} of {len(records):,} prompts. Going on.")

        records, cut_off = records[done:], 0
        job = GenerationJob(
            open_model, options.dtype, requests[done:], options.sampling, options.generation
        )
        with closing(job.run(devices)) as results:
            shown = console.progress("Generating", "prompts", len(records), results)
            for ready in _in_order(shown):
                groups = [(records[index], replies) for index, replies in ready]
                scores = _score(reward, groups) if reward else [None] * len(groups)
                output.append(_row(*group, own) for group, own in zip(groups, scores, strict=True))
                cut_off += sum(not reply.stopped for _, replies in ready for reply in replies)
    console.info(f"Wrote {len(records) * options.samples:,} replies to {output.path}.")
    if cut_off:
        console.info(f"{cut_off:,} of them were cut off by sampling.max_new_tokens.", "yellow")


def _devices(names: Sequence[str]) -> list[torch.device]:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return list(map(best_device, names or gpus or ["cpu"]))


def _open_model(options: GenerateOptions, prompts: Sequence[Text]) -> Backbone:
    model = open_language_model(
        options.model, options.tokenizer, options.state, options.trust_remote_code
    )
    chat_format = with_chat_options(model.chat_format, options, None)
    model.chat_format = for_generation(chat_format, prompts, options.sampling.thinking)
    return model


def _build_requests(
    options: GenerateOptions, model: Backbone, records: Sequence[Record]
) -> list[Request]:
    options.sampling.check_stops(model.architecture.vocab_size)
    requests = [
        build_request(model.chat_format, record.prompt, (options.seed, index), options.samples)
        for index, record in enumerate(console.progress("Tokenizing", "prompts", items=records))
    ]
    limit = options.max_prompt_tokens
    too_long = [
        f"{number} ({len(request.tokens):,})"
        for number, request in enumerate(requests, 1)
        if len(request.tokens) > limit
    ]
    if too_long:
        raise UserError(
            f"These prompts have more than {limit:,} tokens: number {join_first(too_long)}. "
            "Shorten them, or raise --max_prompt_tokens."
        )
    return requests


def _load_reward(
    options: GenerateOptions, records: Sequence[Record], device: torch.device
) -> "WeightedReward | None":
    if not (options.reward.model or options.reward.function):
        return None
    from rwkv_rlhf.rewards import WeightedReward  # which brings Lightning, and takes seconds

    columns = dict.fromkeys(name for record in records for name in record.columns or ())
    reward = WeightedReward(options.reward, list(columns), options.trust_remote_code)
    reward.to(device, torch.float32 if options.dtype == "auto" else getattr(torch, options.dtype))
    return reward


def _settings(
    options: GenerateOptions, model: Backbone, requests: Sequence[Request]
) -> dict[str, Any]:
    """What decides the output, beyond rounding. The keys are stored."""
    prompts = hashlib.sha256()
    for request in requests:
        prompts.update(np.array([len(request.tokens), *request.tokens], "<i4").tobytes())
    sampling = {f"sampling.{name}": value for name, value in asdict(options.sampling).items()}
    reward = {f"reward.{name}": value for name, value in asdict(options.reward).items()}
    del reward["reward.timeout"], reward["reward.offload"]
    own = {"samples": options.samples, "seed": options.seed}
    digests = {"model": fingerprint(model), "data": prompts.hexdigest()}
    settings: dict[str, Any] = json.loads(json.dumps(digests | own | sampling | reward))
    return settings


def _in_order(results: Iterable[Result]) -> Iterator[list[Result]]:
    """Each run of results that no earlier one is missing from."""
    held: dict[int, list[Reply]] = {}
    start = end = 0
    for index, replies in results:
        held[index] = replies
        while end in held:
            end += 1
        if end > start:
            yield [(ready, held.pop(ready)) for ready in range(start, end)]
            start = end


def _score(
    reward: "WeightedReward", groups: Sequence[tuple[Record, list[Reply]]]
) -> Sequence[list[float] | None]:
    from rwkv_rlhf.rewards.source import Group

    scores = iter(reward([Group(*group) for group in groups])["score"])
    return [[next(scores) for _ in replies] for _, replies in groups]


def _row(record: Record, replies: Sequence[Reply], scores: list[float] | None) -> dict[str, Any]:
    row = dict(record.columns or {})
    for name in filter(row.__contains__, _OUR_COLUMNS):
        kept_as = name
        while kept_as in row:
            kept_as = f"input_{kept_as}"
        row[kept_as] = row.pop(name)
    prompt = as_json(without_prefill(record.prompt))  # each reply holds the prefill
    if row.setdefault("prompt", prompt) != prompt:
        row["generation_prompt"] = prompt
    row["responses"] = [reply.text for reply in replies]
    if scores is not None:
        row["scores"] = scores
    return row | {"finish_reasons": [reply.finish_reason for reply in replies]}
