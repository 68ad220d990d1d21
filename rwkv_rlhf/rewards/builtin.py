"""The built-in reward functions, which `reward.function` selects by name."""

from collections.abc import Iterable, Sequence
from typing import Any

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.errors import UserError, did_you_mean, join_first
from rwkv_rlhf.generation import Request
from rwkv_rlhf.options.reward_sources import BUILTIN_REWARDS, RewardOptions
from rwkv_rlhf.rewards.answers.answer_column import AnswerColumn
from rwkv_rlhf.rewards.answers.final_answer import Answer, final_answer, normalize_answer
from rwkv_rlhf.rewards.answers.math_check import MathChecker
from rwkv_rlhf.rewards.answers.math_values import MathValue, math_value
from rwkv_rlhf.rewards.source import CallContext, RewardSource
from rwkv_rlhf.text.reasoning import CLOSE, OPEN, split_reasoning


class _Builtin(RewardSource):
    reads_reasoning = True

    def __init__(self, name: str, options: RewardOptions, columns: Sequence[str]) -> None:
        self.name = self.short_name = name
        self.options = options


class _AnswerCheck(_Builtin):
    """Base class of the rewards that compare a reply's final answer with a dataset column.

    The column holds one correct answer or a list of them. Where it is empty, the reward is None.
    """

    def __init__(self, name: str, options: RewardOptions, columns: Sequence[str]) -> None:
        super().__init__(name, options, columns)
        self.column = AnswerColumn(options.answer_column, columns)
        if not self.column.exists:
            wanted = options.answer_column
            raise UserError(
                f"The reward {name} needs the column {wanted}.{did_you_mean(wanted, columns)} "
                f"Name one with --reward.answer_column: {join_first(columns, 20) or 'none'}."
            )

    def check_records(self, records: Iterable[Record]) -> None:
        has_answers = [bool(self.column.answers(record)) for record in records]
        if has_answers and not any(has_answers):
            raise UserError(
                f"No record has an answer in {self.options.answer_column}, which the reward "
                f"{self.name} compares with. Name another with --reward.answer_column."
            )

    def _cases(self, requests: Sequence[Request]) -> list[tuple[list[str], Answer]]:
        """Returns, for each reply, the correct answers and the reply's own final answer."""
        return [
            (self.column.answers(request.record), final_answer(text))
            for request in requests
            for text in request.texts
        ]


class ExactMatch(_AnswerCheck):
    """The `exact_match` reward: 1 if the final answer equals a correct answer, and 0 otherwise.

    The comparison ignores case, repeated spaces and a trailing full stop.
    """

    def __call__(self, requests: Sequence[Request], context: CallContext) -> list[bool | None]:
        return [
            normalize_answer(given.text) in [normalize_answer(final_answer(x).text) for x in right]
            if right
            else None
            for right, given in self._cases(requests)
        ]


class MathAnswer(_AnswerCheck):
    """The `math` reward: 1 if the final answer is mathematically equal to a correct one, else 0."""

    overlaps_generation = True

    def __init__(self, name: str, options: RewardOptions, columns: Sequence[str]) -> None:
        super().__init__(name, options, columns)
        self.checker = MathChecker()

    async def __call__(self, requests: Sequence[Request], context: CallContext) -> Any:
        cases = [
            (list(map(_gold_value, right)), math_value(given))
            for right, given in self._cases(requests)
        ]
        verdicts = await self.checker.check_all(cases)
        for verdict in verdicts:
            context.log_metric("math_timeouts", verdict == "timeout")
        pairs = zip(cases, verdicts, strict=True)
        return [verdict == "right" if golds else None for (golds, _), verdict in pairs]


class ReasoningFormat(_Builtin):
    """Gives 1 to a reply that is one non-empty `<think>` block followed by an answer, else 0."""

    def __call__(self, requests: Sequence[Request], context: CallContext) -> list[bool]:
        return [
            text.lstrip().startswith(f"{OPEN}>")
            and text.count(OPEN) == text.count(CLOSE) == 1
            and all(split_reasoning(text))
            for request in requests
            for text in request.texts
        ]


class LengthBudget(_Builtin):
    """A length penalty: 0 up to `reward.length_budget` sampled tokens, -1 from twice that many.

    In between, the reward falls linearly.
    """

    def __init__(self, name: str, options: RewardOptions, columns: Sequence[str]) -> None:
        super().__init__(name, options, columns)
        if not options.length_budget:
            raise UserError(f"The reward {name} needs a token budget: --reward.length_budget N.")
        self.budget = options.length_budget

    def __call__(self, requests: Sequence[Request], context: CallContext) -> list[float]:
        lengths = (len(reply.log_probs) for request in requests for reply in request.replies)
        return [min(max(1 - length / self.budget, -1), 0) for length in lengths]


def _gold_value(cell: str) -> MathValue:
    """Parses the correct answer in a dataset cell as a mathematical value.

    A one-line cell is taken whole. A longer cell may be a worked solution that ends in the answer.
    """
    answer = final_answer(cell)
    return math_value(answer if "\n" in answer.text else answer._replace(is_marked=True))


_CLASSES: tuple[type[_Builtin], ...] = (MathAnswer, ExactMatch, ReasoningFormat, LengthBudget)
BUILTINS = dict(zip(BUILTIN_REWARDS, _CLASSES, strict=True))
