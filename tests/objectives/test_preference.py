import math

import pytest
import torch

from rwkv_rlhf import loss_function
from rwkv_rlhf.objectives.preference import wins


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
    assert wins(torch.tensor([2, 1, 0]), torch.ones(3)).tolist() == [1, 0.5, 0]
