"""Each kind of wording that could get a wrong answer paid, or a right answer missed."""

import time

import pytest

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.rewards.answers.answer_column import AnswerColumn
from rwkv_rlhf.rewards.answers.final_answer import Answer, final_answer
from rwkv_rlhf.rewards.answers.math_check import MathChecker
from rwkv_rlhf.rewards.answers.math_values import math_value, vote_of
from rwkv_rlhf.support import event_loop


def boxed(gold, *answers):
    return [(gold, f"\\boxed{{{answer}}}") for answer in answers]


def labelled(gold, *answers):
    return [(gold, f"Answer: {answer}") for answer in answers]


def replies(gold, *texts):
    return [(gold, text) for text in texts]


WRONG = {
    "variables are not units": [
        *boxed("y^2 - bx", "y^2 - by", "y^2", "y^2 -bz"),
        *boxed(r"\frac{1}{3}ah", r"\frac{1}{3}ab", r"\frac{1}{3}"),
        *boxed("0.5", r"\frac{1}{2}at", r"\frac{1}{2} at", r"\frac{1}{2}\,mg", r"\frac12 abc"),
        *boxed("0.5", r"\frac{1}{2} at^2", r"\frac{1}{2} kT", r"\frac{1}{2} mgh"),
        *boxed(r"\sqrt{5}", r"\sqrt{5}ab", r"\sqrt{5} ab", r"\sqrt{5}\mathrm{i}"),
        *boxed("4", "4ab", "4 ab", "4 xyz", "4mg", r"4\mathrm{e}", r"4\text{ cm} + x", "4 - abc"),
    ],
    "functions are not words": labelled("3", "arctan(3)", "floor(3)", "np.exp(3)", "sinh 3"),
    "times are not ratios": [*labelled("6:20", "3:10"), *labelled("8:15 p.m.", "8:15 a.m.")],
    "several candidates": [
        *replies("7", r"\boxed{6}; \boxed{7}", "1. \\boxed{6}\n2. \\boxed{7}", r"6 or \boxed{7}"),
        *replies("7", r"\boxed{6} cats, if not \boxed{7}", r"\boxed{6}. Or maybe \boxed{7}"),
        *replies("7", r"$\boxed{7}$ or 8", "It is 6, or maybe 7.", "It takes 6 to 7 days."),
        *replies("7", "Answer:\n- 7\n- 8", "\\boxed{6," + " " * 3000 + "7}"),
        *labelled("7", "7 (or 8)", "7 (8)", "7 (maybe 8 cats)", "7 cats (8 cats)", "7 (8, 9)"),
        *labelled("7", "7 (about 8)", "7. Or 8.", "7, which could be 8", "7\nor 8", "3 4"),
        *labelled("7", "7 cats or 8 dogs", "6 or x = 7", "maybe 6, maybe x = 7", "7; 8"),
        *labelled("7", "7\n\nOr 8", "$$7$$ or $$8$$", "7, as well as 8", "six or 7"),
        *replies("7", "The answer is 6, or the answer is 7", "<answer>7</answer> or 8"),
        *replies("7", "<answer>7</answer><answer>8</answer>"),
        *replies("8", "<answer>7</answer><answer>8</answer>"),
    ],
    "words that change the number": [
        *labelled("4", "4 and a half", "4 dozen", "4 millions", "4 hundredths", "4 ninths"),
        *labelled("4", "under 4", "above 4", "at least 4", "4 at most", "not equal to 4"),
        *labelled("400", "4 hundred thousand"),
        ("4", "答案是4万"),
    ],
    "numbers": [
        *labelled("0", "2 000"),
        *boxed("3e-90", "4e-90", "0"),
        *boxed("31_4", "31_5", "31_{6}"),
        *boxed("1", "x - y = 1", "2x = 1", "xy=1", r"\sin x = 1"),
        *replies("-6", "Left:\n- 6 pears", "Profit - $6"),
        *replies("6", "Answer: - 6", "So\n\\[\n- 6\n\\]", "We obtain $- 6$.", "It equals - 6"),
    ],
    "other units": [*labelled(r"2 \text{ kg}", "2 tons", "2 stone"), *labelled("2 m", "2 nm")],
    "a step of a solution": replies(
        "4",
        "Answer: First, he has 4 pens.\nThen 4 * 3 = 12.\nThe answer is 12.",
        "Answer: He has 4 pens.\nHe sells them for $12.",
        "The answer is 4. No, the answer is undefined.",
    ),
}
RIGHT = {
    "units": [
        *boxed("40", *(rf"40 \text{{ {unit}}}" for unit in ("nm", "Hz", "kW", "pc", "A", "PM"))),
        *boxed("40", r"40 \, \mu\text{m}", r"40 \Omega", r"40 \mathrm{~m} / \mathrm{s}^{2}"),
        *labelled("9", "9 kJ", "9 kph", "9 GB", "9 CDs", "9 T-shirts", "9 p.m.", "₹9", "9th"),
        *labelled("9", "9 sixth graders", "9 months", "9 men", "9 in", "a 9-year-old", "9 µm"),
        *labelled(r"\frac{1}{2}", r"$\frac{1}{2}$ cup", r"\frac{1}{2} of it", r"\frac{1}{2} cm"),
        *labelled("9 apples", "9 red apples", "9 in total"),
    ],
    "remarks": [
        *labelled("5", "5 pens in all (3 red and 2 blue).", "5 hours (300 minutes)", "5 (pens)"),
        *labelled("5", "Ann runs 5 miles in 1 day."),
        *labelled("0.25", "1/4 (25%)"),
        *labelled(r"3\sqrt{2}", r"$3\sqrt{2}$ (approximately 4.24)", "3√2 (≈ 4.24)"),
    ],
    "comments on the answer": replies(
        "12",
        "The answer is 12. Let us check that the answer is correct.",
        "That makes 12.\n\nI hope this answer is of use!",
        "\\boxed{12}\nThe result is in \\boxed{}.",
        "It goes in <answer> tags. <answer>12</answer> That took 2 steps.",
        "He has 4 pens, and could also sell them for 4 x $3 = $12/week.",
        "First \\boxed{4}, in pens. Each costs 3, which gives \\boxed{12}.",
    ),
    "lead-ins": replies(
        "12",
        "## Final Answer\n\nThe sum is:\n\n$$12$$",
        "**Answer:**\nHe sells 4 pens.\nSo he makes $12.",
        "Answer: First, he has 4 pens.\nThen 4 * 3 = 12.\nThe answer is 12.",
        "Answer: He makes $12 a day.\n\nI checked it 2 times.",
    ),
    "decoration": [
        *replies("12", "Answer:\n- 12", "Profit - $12", "Left:\n- 12 pears", "Answer = 12"),
        *replies("12", "*Answer: 12*", "The answer is __12__.", r"\boxed{\approx 12}"),
        *replies("12", "He needs at least 12 bags.", "She came 12th.", "So 4 x 3 = 12 pens."),
        *labelled("12", "12!", "12 ✅", "≈ 12", "f(2) = 12", r"\angle ABC = 12^\circ", "x_1 = 12"),
        *replies("-12", "The value is -12.", "Answer: -$12", "So\n\\[\n- 12\n\\]"),
    ],
    "other spellings": [
        *labelled("2.5e21", "2.5\u00d710²¹"),
        *labelled("3e-8", "3\u00d710⁻⁸", "3 x 10⁻⁸ m"),
        *labelled("3.25", "3 1/4", "3¼"),
        *labelled(r"\sqrt[3]{5}", "∛5"),
        *boxed(r"\frac{1}{6}", r"0.1\overline{6}", r"\frac 1 6"),
        *labelled(r"(-\infty, 1]", "(-inf, 1]", "(-infinity, 1]"),
        *labelled(r"(-\infty, 1) \cup (4, \infty)", "(-∞, 1) U (4, ∞)"),
        *labelled("240000", "240 000", "24万", "2.4 hundred thousand", "20,000 dozen"),
        *labelled("6:05", "06:05", "6:05 pm"),
        *boxed("31_4", "31_{4}", "31"),
        *boxed("x + y = 1", "y + x = 1"),
        *boxed("3e-90", r"30 \times 10^{-91}"),
        *boxed("3", r"\log_2 8", r"\sqrt{3}^2", r"\binom{3}{1}"),
    ],
}


@pytest.fixture(scope="module")
def paid():
    checker = MathChecker()

    def paid(cases):
        values = [
            ([math_value(Answer(gold, is_marked=True))], math_value(final_answer(reply)))
            for gold, reply in cases
        ]
        verdicts = event_loop.submit(checker.check_all(values)).result()
        return [case for case, verdict in zip(cases, verdicts, strict=True) if verdict == "right"]

    return paid


@pytest.mark.parametrize("kind", WRONG)
def test_a_wrong_answer_is_not_paid(paid, kind):
    assert paid(WRONG[kind]) == []


@pytest.mark.parametrize("kind", RIGHT)
def test_a_right_answer_is_paid(paid, kind):
    found = paid(RIGHT[kind])
    assert [case for case in RIGHT[kind] if case not in found] == []


@pytest.mark.parametrize(
    ("line", "answer"),
    [
        ("Ulysses S. Grant", "Ulysses S. Grant"),
        ("C. S. Lewis. He wrote it.", "C. S. Lewis"),
        ("St. Paul", "St. Paul"),
        ("Vitamin C. It is in lemons.", "Vitamin C"),
        ("B. Lisbon", "B"),
        ("__init__", "__init__"),
        ("A*", "A*"),
    ],
)
def test_an_abbreviation_does_not_end_the_answer(line, answer):
    assert final_answer(f"#### {line}").text == answer


def test_dates_in_different_months_get_different_votes():
    assert vote_of("Answer: May 9") == vote_of("It is on 9 May.") != vote_of("Answer: March 9")
    assert vote_of("Answer: About 9") == vote_of("9")


@pytest.mark.parametrize(
    "piece",
    [" ", "\n", "1", "1 ", "1,000", "a", "*", "_1", ". ", "(", "or ", "answer is ", "\\boxed{1} "],
)
def test_a_degenerate_reply_is_read_quickly(piece):
    start = time.process_time()
    for mark in ("So ", "Answer: 1", "\\boxed{1}"):
        vote_of(mark + piece * (100_000 // len(piece)) + "x")
    assert time.process_time() - start < 2


def answers_in(cell):
    return AnswerColumn("answer", ["answer"]).answers(Record("q", (), columns={"answer": cell}))


def test_a_list_of_strings_in_a_csv_cell_is_several_answers():
    assert answers_in('["7", "seven"]') == answers_in("['7' 'seven']") == ["7", "seven"]
    for text in ("[1, 2]", "{1, 2}", "{'a', 'b'}", '["7"'):
        assert answers_in(text) == [text]


@pytest.mark.parametrize("cell", ['[{"n": 7}]', '{ "n": 7 }', " [ {'n': 7} ]"])
def test_an_object_in_a_csv_cell_is_refused(cell):
    with pytest.raises(UserError, match=r"is an object.*answer(\[\])?\.n"):
        answers_in(cell)
