"""`rwkv-rlhf eval`"""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import mean

import numpy as np
import torch

from rwkv_rlhf import console
from rwkv_rlhf.data.kinds import PREFERENCE, PROMPT_ONLY
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.records import read_records
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.evaluation.accuracy import accuracy_report, categories
from rwkv_rlhf.evaluation.policies import kl_from, policy_report, sample
from rwkv_rlhf.evaluation.report import Report, check_target, write_page
from rwkv_rlhf.generation.loading import open_language_model, place_language_model
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.device import best_device
from rwkv_rlhf.options.tools import EvalOptions
from rwkv_rlhf.rewards.model import ModelReward
from rwkv_rlhf.text.messages import without_prefill


def evaluate(options: EvalOptions) -> None:
    """`rwkv-rlhf eval`"""
    if not options.policy and (options.baseline or options.best_of > 1):
        raise UserError("--baseline and --best_of judge a policy. Name it with --policy.")
    if options.report:
        check_target(Path(options.report).expanduser())
    reward = ModelReward(options.model, bool(options.policy), trusted=options.trust_remote_code)
    reward.to(best_device(options.device), getattr(torch, options.dtype))
    report = _policies(options, reward) if options.policy else _accuracy(options, reward)

    if options.json:
        print(json.dumps(report.figures))
    for section in () if options.json else report.sections:
        if not section.examples:
            console.out.print(console.table(section.header, section.rows, section.title))
            console.out.print(section.note + "\n" * bool(section.note))
    if options.report:
        title = f"{options.policy or reward.name} on {', '.join(options.data)}"
        write_page(report, title, Path(options.report).expanduser())
        console.info(f"Plots and examples are in {options.report}.")


def _accuracy(options: EvalOptions, reward: ModelReward) -> Report:
    records = read_records(options.data, PREFERENCE, options, keep=True, held_out=True)
    groups = categories(records, options.by)
    # Calibration needs log-odds, so an ensemble's normalised scores are scaled back.
    scale = mean(model.scale for model in reward.models) if reward.normalize else 1
    scores = (reward.score_heads(records, show_progress=True).mean(-1) * scale).split(
        [len(record.responses) for record in records]
    )
    return accuracy_report(records, [rewards.tolist() for rewards in scores], groups)


def _policies(options: EvalOptions, reward: ModelReward) -> Report:
    def load(source: str) -> Backbone:
        model = open_language_model(
            source,
            trust_remote_code=options.trust_remote_code,
            template=reward.chat_formats[0].template,
        )
        has_roles = any(record.has_roles for record in records)
        chat_format = model.chat_format.with_settings(thinking=options.sampling.thinking)
        model.chat_format = chat_format.resolve(None, has_roles)
        return place_language_model(model, best_device(options.device), options.dtype)

    records = read_records(options.data, PROMPT_ONLY, options, held_out=True)
    distinct = list(dict.fromkeys(record.prompt for record in records))
    chosen = np.random.default_rng(options.seed).permutation(len(distinct))[: options.prompts]
    prompts = [distinct[index] for index in chosen]
    policy = load(options.policy or "")
    baseline = load(options.baseline) if options.baseline else None

    sampling, engine = options.sampling, options.generation
    ours = sample(policy, prompts, sampling, [options.seed, 0], options.best_of, engine)
    theirs = kl = None
    if baseline:
        theirs = sample(baseline, prompts, sampling, [options.seed, 1], 1, engine)
        same_tokens = baseline.chat_format.tokenizer.equals(policy.chat_format.tokenizer)
        if same_tokens and sampling.is_unbiased:
            kl = kl_from(baseline, ours, sampling.temperature)

    def judge(records: Sequence[Record]) -> torch.Tensor:
        whole = [record._replace(prompt=without_prefill(record.prompt)) for record in records]
        return reward.score_heads(whole, show_progress=True).mean(-1)

    return policy_report(judge, ours, theirs, kl)
