import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from rwkv_rlhf.objectives import ppo

# An early stop, a stop on the last token, and a missing stop (whose score has paid its penalty).
MASK = tensor([[1, 0, 0], [1, 1, 1], [1, 1, 1]]).bool()
SCORES = tensor([2.0, 1.0, -1.0])
LOG_RATIO = tensor([[1.0, 9, 9], [0, 2, -2], [1, 1, 1]])
VALUES = tensor([[1.0, 9, 9], [0, 1, 2], [1, 0, 1]])


def test_the_score_lands_on_the_last_token():
    rewards = ppo.token_rewards(SCORES, LOG_RATIO, MASK, kl_coef=0.5)
    assert rewards.tolist() == [[1.5, 0, 0], [0, -1, 2], [-0.5, -0.5, -1.5]]


@pytest.mark.parametrize(
    ("gamma", "lam", "expected"),
    [
        (1, 1, [[0.5, 0, 0], [1, 0, 0], [-3.5, -2, -2.5]]),  # the rewards to come, less the value
        (1, 0, [[0.5, 0, 0], [1, 0, 0], [-1.5, 0.5, -2.5]]),  # one step
        (0.5, 0.5, [[0.5, 0, 0], [0.25, -1, 0], [-1.65625, -0.625, -2.5]]),
    ],
)
def test_advantages_worked_out_on_paper(gamma, lam, expected):
    rewards = ppo.token_rewards(SCORES, LOG_RATIO, MASK, kl_coef=0.5)
    assert ppo.gae(rewards, VALUES, MASK, gamma, lam).tolist() == expected


def test_holes_in_the_mask_take_no_time():
    """The last row above, with text put in after its first and its second token."""
    mask = tensor([[1, 0, 0, 1, 0, 1, 0]]).bool()
    log_ratio, values = tensor([[1.0, 9, 9, 1, 9, 1, 9]]), tensor([[1.0, 9, 9, 0, 9, 1, 9]])
    rewards = ppo.token_rewards(SCORES[2:], log_ratio, mask, kl_coef=0.5)
    assert rewards.tolist() == [[-0.5, 0, 0, -0.5, 0, -1.5, 0]]
    advantages = ppo.gae(rewards, values, mask, gamma=0.5, lam=0.5)
    assert advantages.tolist() == [[-1.65625, 0, 0, -0.625, 0, -2.5, 0]]


def test_whitening_ignores_what_is_masked():
    white = ppo.whiten(tensor([[1.0, 99], [5, 99]]), tensor([[True, False]] * 2))
    assert_close(white, tensor([[-1.0, 0], [1, 0]]))


def test_the_policy_is_clipped_only_where_it_would_gain():
    log_probs = tensor([1.5, 1.5, 0.5, 0.5, 1]).log().requires_grad_()
    loss, clipped = ppo.policy_loss(log_probs.exp(), tensor([2.0, -2, 2, -2, 2]), 0.2, 0.2)
    assert_close(loss, tensor([-2.4, 3, -1, 1.6, -2]))
    assert clipped.tolist() == [True, False, False, True, False]
    assert_close(torch.autograd.grad(loss.sum(), log_probs)[0], tensor([0.0, 3, -1, 0, -2]))


def test_the_value_loss_is_the_worse_of_free_and_clipped():
    loss, clipped = ppo.value_loss(tensor([1.0, -1, 0.25]), torch.zeros(3), torch.ones(3), 0.5)
    assert loss.tolist() == [0.125, 2, 0.28125] and clipped.tolist() == [True, False, False]


def test_explained_variance():
    returns = tensor([0.0, 2])
    assert [ppo.explained_variance(x, returns) for x in (returns, returns / 2, 0 * returns)] == [
        1,
        0.75,
        0,
    ]
    assert math.isfinite(ppo.explained_variance(returns, torch.ones(2)))


def test_the_kl_coefficient_moves_by_a_fifth_at_most():
    moved = [ppo.adapt_kl_coef(0.1, kl, 6, 0.5) for kl in (0, 6, 6.6, 60)]
    assert moved == pytest.approx([0.09, 0.1, 0.105, 0.11])
