"""Samples a policy's replies to judge, and estimates its KL from another."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.generation import Engine, Request
from rwkv_rlhf.generation.episodes import task_seed
from rwkv_rlhf.generation.replies import as_example
from rwkv_rlhf.generation.text_generation import build_request, generate_replies
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.log_probs import compute_log_probs, pack_examples
from rwkv_rlhf.objectives.preference import best_of_n_weights
from rwkv_rlhf.options.generation import EngineOptions, SamplingOptions
from rwkv_rlhf.tools import Toolset


def sample(
    model: Backbone,
    records: Sequence[Record],
    options: SamplingOptions,
    seed: Sequence[int],
    count: int = 1,
    engine_options: EngineOptions | None = None,
    toolset: Toolset | None = None,
) -> list[Request]:
    """`count` replies to each record's prompt. An environment is seeded by `seed[0]` alone."""
    engine, requests = Engine(model, engine_options, max_replies=len(records) * count), []
    for index, record in enumerate(records):
        columns = {"seed": task_seed([seed[0], index]), **(record.columns or {})}
        requests.append(
            build_request(model.chat_format, record.prompt, (*seed, index), count, columns)
        )
    generate_replies(engine, requests, options, model.chat_format, toolset)
    return requests


@torch.no_grad()
def kl_from(reference: Backbone, groups: Sequence[Request], temperature: float) -> float:
    """Nats a reply, estimated on each prompt's first. Both models must share the tokenizer."""
    firsts = [as_example(replace(group, replies=group.replies[:1])) for group in groups]
    total = sum(sum(group.replies[0].log_probs) for group in groups)
    for start in range(0, len(firsts), 16):
        batch = pack_examples(firsts[start : start + 16], reference.device)
        total -= float(compute_log_probs(reference, batch, temperature).log_probs.sum())
    return total / len(firsts)


def best_of_n(proxy: Tensor, measure: Tensor, n: int) -> float:
    """The mean `measure` of the reply that `proxy` picks among n. Both are [prompts, pool]."""
    return float(
        (measure.gather(1, proxy.argsort(1)) @ best_of_n_weights(proxy.shape[1], n)).mean()
    )


def best_of_n_kl(n: int) -> float:
    """An upper bound, reached if no two replies are alike."""
    return math.log(n) - (n - 1) / n
