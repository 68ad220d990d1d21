import pytest
import torch

from rwkv_rlhf.models.rwkv.token_shift import token_shift
from rwkv_rlhf.packing import pack, pack_segments, span
from tests.helpers import random_sequences

WITH_EMPTY_SEGMENTS = pack_segments(
    [span([1] * length, 0) for length in (0, 2, 0, 1, 0, 3, 0, 1, 0)],
    [-1, -1, -1, 0, 1, 1, 3, 4, 4],
)


@pytest.mark.parametrize("compiling", [False, True])
@pytest.mark.parametrize(
    "batch", [WITH_EMPTY_SEGMENTS, *(pack(random_sequences(seed)) for seed in range(8))]
)
def test_values_and_gradients_are_those_of_plain_indexing(batch, compiling, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: compiling)
    inputs = [torch.randn(rows, 3, requires_grad=True) for rows in (len(batch.tokens), batch.roots)]
    known = torch.cat(inputs)
    found, expected = token_shift(*inputs, batch), (known[batch.previous], known[batch.last])
    torch.testing.assert_close(found, expected)
    pulls = [torch.randn_like(output) for output in expected]
    torch.testing.assert_close(
        torch.autograd.grad(found, inputs, pulls), torch.autograd.grad(expected, inputs, pulls)
    )
