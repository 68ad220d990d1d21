"""The layers' own formulas and backward passes, against torch's."""

import pytest
import torch

from rwkv_rlhf.models.rwkv.layers import mix, squared_relu


def assert_same_with_gradients(found, expected, inputs):
    torch.testing.assert_close(found, expected)
    pulls = [torch.randn_like(output) for output in expected]
    kept = [pull.clone() for pull in pulls]
    torch.testing.assert_close(
        torch.autograd.grad(found, inputs, pulls), torch.autograd.grad(expected, inputs, kept)
    )
    torch.testing.assert_close(pulls, kept, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("trained", [[True], [False], [True] * 6, [False, True], [False] * 3])
def test_mix_is_lerp(trained, dtype):
    start, end = (torch.randn(5, 4, dtype=dtype, requires_grad=True) for _ in range(2))
    weights = [torch.randn(1, 1, 4, dtype=dtype, requires_grad=each) for each in trained]
    expected = [torch.lerp(start, end, weight[0]) for weight in weights]
    inputs = [x for x in (start, end, *weights) if x.requires_grad]
    assert_same_with_gradients(mix(start, end, *weights), expected, inputs)
    with torch.no_grad():
        torch.testing.assert_close(mix(start, end, *weights), expected)


def test_squared_relu():
    x = torch.randn(5, 4, dtype=torch.float64, requires_grad=True)
    assert_same_with_gradients([squared_relu(x)], [x.relu() ** 2], [x])
