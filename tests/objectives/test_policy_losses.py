"""What TRL has is compared with it in the two `test_against_trl` files."""

import math

import pytest
import torch
from torch import tensor

from rwkv_rlhf.objectives.dpo import implicit_reward, preference_loss
from rwkv_rlhf.objectives.grpo import (
    group_advantages,
    is_flat,
    leave_one_out_advantages,
    reinforce_pp_advantages,
)

# Two tokens at 3/4 each, against three at 1/2.
LOG_PROBS, LENGTHS = tensor([9 / 16, 1 / 8]).log(), tensor([2.0, 3.0])


@pytest.mark.parametrize(
    ("kind", "beta", "margin", "expected"),
    [
        ("simpo", 2, math.log(2), -math.log(9 / 17)),  # odds of (3/2)^2 / 2
        ("orpo", 0.5, 0, -math.log(3 / 4) - 0.5 * math.log(3 / 4)),  # odds of 3 against 1
    ],
)
def test_losses_without_a_reference(kind, beta, margin, expected):
    chosen, rejected = implicit_reward(kind, LOG_PROBS, None, LENGTHS)
    loss = preference_loss(kind, chosen - rejected, -LOG_PROBS[0] / 2, beta, margin)
    assert loss.item() == pytest.approx(expected)


def test_the_odds_of_a_certain_reply_are_finite():
    assert implicit_reward("orpo", tensor(0.0), None, tensor(1.0)).isfinite()


def test_advantages():
    scores = tensor([[0.0, 2, 4], [1, 1, 1]])
    assert leave_one_out_advantages(scores).tolist() == [[-3, 0, 3], [0, 0, 0]]
    assert group_advantages(scores).flatten().tolist() == pytest.approx(
        [-1, 0, 1, 0, 0, 0], abs=1e-4
    )


@pytest.mark.parametrize("value", [0.1, 0.7, 1e4 / 3])
@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_equal_scores_have_advantages_of_exactly_0(value, scale):
    scores = torch.full((1, 7), value)
    assert not group_advantages(scores, scale).any()
    assert not leave_one_out_advantages(scores, scale).any()
    mask = torch.ones(1, 7, 3, dtype=torch.bool)
    assert not reinforce_pp_advantages(scores, torch.zeros(1, 7, 3), mask, 0.1).any()


def test_a_reply_with_no_score_is_in_no_baseline():
    nan = math.nan
    scores = tensor([[0.0, nan, 4], [nan, 1, nan], [nan, nan, nan]])
    assert leave_one_out_advantages(scores).tolist() == [[-4, 0, 4], [0, 0, 0], [0, 0, 0]]
    assert is_flat(scores).tolist() == [False, True, True]


def test_reinforce_pp_on_paper():
    """Returns of 2 - 1.5 and 2 - 1 around a hole, and 0: mean 0.5, standard deviation 6 ** -0.5."""
    mask = tensor([[[1, 0, 1], [1, 0, 0], [1, 1, 1]]]).bool()
    log_ratio = tensor([[[1.0, 9, 2], [2, 9, 9], [9, 9, 9]]])
    found = reinforce_pp_advantages(tensor([[2.0, 1, math.nan]]), log_ratio, mask, 0.5)
    step = 0.5 * 6**0.5
    assert found.flatten().tolist() == pytest.approx([0, 0, step, -step, 0, 0, 0, 0, 0], abs=1e-5)
