import math
from collections import Counter
from itertools import combinations

import pytest
import torch

from rwkv_rlhf import loss_function
from rwkv_rlhf.objectives import preference
from rwkv_rlhf.objectives.preference import pairwise_accuracy


def test_values_worked_out_on_paper():
    preferred, alternate = torch.tensor([1.0, math.log(3)]), torch.tensor([1.0, 0.0])
    plain = (math.log(2) + math.log(4 / 3)) / 2
    assert loss_function(preferred, alternate).item() == pytest.approx(plain)
    with_margin = loss_function(preferred, alternate, margin=math.log(3))
    assert with_margin.item() == pytest.approx((math.log(4) + math.log(2)) / 2)
    centred = loss_function(preferred, alternate, centering=0.5)
    assert centred.item() == pytest.approx(plain + (4 + math.log(3) ** 2) / 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_is_finite_at_a_margin_of_200(dtype):
    preferred = torch.tensor([200.0, -200.0], dtype=dtype, requires_grad=True)
    loss = loss_function(preferred, torch.zeros(2, dtype=dtype))
    loss.backward()
    assert loss.item() == 100
    assert preferred.grad.tolist() == [0, -0.5]


def test_a_tie_is_half_a_win():
    assert pairwise_accuracy(torch.tensor([2, 1, 0]), torch.ones(3)).tolist() == [1, 0.5, 0]


def test_a_tie_and_a_soft_label():
    odds = torch.tensor([3.0, 3.0]).log()  # the model gives the first side 3/4
    loss = preference.bradley_terry_loss(
        odds, torch.zeros(2), probability=torch.tensor([0.5, 0.75])
    )
    expected = [
        -(math.log(3 / 4) + math.log(1 / 4)) / 2,
        -(3 * math.log(3 / 4) + math.log(1 / 4)) / 4,
    ]
    assert loss.tolist() == pytest.approx(expected)


def test_plackett_luce():
    loss = preference.plackett_luce_loss(torch.tensor([3.0, 2, 1]).log())
    assert loss.item() == pytest.approx(-(math.log(3 / 6) + math.log(2 / 3)) / 2)


def test_correlation_and_pessimism():
    x = torch.tensor([1.0, 2, 3])
    assert preference.correlation(x, torch.tensor([1.0, 3, 2])).item() == pytest.approx(0.5)
    assert preference.correlation(x, torch.ones(3)) == 0
    members = torch.tensor([0.0, 0, 0, 0, 5])
    assert [
        preference.reduce_ensemble(members, x) for x in ("mean", "min", "mean_less_spread")
    ] == [
        1,
        0,
        -1,
    ]


def test_best_of_n_weights_count_the_subsets():
    best = Counter(max(subset) for subset in combinations(range(7), 3))
    assert preference.best_of_n_weights(7, 3).tolist() == pytest.approx(
        [best[i] / 35 for i in range(7)]
    )
