"""`math` pays a right answer in any usual form, and no near miss."""

import gzip
import json
import math
import random
from fractions import Fraction

import pytest

from rwkv_rlhf.rewards.answers import math_check
from rwkv_rlhf.rewards.answers.final_answer import final_answer
from tests.rewards.test_builtin import check, scores_of

MARKS = [
    "So we get $\\boxed{{{}}}$.",
    "Step 1 gives 7.\nAnswer: {}",
    "<think>Perhaps 3.</think>**Final Answer:** ${}$",
    "<answer>{}</answer> That took 4 steps.",
    "It takes 2 steps. The answer is {}. I checked it 3 times.",
    "#### Step 1\nAdd 6.\n\n### Final Answer\n\\[\n{}\n\\]",
    "We have 9 of them.\n#### {}",
]


def families(rng):
    """Yields a gold answer, its other forms, and near misses."""
    a, b = sorted(rng.sample([3, 7, 11, 13, 17], 2))
    yield (
        f"\\frac{{{a}}}{{{b}}}",
        [f"{a}/{b}", f"\\dfrac{{{2 * a}}}{{{2 * b}}}", f"{a / b:.8f}", f"x = \\frac{{{a}}}{{{b}}}"],
        [f"{b}/{a}", f"{a}", f"{b}", f"{a / b:.2f}", f"-{a}/{b}", f"{a}/{b + 1}", f"{a}:{b + 1}"],
    )
    eighths = Fraction(a, 8) + b
    mixed = f"{int(eighths)}\\frac{{{a % 8}}}{{8}}"
    yield str(float(eighths)), [str(eighths), mixed, f"{float(eighths)}0"], [str(int(eighths))]
    yield (
        f"{a}\\sqrt{{{b}}}",
        [f"\\sqrt{{{a * a * b}}}", f"{a}*sqrt({b})", f"{a}√{b}", f"{a * math.sqrt(b):.6f}"],
        [f"{a}", f"{b}", f"{b}\\sqrt{{{a}}}", f"\\sqrt{{{a * b}}}", f"{a}\\sqrt[3]{{{b}}}"],
    )
    yield (
        f"{a}",
        [
            f"{a}.0",
            f"{a} dollars",
            f"\\${a}",
            f"{a}\\text{{ cm}}^2",
            f"{a}^\\circ",
            f"{a} km/h",
            f"{a} m",
        ],
        [
            f"{a}\\sqrt{{2}}",
            f"{a}\\pi",
            f"{a}x",
            f"{a}m",
            f"{a}^2",
            f"{a} or {b}",
            f"{a}, {b}",
            f"{a}.0000001",
            f"{a} million",
            f"not {a}",
            f"{a} squared",
            f"more than {a}",
            f"-{a}",
            f"{a}i",
            f"{b} + {a}",
            f"1{a}",
        ],
    )
    power = rng.choice([-21, -7, 9, 33])
    forms = [
        f"{a}.5 \\times 10^{{{power}}}",
        f"{a}5E{power - 1}",
        f"{a}.5 x 10^{power}",
        f"{a}.5\\cdot10^{{{power}}}",
    ]
    yield (
        f"{a}.5e{power}",
        forms,
        [f"{a}.5", f"{b}.5e{power}", f"{a}.5e{power + 1}", f"{a}.51e{power}", "0"],
    )
    yield f"0.000000{a}", [f"{a}e-{6 + len(str(a))}"], [f"0.000000{b}", f"0.0000000{a}", "0"]
    yield (
        f"{a}000000",
        [f"{a},000,000", f"{a} million", f"{a}{{,}}000{{,}}000"],
        [f"{a}000001", f"{a},000"],
    )
    yield (
        f"{a} cm",
        [f"{a}", f"{a} centimetres", f"{a}cm"],
        [f"{a} m", f"{a} cm^2", f"{b} cm", f"{a} kg"],
    )
    yield f"{a}\\%", [f"{a}%", f"{a} percent", f"{a / 100}", f"{a}"], [f"{a / 100}%", f"{b}%"]
    yield (
        f"({a}, {b}]",
        [f"\\left({a},{b}\\right]", f"{a} < x \\le {b}", f"x \\in ({a}, {b}]"],
        [f"[{a}, {b}]", f"({a}, {b})", f"({a}, {b + 1}]", f"{b}", f"{a}, {b}"],
    )
    yield f"({b}, {a})", [f"({b}.0,{a})"], [f"({a}, {b})", f"{a}"]
    yield (
        f"{a}, {b}",
        [f"{b}, {a}", f"{a} and {b}", f"\\{{{a}, {b}\\}}"],
        [f"{a}", f"{b}", f"{a}, {b}, 1"],
    )
    yield f"{a}x^2 + xy", [f"yx + {a}x^{{2}}", f"x({a}x + y)"], [f"{a}x^2", f"{a}", f"{a}y^2 + xy"]
    word, anagram = rng.sample(rng.choice([["lemon", "melon"], ["east", "seat"], ["no", "on"]]), 2)
    yield (
        word,
        [word.title(), f"\\text{{{word}}}"],
        [anagram, f"\\text{{{anagram}}}", f"not {word}", f"{word} or {anagram}"],
    )
    yield "\\text{(B)}", ["B", "(B)"], ["C", "\\text{(A)}", "A or B"]


def test_right_answers_in_other_forms_are_paid_and_near_misses_are_not():
    cases = []
    for seed in range(3):
        rng = random.Random(seed)
        for gold, right, wrong in families(rng):
            for answer in (gold, *right, *wrong):
                cases += [
                    (gold, mark.format(answer), answer not in wrong)
                    for mark in rng.sample(MARKS, 2)
                ]
    scores = scores_of("math", [case[:2] for case in cases]).tolist()
    assert [case for case, score in zip(cases, scores, strict=True) if score != case[2]] == []
    assert len(cases) > 700


@pytest.mark.slow
def test_it_agrees_with_all_of_gsm8ks_flags(fixtures):
    with gzip.open(fixtures / "data/gsm8k/solutions.jsonl.gz") as file:
        rows = list(map(json.loads, file))
    found = scores_of("math", [(row["answer"], row["completion"]) for row in rows]).tolist()
    assert len(rows) == 1200
    assert [row for score, row in zip(found, rows, strict=True) if score != row["is_correct"]] == []


def test_unmarked_replies_and_an_answer_that_never_evaluates(monkeypatch):
    monkeypatch.setattr(math_check, "SECONDS_A_REPLY", 3)
    cases = [
        ("\\frac{1}{2}", "So it is $\\boxed{0.5}$.", 1),
        ("He has 9 * 2 = 18.\n#### 1,800", "A: 1800", 1),
        (["3", 4], "4", 1),
        (4, "<think>It is 4.</think>It is 5.", 0),
        (4, "<think>It is 4.", 0),
        (4, "$\\boxed{9^{9^{9^{9^{9}}}}!}$", 0),
        ("$18", "18 dollars", 1),
        (18, "She sells 9 eggs at $2, and so makes $18 a day.", 1),
        (2, "The side is $2\\sqrt{3}$ long.", 0),
        ("2\\sqrt{3}", "The side is $2\\sqrt{3}$ long.", 1),
        (None, "4", math.nan),
        ("\\sqrt{2}", "<answer>\\sqrt{2}</answer> That took 3 steps", 1),
        ("x+1", "#### 1 + x", 1),
        (0.00001, "The answer is 0.00001", 1),
        (0.1 + 0.2, "0.3", 1),
        (5, "#### Step 1\nThe answer is 5", 1),
        ("July 4", "Answer: June 4", 0),
        ("p - q", "\\boxed{-q+p}", 1),
        ("2019-01-02", "2016", 0),
        (3, "\\boxed{2} or \\boxed{3}", 0),
        ("3, 2", "So $x = \\boxed{2}$ or $x = \\boxed{3}$.", 1),
    ]
    assert sum(value for _, value in check("math", cases)) == 1  # timeouts


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("#### 56\nI went over it 2 times.", "56"),
        ("#### 1. Add them\nIt is 5.\n#### Paris", "Paris"),
        ("Answer: 3\nNo, wait.\nAnswer: 4, because 2 + 2 is 4.", "4"),
        ("I think \\boxed{1}. On reflection it is \\boxed{\\{2\\}}.", "\\{2\\}"),
        ("Answer: 5\n\\boxed{6", "5"),
        ("<think>Answer: 1</think>\r\n**Answer**: Rome\r\nEnjoy!", "Rome"),
    ],
)
def test_the_marked_answer(reply, answer):
    assert final_answer(reply) == (answer, True)
