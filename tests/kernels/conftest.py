import os
from contextlib import nullcontext

import pytest
import torch

from rwkv_rlhf.kernels import registry
from rwkv_rlhf.kernels.check import warn_once
from rwkv_rlhf.kernels.triton import Triton
from tests.kernels.emulated import Emulated
from tests.kernels.interpreted import Interpreted

EMULATED, INTERPRETED = Emulated(), Interpreted(precomputes=False)
# Triton's two tilings. A test's batch is too small to reach both unless they are forced.
TENSOR_CORES = {
    "interpreted_small": Interpreted(precomputes=True),
    "interpreted_large": INTERPRETED,
    **dict(zip(["triton_small", "triton_large"], Triton().variants(), strict=True)),
}
ON_A_GPU = ["cuda", "triton_small", "triton_large"]


@pytest.fixture(
    params=[
        "cpu",
        "chunked",
        "emulated",
        "interpreted_small",
        "interpreted_large",
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ON_A_GPU),
    ]
)
def backend(request, monkeypatch, version):
    """Its name. While it is one for a GPU, that is the default device."""
    if request.param in TENSOR_CORES and version != 7:
        pytest.skip("Triton has WKV-7 only")
    if request.param.startswith("interpreted"):
        request.getfixturevalue("interpreter")
    for name, instance in {"emulated": EMULATED, **TENSOR_CORES}.items():
        monkeypatch.setitem(registry.BACKENDS, name, instance)
    with torch.device("cuda") if request.param in ON_A_GPU else nullcontext():
        yield request.param


@pytest.fixture
def interpreter():
    if not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("Triton is compiled here, for the GPU")


@pytest.fixture
def candidates(monkeypatch):
    """Makes these backends the ones that are tried, before the fallback."""

    def use(**backends):
        listed = backends | {"chunked": registry.BACKENDS["chunked"]}
        monkeypatch.setattr(registry, "BACKENDS", listed)
        monkeypatch.setattr(registry, "_chosen", {})
        warn_once.cache_clear()

    return use


@pytest.fixture(autouse=True)
def several_threads():
    """The CPU kernel must be tested with them."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(before, 2))
    yield
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def without_tf32():
    """The `rwkv` package turns it on as it is imported."""
    torch.backends.cuda.matmul.allow_tf32 = False
