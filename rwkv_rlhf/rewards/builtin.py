"""The rewards that `reward.function` takes by name."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rwkv_rlhf.errors import UserError, did_you_mean, join_first
from rwkv_rlhf.options.reward_sources import BUILTIN_REWARDS, RewardOptions
from rwkv_rlhf.rewards.group import Group
from rwkv_rlhf.rewards.math_check import MathChecker
from rwkv_rlhf.rewards.source import CallContext, RewardSource
from rwkv_rlhf.text.answers import final_answer, marked_answer, normalize_answer
from rwkv_rlhf.text.reasoning import CLOSE, OPEN, split_reasoning


class _Builtin(RewardSource):
    reads_reasoning = True

    def __init__(self, name: str, options: RewardOptions, columns: Sequence[str]) -> None:
        self.name = self.short_name = name
        self.options = options


class _AnswerCheck(_Builtin):
    """Against a column, which holds an answer or a list of them. None where that is empty."""

    def __init__(self, name: str, options: RewardOptions, columns: Sequence[str]) -> None:
        super().__init__(name, options, columns)
        if (column := options.answer_column) not in columns:
            raise UserError(
                f"The reward {name} needs the column {column}.{did_you_mean(column, columns)} "
                f"Name one with --reward.answer_column: {join_first(columns, 20) or 'none'}."
            )

    def _cases(self, groups: Sequence[Group]) -> list[tuple[list[str], str]]:
        """For each reply: the right answers, and its text."""
        cases = []
        for group in groups:
            cell = (group.record.columns or {}).get(self.options.answer_column)
            given = [x for x in (cell if isinstance(cell, list) else [cell]) if x is not None]
            answers = [answer for x in given if (answer := final_answer(_as_text(x)))]
            cases += [(answers, text) for text in group.texts]
        return cases


class ExactMatch(_AnswerCheck):
    """1 if the final answer is the column's, but for case, spaces and a full stop."""

    def __call__(self, groups: Sequence[Group], context: CallContext) -> list[bool | None]:
        return [
            normalize_answer(final_answer(text)) in map(normalize_answer, right) if right else None
            for right, text in self._cases(groups)
        ]


class MathAnswer(_AnswerCheck):
    """1 if math-verify finds the answer after any reasoning equal to the column's."""

    overlaps_generation = True

    def __init__(self, name: str, options: RewardOptions, columns: Sequence[str]) -> None:
        super().__init__(name, options, columns)
        self.checker = MathChecker()

    async def __call__(self, groups: Sequence[Group], context: CallContext) -> Any:
        cases = [(right, _for_math_verify(text)) for right, text in self._cases(groups)]
        verdicts = await self.checker.check_all(cases)
        for verdict in verdicts:
            context.log_metric("math_timeouts", verdict == "timeout")
        return [None if verdict == "no answer" else verdict == "right" for verdict in verdicts]


class ReasoningFormat(_Builtin):
    """1 for one block of reasoning, which is not empty, and then an answer."""

    def __call__(self, groups: Sequence[Group], context: CallContext) -> list[bool]:
        return [
            text.lstrip().startswith(f"{OPEN}>")
            and text.count(OPEN) == text.count(CLOSE) == 1
            and all(split_reasoning(text))
            for group in groups
            for text in group.texts
        ]


class LengthBudget(_Builtin):
    """0 up to the budget of sampled tokens, and down to -1 at twice as many."""

    def __init__(self, name: str, options: RewardOptions, columns: Sequence[str]) -> None:
        super().__init__(name, options, columns)
        if not options.length_budget:
            raise UserError(f"The reward {name} needs its tokens: --reward.length_budget N.")
        self.budget = options.length_budget

    def __call__(self, groups: Sequence[Group], context: CallContext) -> list[float]:
        lengths = (len(reply.log_probs) for group in groups for reply in group.replies)
        return [min(max(1 - length / self.budget, -1), 0) for length in lengths]


def _as_text(cell: object) -> str:
    return np.format_float_positional(cell, trim="-") if isinstance(cell, float) else str(cell)


def _for_math_verify(reply: str) -> str:
    """Of our marks it knows only the box, and it reads LaTeX only within one or within dollars."""
    answer, marked = split_reasoning(reply)[1], marked_answer(reply)
    if marked is None or "\\boxed" in answer:
        return answer
    return marked if marked.count("$") > 1 else f"\\boxed{{{marked.lstrip('$')}}}"


_CLASSES: tuple[type[_Builtin], ...] = (MathAnswer, ExactMatch, ReasoningFormat, LengthBudget)
BUILTINS = dict(zip(BUILTIN_REWARDS, _CLASSES, strict=True))
