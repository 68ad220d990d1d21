"""Computes the metrics and the sample rows that are logged for sampled replies."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from rwkv_rlhf.generation import Episode
from rwkv_rlhf.generation.decoding.requests import Request, total_scores
from rwkv_rlhf.rl.rollout import Rollout
from rwkv_rlhf.text.messages import content
from rwkv_rlhf.training.mean_metrics import MeanMetrics

_LOGGED_SAMPLES, _LOGGED_VAL_SAMPLES = 4, 8


def reply_metric_names(has_tools: bool) -> list[str]:
    """Returns the names that `add_reply_metrics` logs."""
    of_episodes = ["turns", "tool_calls", "tool_errors"] if has_tools else []
    return ["reply_length", "stop_rate", *of_episodes]


def score_metric_names(source_names: Sequence[str], has_reference: bool) -> list[str]:
    """Returns the names that `add_score_metrics` and `add_rollout_metrics` log."""
    rewards, kl = [f"reward/{name}" for name in source_names], ["kl"] if has_reference else []
    return ["score", "unscored", *rewards, *kl, "entropy", "sampler_gap"]


def add_reply_metrics(groups: Sequence[Request], stage: str, means: MeanMetrics) -> None:
    """Adds the replies' lengths, stop rate, turns and tool calls to `means`, as `STAGE/NAME`."""
    replies = [reply for each in groups for reply in each.replies]
    episodes = [reply for reply in replies if isinstance(reply, Episode)]
    metrics = {
        "reply_length": [len(reply.log_probs) for reply in replies],
        "stop_rate": [reply.stopped for reply in replies],
        "turns": [sum(turn.role == "assistant" for turn in each.turns) for each in episodes],
        "tool_calls": [episode.tool_calls for episode in episodes],
        "tool_errors": [episode.tool_errors for episode in episodes],
    }
    for name, values in metrics.items():
        means.add(f"{stage}/{name}", torch.tensor(values))


def add_score_metrics(
    groups: Sequence[Request], source_names: Sequence[str], stage: str, means: MeanMetrics
) -> None:
    """Adds the total score, each source's reward and the unscored fraction to `means`.

    A reply whose reward is NaN is left out of that reward's mean.
    """
    scores = total_scores(groups).flatten()
    parts = torch.tensor([score.by_source for each in groups for score in each.scores]).T
    metrics = {"score": scores, "unscored": scores.isnan()}
    metrics |= {f"reward/{name}": part for name, part in zip(source_names, parts, strict=True)}
    for name, values in metrics.items():
        means.add(f"{stage}/{name}", values[~values.isnan()])


def add_rollout_metrics(rollout: Rollout, stage: str, means: MeanMetrics) -> None:
    """Adds the KL, the entropy and the sampler-trainer log-probability gap to `means`."""
    mask = rollout.loss_mask
    if rollout.ref_log_probs is not None:
        means.add(f"{stage}/kl", rollout.kl)
    means.add(f"{stage}/entropy", rollout.entropy[mask])
    means.add(f"{stage}/sampler_gap", (rollout.sampler_log_probs - rollout.log_probs)[mask].abs())


def first_samples(groups: Sequence[Request], rollout: Rollout | None) -> list[dict[str, Any]]:
    """Returns rows for `samples.jsonl`: the first reply to each of the first few prompts."""
    kl = rollout.kl if rollout and rollout.ref_log_probs is not None else None
    return [
        sample_row(group, None if kl is None else float(kl[index, 0]))
        for index, group in enumerate(groups[:_LOGGED_SAMPLES])
    ]


def logged_val_prompts(count: int) -> set[int]:
    """Returns the few of `count` validation prompts whose replies are logged, spread over all."""
    return {place * count // _LOGGED_VAL_SAMPLES for place in range(_LOGGED_VAL_SAMPLES)}


def sample_row(group: Request, kl: float | None = None) -> dict[str, Any]:
    """Returns a prompt and its first reply, as a row for a file of samples."""
    reply = group.replies[0]
    row: dict[str, Any] = {"prompt": content(group.prompt), "reply": reply.text}
    if reply.score:
        row["score"] = None if math.isnan(reply.score.total) else reply.score.total
    if reply.score and reply.score.monitors:
        row["monitors"] = reply.score.monitors
    if kl is not None:
        row["kl"] = kl
    row["stopped"] = reply.stopped
    if isinstance(reply, Episode):
        row |= {"prompt": content(reply.prompt), "messages": reply.messages}
    if reply.score and reply.score.extras:
        row["extra"] = reply.score.extras
    return row
