import math

import pytest

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.generation import Reply
from rwkv_rlhf.options.reward_sources import RewardOptions
from rwkv_rlhf.rewards.weighted import WeightedReward
from tests.helpers import answered


def groups_of(cases):
    return [
        answered(Record("q", (), columns={"answer": answer}), [Reply(text, [], [0.0] * len(text))])
        for answer, text, *_ in cases
    ]


def scores_of(name, cases, **options):
    return WeightedReward(RewardOptions(function=[name], **options), ["answer"])(groups_of(cases))


def check(name, cases, **options):
    """Returns the metrics that the reward has logged."""
    reward, groups = (
        WeightedReward(RewardOptions(function=[name], **options), ["answer"]),
        groups_of(cases),
    )
    metrics = reward.score_as_they_come(enumerate(groups), None)
    found = [group.scores[0].total for group in groups]
    assert found == pytest.approx([case[2] for case in cases], nan_ok=True)
    return metrics


def test_exact_match():
    cases = [
        ("Paris", " paris. ", 1),
        ("Paris", "Not Paris", 0),
        ("Paris", "<think>Rome?</think>It is <answer>Paris</answer>!", 1),
        ("a{b}", "Not \\boxed{c} but \\boxed{a{b}}", 1),
        ("b", "\\boxed{c} or \\boxed{b}", 0),
        ("Paris", "Think of France.\nAnswer: Paris", 1),
        (["x", 0], "So\n#### 0", 1),
        ("", "", math.nan),
    ]
    check("exact_match", cases)


def test_the_reasoning_format():
    wrong = ["a", "<think>t", "<think></think>a", "<think>t</think>", "a<think>t</think>b"]
    wrong.append("<think>t</think>a<think>u</think>b")
    check("reasoning_format", [(0, "<think>\nt\n</think>\na", 1), *((0, x, 0) for x in wrong)])


def test_the_length_budget():
    cases = [(0, "x" * length, score) for length, score in [(1, 0), (4, 0), (5, -0.25), (9, -1)]]
    check("length_budget", cases, length_budget=4)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("maths", {}, "Did you mean math"),
        ("math", {"answer_column": "answers"}, "needs the column answers"),
        ("length_budget", {}, "--reward.length_budget"),
    ],
)
def test_mistakes(name, options, message):
    with pytest.raises(UserError, match=message):
        scores_of(name, [], **options)


@pytest.mark.parametrize("name", ["math", "exact_match"])
@pytest.mark.parametrize("cell", [{"truth": ["7"], "style": "rule"}, '{"truth": ["7"]}'])
def test_the_answer_column_takes_a_path_and_refuses_an_object(name, cell):
    check(name, [(cell, "7", 1), (cell, "8", 0)], answer_column="answer.truth[0]")
    records = [Record("q", (), columns={"answer": cell})]
    with pytest.raises(UserError, match=r"is an object.*--reward\.answer_column answer\.truth"):
        WeightedReward(RewardOptions(function=[name]), ["answer"]).check_records(lambda: records)
    misspelled = RewardOptions(function=[name], answer_column="answer.truht")
    with pytest.raises(UserError, match="No record has an answer"):
        WeightedReward(misspelled, ["answer"]).check_records(lambda: records)
