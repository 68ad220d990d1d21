"""DPO, IPO and GRPO are compared with TRL in `test_against_trl.py`."""

import math

import pytest
from torch import tensor

from rwkv_rlhf.objectives.dpo import implicit_reward, preference_loss
from rwkv_rlhf.objectives.grpo import group_advantages, leave_one_out_advantages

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
