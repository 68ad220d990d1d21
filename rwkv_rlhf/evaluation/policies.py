"""Samples a policy's replies for evaluation, and estimates KL divergence and best-of-n reward."""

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
    """Samples `count` replies to each record's prompt, and returns one request per record.

    Environments are seeded from `seed[0]` alone, so policies that share it get the same tasks.
    """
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
    """Estimates KL(policy || reference) in nats per reply, from the first reply to each prompt.

    `groups` holds the policy's sampled replies. The two models must share a tokenizer.
    """
    firsts = [as_example(replace(group, replies=group.replies[:1])) for group in groups]
    total = sum(sum(group.replies[0].log_probs) for group in groups)
    for start in range(0, len(firsts), 16):
        batch = pack_examples(firsts[start : start + 16], reference.device)
        total -= float(compute_log_probs(reference, batch, temperature).log_probs.sum())
    return total / len(firsts)


def best_of_n(proxy: Tensor, measure: Tensor, n: int) -> float:
    """Returns the expected `measure` of the reply that `proxy` ranks highest among n samples.

    Both tensors have shape [prompts, samples]. The result is averaged over the prompts.
    """
    return float(
        (measure.gather(1, proxy.argsort(1)) @ best_of_n_weights(proxy.shape[1], n)).mean()
    )


def best_of_n_kl(n: int) -> float:
    """Returns log(n) - (n - 1) / n, the KL of best-of-n sampling from the policy it samples.

    This is an upper bound, which is reached if no two replies are identical.
    """
    return math.log(n) - (n - 1) / n
