"""Policies, judged by a reward model on their replies to the same prompts."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.evaluation.report import BLUE, ORANGE, Proportion, Report, Section, new_axes
from rwkv_rlhf.generation import Engine, Request
from rwkv_rlhf.generation.text_generation import build_request, generate_replies
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.log_probs import compute_log_probs
from rwkv_rlhf.objectives.preference import best_of_n_weights, pairwise_accuracy
from rwkv_rlhf.options.generation import EngineOptions, SamplingOptions
from rwkv_rlhf.packing import TokenKind, pack, span
from rwkv_rlhf.text import Text
from rwkv_rlhf.text.messages import content

_SHOWN = 20  # replies in the report
_NO_KL = "needs one tokenizer, and sampling by temperature alone"

Scorer = Callable[[Sequence[Record]], Tensor]
"""A score for each response of each record."""


class Generations(NamedTuple):
    """A policy's replies to some prompts."""

    records: list[Record]  # each prompt, with the texts of its replies
    requests: list[Request]


def sample(
    model: Backbone,
    prompts: Sequence[Text],
    options: SamplingOptions,
    seed: Sequence[int],
    count: int = 1,
    engine_options: EngineOptions | None = None,
) -> Generations:
    """`count` replies to each prompt."""
    engine = Engine(model, engine_options, max_replies=len(prompts) * count)
    requests = [
        build_request(model.chat_format, prompt, (*seed, index), count)
        for index, prompt in enumerate(prompts)
    ]
    generate_replies(engine, requests, options, model.chat_format)
    records = [
        Record(request.prompt, tuple(reply.text for reply in request.replies))
        for request in requests
    ]
    return Generations(records, requests)


@torch.no_grad()
def kl_from(reference: Backbone, sampled: Generations, temperature: float) -> float:
    """Nats a reply, estimated on each prompt's first. Both models must share the tokenizer."""
    firsts = [(request.tokens, request.replies[0]) for request in sampled.requests]
    sequences = [
        np.concatenate([span(prompt, TokenKind.PROMPT), span(reply.token_ids, TokenKind.RESPONSE)])
        for prompt, reply in firsts
    ]
    total = sum(sum(reply.log_probs) for _, reply in firsts)
    for start in range(0, len(sequences), 16):
        batch = pack(sequences[start : start + 16]).to(reference.device)
        total -= float(compute_log_probs(reference, batch, temperature).log_probs.sum())
    return total / len(sequences)


def best_of_n(proxy: Tensor, measure: Tensor, n: int) -> float:
    """The mean `measure` of the reply that `proxy` picks among n. Both are [prompts, pool]."""
    return float(
        (measure.gather(1, proxy.argsort(1)) @ best_of_n_weights(proxy.shape[1], n)).mean()
    )


def best_of_n_kl(n: int) -> float:
    """An upper bound, reached if no two replies are alike."""
    return math.log(n) - (n - 1) / n


def policy_report(
    judge: Scorer, policy: Generations, baseline: Generations | None, kl: float | None
) -> Report:
    """Rewards and replies; with a baseline, also the win rate and the KL."""
    report, prompts = Report(), len(policy.records)
    sides = {"policy": policy} | ({"baseline": baseline} if baseline else {})
    scores = {
        name: judge(generations.records).view(prompts, -1) for name, generations in sides.items()
    }
    rows = []
    for name, generations in sides.items():
        first = [request.replies[0] for request in generations.requests]
        own = {
            "reward": float(scores[name][:, 0].mean()),
            "reply_length": sum(len(reply.token_ids) for reply in first) / prompts,
            "stop_rate": sum(reply.stopped for reply in first) / prompts,
        }
        report.figures[name] = own
        rows.append((name.capitalize(), *own.values()))
    figure, axes = new_axes("reward", "replies")
    firsts = [values[:, 0].tolist() for values in scores.values()]
    axes.hist(firsts, 15, color=[BLUE, ORANGE][: len(scores)], label=list(scores))
    axes.legend(frameon=False)
    header, note = ("", "Reward", "Tokens", "Fraction that stops"), f"On {prompts:,} prompts."
    report.sections.append(Section("Replies", header, rows, note, figure))

    if baseline:
        rate = Proportion.of(
            pairwise_accuracy(scores["policy"][:, 0], scores["baseline"][:, 0]).tolist()
        )
        report.figures |= {"win_rate": rate.value, "interval": [rate.low, rate.high], "kl": kl}
        row = (rate.value, rate.interval, _NO_KL if kl is None else kl)
        note = "A policy that was trained against this reward model is flattered by it."
        columns = ("Win rate", "95% interval", "KL, nats a reply")
        report.sections.append(Section("Against the baseline", columns, [row], note))
    if scores["policy"].shape[1] > 1:
        _best_of(report, scores["policy"])

    shown: list[list[object]] = [[content(record.prompt)] for record in policy.records[:_SHOWN]]
    for name, generations in sides.items():
        for cells, record, score in zip(shown, generations.records, scores[name], strict=False):
            cells += [content(record.responses[0]), float(score[0])]
    names = [title for name in sides for title in (name.capitalize(), "Reward")]
    report.sections.append(Section("Side by side", ("Prompt", *names), shown, examples=True))
    return report


def _best_of(report: Report, scores: Tensor) -> None:
    pool = scores.shape[1]
    sizes = sorted({*(2**power for power in range(pool.bit_length())), pool})
    rows = [(n, best_of_n(scores, scores, n), best_of_n_kl(n)) for n in sizes]
    report.figures["best_of"] = [{"n": n, "reward": reward, "kl": kl} for n, reward, kl in rows]
    figure, axes = new_axes("n", "reward of the best")
    axes.plot(sizes, [row[1] for row in rows], color=BLUE, marker="o")
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, list(map(str, sizes)))
    report.sections.append(Section("Best of n", ("n", "Reward", "KL, at most"), rows, "", figure))
