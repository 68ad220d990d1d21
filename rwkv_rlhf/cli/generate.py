"""The `rwkv-rlhf generate` command, which samples replies to a file of prompts."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rwkv_rlhf import console
from rwkv_rlhf.data.record import Record, column_names
from rwkv_rlhf.data.schemas.kinds import PROMPT_ONLY
from rwkv_rlhf.data.schemas.reader import read_records
from rwkv_rlhf.errors import UserError, join_first
from rwkv_rlhf.generation import Reply, Request
from rwkv_rlhf.generation.loading import load_policy
from rwkv_rlhf.generation.replies import as_record
from rwkv_rlhf.generation.text_generation import build_request
from rwkv_rlhf.generation.workers import GenerationJob, Result
from rwkv_rlhf.models import Backbone, control_tokens_of
from rwkv_rlhf.models.device import best_device
from rwkv_rlhf.models.parameters import weights_digest
from rwkv_rlhf.options.commands import GenerateOptions
from rwkv_rlhf.options.generation import SearchOptions
from rwkv_rlhf.storage.replies_file import RepliesFile, replies_row
from rwkv_rlhf.text import ChatFormat, Text
from rwkv_rlhf.tools import Toolset, load_toolset

if TYPE_CHECKING:
    from rwkv_rlhf.rewards.weighted import WeightedReward


def generate(options: GenerateOptions) -> None:
    """Samples replies to every prompt, scores them if a reward is given, and writes JSON lines.

    If the output file is incomplete, generation resumes after its last prompt.
    """
    output, devices = RepliesFile(Path(options.to).expanduser()), _devices(options.device)
    _check_search(options)
    with output.lock():
        tokens = control_tokens_of([options.model], options.trust_remote_code, options.tokenizer)
        records = read_records(options.data, PROMPT_ONLY, options, keep=True, control_tokens=tokens)
        # One prompt with roles is enough to choose the template, and is cheap to send to workers.
        with_roles = [record.prompt for record in records if record.has_roles][:1]
        toolset = load_toolset(options.tools, column_names(records))
        model = (load_model := partial(_load_model, options, with_roles or [""]))(None)
        requests = _build_requests(options, model, records)
        reward = _load_reward(options, records, toolset, devices)
        settings = _settings(options, model, requests)
        done = output.prepare(settings, (x.columns for x in records), options.overwrite)
        chat_format = model.chat_format
        del model
        if done >= len(records):
            console.info(f"{output.path} is complete already. --overwrite starts again.")
            return
        if done:
            console.info(f"{output.path} has {done:,} of {len(records):,} prompts. Resuming.")

        requests, cut_off, unscored = requests[done:], 0, 0
        job = GenerationJob(
            load_model,
            requests if options.tools.environment else [replace(x, columns=None) for x in requests],
            options.sampling,
            options.generation,
            options.tools,
            options.search,
            options.trust_remote_code,
            options.dtype,
        )
        with closing(job.run(devices)) as results:
            shown = console.progress("Generating", "prompts", len(requests), results)
            ready = (
                [replace(requests[at], replies=replies) for at, replies in run]
                for run in _in_order(shown)
            )
            for groups in _scored(ready, reward, chat_format, options):
                rows = [_row(group, chat_format) for group in groups]
                output.append(rows)
                unscored += sum(math.isnan(x.total) for group in groups for x in group.scores)
                cut_off += sum(not reply.stopped for group in groups for reply in group.replies)
    console.info(f"Wrote {len(requests) * options.samples:,} replies to {output.path}.")
    if cut_off:
        limits = "sampling.max_new_tokens" + (" or tools.max_turns" if toolset else "")
        console.info(f"{cut_off:,} of them were cut off by {limits}.", "yellow")
    if unscored:
        console.info(
            f"{unscored:,} of them have no score, and training leaves those out.", "yellow"
        )


def _check_search(options: GenerateOptions) -> None:
    if not options.search.model:
        if options.search != SearchOptions():
            raise UserError("A search needs a process reward model. Name it with --search.model.")
        return
    if options.tools.enabled:
        raise UserError("A search cannot call tools. Leave out --search.model, or the tools.")
    if options.samples > options.search.beams:
        raise UserError(f"{options.samples} samples need at least as many --search.beams.")
    if not options.sampling.temperature:
        raise UserError("At --sampling.temperature 0 every candidate is the same. Raise it.")
    from rwkv_rlhf.generation.step_scorer import open_step_model  # which imports Lightning

    open_step_model(options.search.model, options.trust_remote_code)


def _devices(names: Sequence[str]) -> list[torch.device]:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return list(map(best_device, names or gpus or ["cpu"]))


def _load_model(
    options: GenerateOptions, prompts: Sequence[Text], device: torch.device | None
) -> Backbone:
    return load_policy(
        options.model,
        device,
        options.dtype,
        tokenizer=options.tokenizer,
        state=options.state,
        trust_remote_code=options.trust_remote_code,
        chat_options=options,
        toolset=load_toolset(options.tools),
        prompts=prompts,
        thinking=options.sampling.thinking,
    )


def _build_requests(
    options: GenerateOptions, model: Backbone, records: Sequence[Record]
) -> list[Request]:
    options.sampling.check_stops(model.architecture.vocab_size)
    requests = [
        build_request(
            model.chat_format,
            record.prompt,
            (options.seed, index),
            options.samples,
            record.columns,
        )
        for index, record in enumerate(console.progress("Tokenising", "prompts", items=records))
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
    options: GenerateOptions,
    records: Sequence[Record],
    toolset: Toolset | None,
    devices: Sequence[torch.device],
) -> "WeightedReward | None":
    if not (options.reward.is_given or (toolset and toolset.gives_reward)):
        return None
    from rwkv_rlhf.rewards.weighted import WeightedReward  # which imports Lightning

    reward = WeightedReward(
        options.reward, column_names(records), options.trust_remote_code, toolset
    )
    reward.check_records(lambda: records)
    for source in reward.sources if len(devices) > 1 else ():
        if "environments" in signature(getattr(source, "function", source)).parameters:
            raise UserError(
                f"The reward {source.name} reads environments, which cannot leave the process "
                "that ran them. Name one --device, or give the reward with get_reward."
            )
    reward.to(devices[0], options.dtype)
    return reward


def _settings(
    options: GenerateOptions, model: Backbone, requests: Sequence[Request]
) -> dict[str, Any]:
    """Returns the settings that determine the output, apart from floating-point rounding.

    They are stored with the output and compared on resuming, so the keys must stay stable.
    """
    prompts = hashlib.sha256()
    for request in requests:
        prompts.update(np.array([len(request.tokens), *request.tokens]).astype("<i4").tobytes())
    sampling = {f"sampling.{name}": value for name, value in asdict(options.sampling).items()}
    sampling["sampling.max_new_tokens"] = options.sampling.token_limit(model.chat_format.thinking)
    reward = options.reward.deciding_values()
    tools = {f"tools.{name}": value for name, value in asdict(options.tools).items()}
    del tools["tools.timeout"], tools["tools.concurrency"]
    own = {"samples": options.samples, "seed": options.seed}
    own |= {f"search.{name}": value for name, value in asdict(options.search).items()}
    digests = {"model": weights_digest(model), "data": prompts.hexdigest()}
    settings: dict[str, Any] = json.loads(json.dumps(digests | own | sampling | reward | tools))
    return settings


def _in_order(results: Iterable[Result]) -> Iterator[list[Result]]:
    """Reorders results by prompt index, yielding each batch once all earlier ones have arrived."""
    held: dict[int, list[Reply]] = {}
    start = end = 0
    for index, replies in results:
        held[index] = replies
        while end in held:
            end += 1
        if end > start:
            yield [(ready, held.pop(ready)) for ready in range(start, end)]
            start = end


def _scored(
    ready: Iterator[list[Request]],
    reward: "WeightedReward | None",
    chat_format: ChatFormat,
    options: GenerateOptions,
) -> Iterator[list[Request]]:
    """Scores the finished requests, if there is a reward, and yields them in batches.

    For async sources such as servers, a batch is large enough to keep the server busy while
    generation continues.
    """
    if not reward:
        yield from ready
        return
    overlaps = any(source.overlaps_generation for source in reward.sources)
    wanted = 8 * options.reward.concurrency / options.samples if overlaps else 1

    def take(groups: list[Request]) -> Iterator[Request]:
        while len(groups) < wanted and (more := next(ready, None)):
            groups += more
            yield from more

    while True:
        groups: list[Request] = []
        reward.score_as_they_come(enumerate(take(groups)), chat_format.tokenizer)
        if not groups:
            return
        yield groups


def _row(group: Request, chat_format: ChatFormat) -> dict[str, Any]:
    record = as_record(group)
    return replies_row(
        group.columns,
        chat_format.with_own_tools(record.prompt),
        record.responses,
        [score.total for score in group.scores],
        [reply.finish_reason for reply in group.replies],
    )
