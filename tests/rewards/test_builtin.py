import gzip
import json
import math

import pytest

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.generation import Reply
from rwkv_rlhf.options.reward_sources import RewardOptions
from rwkv_rlhf.rewards import math_check
from rwkv_rlhf.rewards.group import Group
from rwkv_rlhf.rewards.weighted import WeightedReward


def scores_of(name, cases, **options):
    groups = [
        Group(Record("q", (), columns={"answer": answer}), [Reply(text, [], [0.0] * len(text))])
        for answer, text in cases
    ]
    return WeightedReward(RewardOptions(function=[name], **options), ["answer"])(groups)


def check(name, cases, **options):
    found = scores_of(name, [case[:2] for case in cases], **options)
    assert found.total.tolist() == pytest.approx([case[2] for case in cases], nan_ok=True)
    return found


@pytest.mark.slow
def test_the_maths_check_agrees_with_gsm8ks_flags(fixtures):
    with gzip.open(fixtures / "data/gsm8k/solutions.jsonl.gz") as file:
        rows = list(map(json.loads, file))
    found = scores_of("math", [(row["answer"], row["completion"]) for row in rows]).total.tolist()
    agreed = sum(score == row["is_correct"] for score, row in zip(found, rows, strict=True))
    print(f"{agreed} of {len(rows)}")
    assert len(rows) == 1200 and agreed >= 0.99 * len(rows)


def test_maths_and_an_answer_that_never_evaluates(monkeypatch):
    monkeypatch.setattr(math_check, "SECONDS_A_REPLY", 3)
    cases = [
        ("\\frac{1}{2}", "So it is $\\boxed{0.5}$.", 1),
        ("He has 9 * 2 = 18.\n#### 1,800", "A: 1800", 1),
        (["3", 4], "4", 1),
        (4, "<think>It is 4.</think>It is 5.", 0),
        (4, "<think>It is 4.", 0),
        (4, "$\\boxed{9^{9^{9^{9^{9}}}}!}$", 0),
        ("$18", "18 dollars", 1),
        (None, "4", math.nan),
        ("\\sqrt{2}", "<answer>\\sqrt{2}</answer> That took 3 steps", 1),
        ("x+1", "#### 1 + x", 1),
        (0.00001, "The answer is 0.00001", 1),
        (5, "#### Step 1\nThe answer is 5", 1),
    ]
    assert sum(value for _, value in check("math", cases).metrics) == 1  # timeouts


def test_exact_match():
    cases = [
        ("Paris", " paris. ", 1),
        ("Paris", "Not Paris", 0),
        ("Paris", "<think>Rome?</think>It is <answer>Paris</answer>!", 1),
        ("a{b}", "\\boxed{c} or \\boxed{a{b}}", 1),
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
