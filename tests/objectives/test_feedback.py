import math

import numpy as np
import pytest
import torch

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.evaluation.rank_statistics import auc, spearman
from rwkv_rlhf.evaluation.steps import steps_report
from rwkv_rlhf.objectives import ppo
from rwkv_rlhf.objectives.ratings import rating_loss
from rwkv_rlhf.objectives.steps import aggregate_steps
from rwkv_rlhf.text.steps import find_step_ends, split_steps


def test_the_rating_loss_on_paper():
    outputs, targets = torch.tensor([2.0, math.log(3), math.log(3)]), torch.tensor([0.5, 1, 0])
    losses = rating_loss(outputs, targets, torch.tensor([False, True, True]))
    assert losses.tolist() == pytest.approx([2.25, math.log(4 / 3), math.log(4)])


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [
        ("min", [0.8, 0.5, 0.5]),
        ("product", [0.8, 0.4, 0.32]),
        ("mean", [0.8, 0.65, 0.7]),
        ("last", [0.8, 0.5, 0.8]),
    ],
)
def test_aggregation_on_paper(aggregation, expected):
    found = aggregate_steps(torch.tensor([0.8, 0.5, 0.8]), aggregation)
    assert found.tolist() == pytest.approx(expected)


def test_step_rewards_move_from_the_last_token_and_never_into_a_hole():
    mask = torch.tensor([[True, True, False, True, False]])
    rewards = ppo.token_rewards(torch.tensor([2.0]), torch.zeros(1, 5), mask, 0.1)
    moved = ppo.pay_early(rewards, torch.tensor([[0, 3.0, 7, -0.5, 0]]), mask)
    assert moved.tolist() == [[0, 3, 0, -1, 0]]


def test_a_step_ends_at_the_token_that_completes_it():
    tokens = ["a", "\n", "</think>", "a", "\nb", "", "猫", "c\n", "\n", " a", ""]
    steps = split_steps("a\nb猫c\n\n a", "\n")
    assert (steps, find_step_ends(steps, tokens)) == (["a", "b猫c", " a"], [3, 7, 9])
    assert find_step_ends(["So: x", "y"], [" x", "\n", "y"]) == [None, 2]


def test_rank_statistics_with_ties_on_paper():
    # The ranks are 1, 2.5, 2.5, 4 and 1, 3, 2, 4.
    found = spearman(np.array([1, 5, 5, 9]), np.array([0.1, 0.3, 0.2, 7]))
    assert found == pytest.approx(4.5 / math.sqrt(4.5 * 5))
    assert auc(np.array([1, 5, 5, 9]), np.array([False, True, False, True])) == 3.5 / 4
    assert spearman(np.ones(3), np.arange(3)) is auc(np.arange(3), np.ones(3, bool)) is None


def test_the_figures_of_steps_on_paper():
    labels = [[1, 0, 0], [1, 1, 0], [1, 1], [1, 1], [1]]
    probabilities = [[0.9, 0.4, 0.8], [0.9, 0.3, 0.2], [0.9, 0.5], [0.9, 0.6], [0.1]]
    records = [Record("", ("",), steps=tuple(("", bool(x)) for x in own)) for own in labels]
    found = steps_report(records, probabilities, 0.5, list("aabbb")).figures
    assert (found["errors_found"], found["clean_accepted"]) == (1 / 2, 2 / 3)
    assert found["first_error_f1"] == pytest.approx(4 / 7)
    assert (found["accuracy"], found["up_to_first_error"]["accuracy"]) == (8 / 11, 8 / 10)
    assert found["by_category"]["b"]["first_error_f1"] is None
