"""The `rwkv-rlhf eval` command, which evaluates a reward model or a policy."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import mean

import numpy as np
import torch

from rwkv_rlhf import console
from rwkv_rlhf.data.files.sources import find_sources
from rwkv_rlhf.data.record import Record, column_names
from rwkv_rlhf.data.schemas.feedback import first_rows, is_rated_alone
from rwkv_rlhf.data.schemas.kinds import PREFERENCE, PROMPT_ONLY, STEPWISE, ratings_kind
from rwkv_rlhf.data.schemas.reader import read_records
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.evaluation.accuracy import accuracy_report, categories
from rwkv_rlhf.evaluation.benchmarks import benchmark_report
from rwkv_rlhf.evaluation.policies import kl_from, sample
from rwkv_rlhf.evaluation.policy_report import Judged, PassRule, policy_report
from rwkv_rlhf.evaluation.probes import probe_report
from rwkv_rlhf.evaluation.ratings import ratings_report
from rwkv_rlhf.evaluation.report import Report, check_target, write_page
from rwkv_rlhf.evaluation.steps import steps_report
from rwkv_rlhf.generation.loading import load_policy
from rwkv_rlhf.models import control_tokens_of
from rwkv_rlhf.models.device import best_device
from rwkv_rlhf.models.reward.readouts import RatingReadout, StepReadout
from rwkv_rlhf.options.commands import EvalOptions
from rwkv_rlhf.options.generation import SamplingOptions
from rwkv_rlhf.rewards.factory import is_our_reward_model
from rwkv_rlhf.rewards.model import ModelReward
from rwkv_rlhf.rewards.weighted import WeightedReward
from rwkv_rlhf.storage.locate import locate
from rwkv_rlhf.support.json_files import to_json
from rwkv_rlhf.tools import Toolset, load_toolset


def evaluate(options: EvalOptions) -> None:
    """Evaluates `--policy`, or else the reward model `--model`, and prints and saves the report."""
    is_sampled = options.baseline or options.best_of > 1 or options.samples > 1
    if not options.policy and (is_sampled or options.reward.is_given or options.tools.enabled):
        raise UserError(
            "--baseline, --best_of, --samples, --reward and --tools judge a policy. Name it with "
            "--policy; or name only a reward model to evaluate, with --model."
        )
    if not (options.policy or options.model):
        raise UserError("Name what to evaluate: a reward model with --model, or --policy.")
    if options.report:
        check_target(Path(options.report).expanduser())
    report = _policies(options) if options.policy else _reward_model(options)

    if options.json:
        print(to_json(report.figures))
    for section in () if options.json else report.sections:
        if not section.examples:
            console.out.print(console.table(section.header, section.rows, section.title))
            console.out.print(f"{section.note}\n" if section.note else "")
    if options.report:
        title = f"{options.policy or ' and '.join(options.model)} on {', '.join(options.data)}"
        write_page(report, title, Path(options.report).expanduser())
        console.info(f"Plots and examples are in {options.report}.")


def _reward_model(options: EvalOptions) -> Report:
    """Evaluates a reward model on preferences, ratings or step labels, as the data has them.

    Any reward model can rank preferences. Ratings and steps need a model that was trained on them.
    """
    reward = ModelReward(options.model, normalize=False, trusted=options.trust_remote_code)
    reward.to(best_device(options.device), options.dtype)
    model, kind = reward.models[0], PREFERENCE
    readout = model.readout if len(reward.models) == 1 else None
    rows = first_rows(find_sources(options.data), options)
    if isinstance(readout, StepReadout) and any("steps" in row.names for row in rows):
        kind = STEPWISE
    elif isinstance(readout, RatingReadout) and all(map(is_rated_alone, rows)):
        kind = ratings_kind(readout.names)
    tokens = control_tokens_of(options.model, options.trust_remote_code)
    records = read_records(
        options.data, kind, options, keep=True, held_out=True, control_tokens=tokens
    )
    groups = categories(records, options.by)
    score = partial(_scores, reward)
    if kind is PREFERENCE:
        scores = score(records)
        accuracy = accuracy_report(records, scores, groups, _temperature(reward))
        report = benchmark_report(records, scores) + accuracy
    elif isinstance(readout, RatingReadout):
        ratings = torch.cat(model.predict(records, show_progress=True)).numpy()
        report = ratings_report(records, ratings, readout.attributes, groups)
    else:
        probabilities = [own[:, 0].tolist() for own in model.predict(records, show_progress=True)]
        return steps_report(records, probabilities, options.step_threshold, groups)
    return report + probe_report(records, score, options.prompts, options.seed)


def _scores(reward: ModelReward, records: Sequence[Record]) -> list[list[float]]:
    """Returns the scores of each record's responses.

    A response that is in several pairs of a row is scored once, so equal texts tie exactly.
    """
    merged: list[Record] = []
    for _, run in groupby(records, lambda record: (record.prompt, id(record.columns or record))):
        pairs = list(run)
        responses = dict.fromkeys(response for pair in pairs for response in pair.responses)
        merged.append(pairs[0]._replace(responses=tuple(responses)))
    # An ensemble's scores are normalised, so they are scaled back to its members' units.
    scale = mean(model.scale for model in reward.models) if reward.normalize else 1
    values = (reward.score_heads(merged, show_progress=True).mean(-1) * scale).tolist()
    texts = ((record.prompt, response) for record in merged for response in record.responses)
    found = dict(zip(texts, values, strict=True))
    return [[found[record.prompt, response] for response in record.responses] for record in records]


def _temperature(reward: ModelReward) -> float | None:
    """Returns the divisor that turns a margin from `_scores` into a log-odds, if there is one."""
    if not all(model.gives_log_odds for model in reward.models):
        return None
    scales = [(model.scale, model.scale / model.temperature) for model in reward.models]
    return sum(raw for raw, _ in scales) / sum(calibrated for _, calibrated in scales)


def _policies(options: EvalOptions) -> Report:
    tokens = control_tokens_of([str(options.policy)], options.trust_remote_code)
    records = read_records(options.data, PROMPT_ONLY, options, held_out=True, control_tokens=tokens)
    toolset = load_toolset(options.tools, column_names(records))
    reward = _load_reward(options, column_names(records), toolset)
    reward.check_records(lambda: records)
    verifier = _verifying_source(options, reward)
    if not options.tools.environment:  # an environment may give duplicate prompts different tasks
        records = [*{(x.prompt, verifier and repr(x.columns)): x for x in records}.values()]
    order = np.random.default_rng(options.seed).permutation(len(records))[: options.prompts]
    chosen = [records[index] for index in order]
    if len(chosen) < len(records):
        console.info(
            f"Only a random {len(chosen):,} of the {len(records):,} prompts are judged. To judge "
            f"them all: --prompts {len(records)}",
            "yellow",
        )
    ours = [source for source in reward.sources if isinstance(source, ModelReward)]

    load = partial(
        load_policy,
        device=best_device(options.device),
        dtype=options.dtype,
        trust_remote_code=options.trust_remote_code,
        default_template=ours[0].chat_formats[0].template if ours else None,
        toolset=toolset,
        prompts=[record.prompt for record in records],
        thinking=options.sampling.thinking,
    )

    def judged(name: str, sampling: SamplingOptions, count: int) -> Judged:
        model, seed = models[name], [options.seed, list(models).index(name)]
        groups = sample(model, chosen, sampling, seed, count, options.generation, toolset)
        totals = reward(groups, model.chat_format.tokenizer).view(len(groups), -1)
        parts = torch.tensor([score.by_source for group in groups for score in group.scores])
        return Judged(groups, totals, dict(zip(reward.names, parts.T, strict=True)))

    models, sampling = {"policy": load(str(options.policy))}, options.sampling
    if options.baseline:  # one that stores no template is prompted as the policy is
        template = models["policy"].chat_format.template
        models["baseline"] = load(options.baseline, default_template=template)
    counts = {"policy": max(options.samples, options.best_of), "baseline": options.samples}
    sides = {name: judged(name, sampling, counts[name]) for name in models}
    argmax = replace(sampling, temperature=0)
    greedy = {name: judged(name, argmax, 1) for name in models if verifier}
    kl, baseline = None, models.get("baseline")
    tokenizer = models["policy"].chat_format.tokenizer
    if baseline and sampling.is_unbiased and baseline.chat_format.tokenizer.equals(tokenizer):
        kl = kl_from(baseline, sides["policy"].groups, sampling.temperature)
    rule = PassRule(verifier or "", options.pass_threshold)
    return policy_report(sides, greedy, rule, kl, len(records))


def _verifying_source(options: EvalOptions, reward: WeightedReward) -> str | None:
    """Returns the name of the reward source that decides whether a reply is correct, or None.

    This is `--pass_source`, or else an answer check, or else the first source that is not a model.
    Models are skipped because their scores have no natural threshold for "correct".
    """
    if options.pass_source and options.pass_source not in reward.names:
        raise UserError(f"--pass_source must be one of: {', '.join(reward.names)}.")
    names = [x for x, source in zip(reward.names, reward.sources, strict=True) if not source.models]
    answer_checks = [name for name in names if name in ("math", "exact_match")]
    return options.pass_source or next(iter(answer_checks + names), None)


def _load_reward(
    options: EvalOptions, columns: Sequence[str], toolset: Toolset | None
) -> WeightedReward:
    """Builds the reward that scores the policy, from `--model` and the `--reward` options.

    If `--model` names several reward models trained by `rm`, they form an ensemble.
    """
    wanted = replace(options.reward, model=[*options.model, *options.reward.model])
    if sum(is_our_reward_model(locate(name)) for name in options.model) > 1:
        wanted = replace(wanted, ensemble=wanted.ensemble or "mean")
    reward = WeightedReward(wanted, columns, options.trust_remote_code, toolset)
    reward.to(best_device(options.device), options.dtype)
    return reward
