"""Builds the report on a policy and an optional baseline, from replies to the same prompts."""

from collections.abc import Mapping, Sequence
from math import isnan
from statistics import mean
from typing import Any, NamedTuple

from torch import Tensor

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.evaluation.correctness import Outcomes, correctness, powers_of_two
from rwkv_rlhf.evaluation.policies import best_of_n, best_of_n_kl
from rwkv_rlhf.evaluation.report import BLUE, ORANGE, Z_95, Proportion, Report, Section, new_axes
from rwkv_rlhf.generation import Episode, Request
from rwkv_rlhf.generation.replies import as_record
from rwkv_rlhf.objectives.preference import pairwise_accuracy
from rwkv_rlhf.text.messages import content

_SHOWN = 20  # replies in the report
_NO_KL = "needs a shared tokenizer, and plain temperature sampling"


class PassRule(NamedTuple):
    """Counts a reply as correct if the reward named `source` gives it at least `threshold`."""

    source: str
    threshold: float


class Judged(NamedTuple):
    """One policy's sampled replies and their rewards. An unscored reply has the reward NaN."""

    groups: Sequence[Request]
    scores: Tensor  # [prompts, samples]
    by_source: Mapping[str, Tensor]  # each [replies]

    def outcomes(self, rule: PassRule) -> list[Outcomes]:
        """Returns, for each prompt, its scored replies as (text, is_correct) pairs."""
        by_prompt = self.by_source[rule.source].reshape(self.scores.shape).tolist()
        return [
            [
                (x, y >= rule.threshold)
                for x, y in zip(group.texts, own, strict=True)
                if not isnan(y)
            ]
            for group, own in zip(self.groups, by_prompt, strict=True)
        ]


def policy_report(
    sides: Mapping[str, Judged],
    greedy: Mapping[str, Judged],
    rule: PassRule,
    kl: float | None,
    prompts_in_data: int,
) -> Report:
    """Builds the report on a policy: rewards, correctness, win rate, best-of-n and examples.

    `sides` holds the sampled replies under "policy" and, optionally, "baseline". `greedy` holds
    their greedy replies. If it is empty, the section on correctness is left out.
    """
    report = Report({"prompts": len(sides["policy"].groups), "prompts_in_data": prompts_in_data})
    _add_replies(report, sides)
    if greedy:
        _add_correctness(report, sides, greedy, rule)
    if "baseline" in sides:
        _add_win_rate(report, sides["policy"].scores[:, 0], sides["baseline"].scores[:, 0], kl)
    if sides["policy"].scores.shape[1] > 1:
        _add_best_of(report, sides["policy"].scores)

    shown: list[list[object]] = [[content(x.prompt)] for x in sides["policy"].groups[:_SHOWN]]
    for judged in sides.values():
        for cells, group, scores in zip(shown, judged.groups, judged.scores, strict=False):
            cells += [content(as_record(group).responses[0]), float(scores[0])]
    names = [title for name in sides for title in (name.capitalize(), "Reward")]
    report.sections.append(Section("Side by side", ("Prompt", *names), shown, examples=True))
    return report


def _scored(values: Tensor) -> Tensor:
    return values[~values.isnan()]


def _add_replies(report: Report, sides: Mapping[str, Judged]) -> None:
    for name, judged in sides.items():
        replies = [reply for group in judged.groups for reply in group.replies]
        if not len(means := _scored(judged.scores.nanmean(1))):
            raise UserError(f"The reward gave only None for the replies of the {name}.")
        # The prompts are independent, and a prompt's replies are not.
        centre = float(means.mean())
        error = float(means.std()) / len(means) ** 0.5 if len(means) > 1 else 0
        own: dict[str, Any] = {
            "reward": centre,
            "reward_interval": [centre - Z_95 * error, centre + Z_95 * error]
            if len(means) > 1
            else None,
            "reward_by_source": {
                x: float(y.nanmean()) for x, y in judged.by_source.items() if len(_scored(y))
            },
            "unscored": int(judged.scores.isnan().sum()),
            "reply_length": float(mean(len(reply.log_probs) for reply in replies)),
            "stop_rate": float(mean(reply.stopped for reply in replies)),
        }
        if episodes := [reply for reply in replies if isinstance(reply, Episode)]:
            own["tool_calls"] = float(mean(episode.tool_calls for episode in episodes))
            own["tool_errors"] = float(mean(episode.tool_errors for episode in episodes))
        report.figures[name] = own

    figures = [report.figures[name] for name in sides]
    intervals = [own["reward_interval"] for own in figures]
    rows = [
        ["Reward", *(own["reward"] for own in figures)],
        ["95% interval", *("{:.3f} to {:.3f}".format(*ends) if ends else "" for ends in intervals)],
    ]
    for source in sources if len(sources := sides["policy"].by_source) > 1 else ():
        rows.append([f"From {source}", *(x["reward_by_source"].get(source, "") for x in figures)])
    labels = {"reply_length": "Tokens", "stop_rate": "Fraction that stops"}
    labels |= {"tool_calls": "Tool calls", "tool_errors": "Calls that fail"}
    labels |= {"unscored": "Left out, with no score"} if any(x["unscored"] for x in figures) else {}
    rows += [
        [label, *(x[key] for x in figures)] for key, label in labels.items() if key in figures[0]
    ]

    figure, axes = new_axes("reward", "fraction of replies")
    scores = [_scored(judged.scores).numpy() for judged in sides.values()]
    weights = [[1 / len(own)] * len(own) for own in scores]
    axes.hist(scores, 15, weights=weights, color=[BLUE, ORANGE][: len(sides)], label=list(sides))
    axes.legend(frameon=False)
    count, total = report.figures["prompts"], report.figures["prompts_in_data"]
    which = f"a random {count:,} of the {total:,}" if count < total else f"all {count:,}"
    note = f"These are means over the replies to {which} prompts."
    report.sections.append(
        Section("Replies", ("", *map(str.capitalize, sides)), rows, note, figure)
    )


def _add_correctness(
    report: Report, sides: Mapping[str, Judged], greedy: Mapping[str, Judged], rule: PassRule
) -> None:
    rows = []
    for name, judged in sides.items():
        found = correctness(judged.outcomes(rule), greedy[name].outcomes(rule))
        for measure, rate in found.items():
            report.figures[name][measure] = {"value": rate.value, "interval": [rate.low, rate.high]}
            rows.append((name.capitalize(), measure, rate.value, rate.interval))
    note = f"A reply is correct if {rule.source} gives it at least {rule.threshold:g}."
    report.sections.append(Section("Correct", ("", "Measure", "Value", "95% interval"), rows, note))


def _add_win_rate(report: Report, ours: Tensor, theirs: Tensor, kl: float | None) -> None:
    if not (both := ~(ours + theirs).isnan()).any():
        return
    rate = Proportion.of(pairwise_accuracy(ours[both], theirs[both]).tolist())
    report.figures |= {"win_rate": rate.value, "interval": [rate.low, rate.high], "kl": kl}
    row = (rate.value, rate.interval, _NO_KL if kl is None else kl)
    note = "This compares each prompt's first replies. A reward flatters a policy trained on it."
    columns = ("Win rate", "95% interval", "KL, nats a reply")
    report.sections.append(Section("Against the baseline", columns, [row], note))


def _add_best_of(report: Report, scores: Tensor) -> None:
    pools = [_scored(own)[None] for own in scores]
    sizes = powers_of_two(max(pool.numel() for pool in pools))
    rows = [
        (n, mean(best_of_n(x, x, n) for x in pools if x.numel() >= n), best_of_n_kl(n))
        for n in sizes
    ]
    report.figures["best_of"] = [{"n": n, "reward": reward, "kl": kl} for n, reward, kl in rows]
    figure, axes = new_axes("n", "reward of the best")
    axes.plot(sizes, [row[1] for row in rows], color=BLUE, marker="o")
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, list(map(str, sizes)))
    report.sections.append(Section("Best of n", ("n", "Reward", "KL, at most"), rows, "", figure))
