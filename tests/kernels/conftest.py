import pytest
import torch

from rwkv_rlhf.kernels import ops
from tests.kernels.emulated import Emulated

EMULATED = Emulated()


@pytest.fixture(params=["cpu", "chunked", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    """Its name. While it is cuda, so is the default device."""
    monkeypatch.setitem(ops.BACKENDS, "emulated", EMULATED)
    with torch.device("cuda" if request.param == "cuda" else "cpu"):
        yield request.param


@pytest.fixture(autouse=True)
def several_threads():
    """The CPU kernel must be tested with them."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(before, 2))
    yield
    torch.set_num_threads(before)
