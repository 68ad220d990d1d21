import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from rwkv_rlhf.kernels import build
from rwkv_rlhf.kernels.cpu import linear as cpu_linear
from rwkv_rlhf.kernels.cpu.linear import linear
from tests.helpers import tiny_rwkv

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2"
)


@pytest.fixture(autouse=True)
def built_anew():
    cpu_linear.library.cache_clear()
    yield
    cpu_linear.library.cache_clear()


@pytest.fixture
def without_blas(monkeypatch):
    monkeypatch.delattr(cpu_linear, "F")


@torch.no_grad()
@pytest.mark.parametrize("flags", ["", "-mno-avx512f", "-mno-avx"])
def test_equals_float64_at_each_vector_width(without_blas, monkeypatch, flags):
    compiler = build.cpu_compiler().using(*flags.split())
    monkeypatch.setattr(build, "cpu_compiler", lambda: compiler)
    rng = np.random.default_rng(0)
    for rows in (4, 15, 16, 17, 32, 33, 48, 49, 64, 65, 81, 128):
        inputs, outputs = 16 * rng.integers(32, 40, size=2)
        x, weight = torch.randn(inputs, rows).T, torch.randn(outputs, inputs)
        exact = (x.double() @ weight.double().T).float()
        torch.testing.assert_close(linear(x, weight), exact, atol=2e-4, rtol=0)


@torch.no_grad()
def test_a_row_depends_on_no_other_nor_on_the_threads(without_blas):
    x, weight = torch.randn(40, 512), torch.randn(512, 512)
    x[0] = torch.nan
    together = linear(x, weight)
    torch.set_num_threads(1)
    assert together[0].isnan().all() and torch.equal(linear(x[30:35], weight), together[30:35])


@torch.no_grad()
@pytest.mark.parametrize(
    "change",
    [
        lambda x, weight: (x.bfloat16(), weight.bfloat16()),
        lambda x, weight: (x.view(4, 2, -1), weight),
        lambda x, weight: (x, weight.T),
        lambda x, weight: (x, weight[:-1]),
        lambda x, weight: (x[:, :-1], weight[:, :-1].contiguous()),
    ],
)
def test_what_it_does_not_serve_goes_to_torch(change):
    x, weight = change(torch.randn(8, 640), torch.randn(640, 640))
    assert torch.equal(linear(x, weight), F.linear(x, weight))


def test_gradients_autocast_and_shape_errors_are_torchs():
    x, weight = torch.ones(8, 512), torch.ones(512, 512, requires_grad=True)
    linear(x, weight).sum().backward()
    assert (weight.grad == 8).all()
    with torch.no_grad():
        with torch.autocast("cpu", torch.bfloat16):
            assert linear(x, weight).dtype == torch.bfloat16
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            linear(x[:, :16], weight)


def test_a_model_uses_it_and_gives_the_same_logits(monkeypatch):
    model, tokens = tiny_rwkv(layers=1, width=512, head_size=8), torch.randint(256, (1, 9))
    cpu_linear.library()  # its check multiplies too
    monkeypatch.setattr(cpu_linear, "_multiply", multiply := mock.Mock(wraps=cpu_linear._multiply))
    with torch.no_grad():
        found = model(tokens)
    assert multiply.call_count == 6
    torch.testing.assert_close(found, model(tokens), atol=1e-4, rtol=0)


@torch.no_grad()
def test_without_a_compiler_it_warns_once(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    x, weight = torch.randn(8, 512), torch.randn(512, 512)
    with pytest.warns(UserWarning, match="no-such-compiler is missing") as warned:
        assert all(torch.equal(linear(x, weight), F.linear(x, weight)) for _ in range(2))
    assert len(warned) == 1


@torch.no_grad()
def test_a_build_that_miscalculates_is_not_used(monkeypatch, tmp_path):
    source, load = Path(cpu_linear.__file__).with_name("linear.cpp"), build.load
    shutil.copy(source.with_name("simd.h"), tmp_path)
    faulty = tmp_path / source.name
    faulty.write_text(source.read_text().replace("sums[i][g] +=", "sums[i][g] -="))
    monkeypatch.setattr(build, "load", lambda _, compiler: load(faulty, compiler))
    x, weight = torch.randn(8, 512), torch.randn(512, 512)
    with pytest.warns(UserWarning, match="differs from the reference"):
        assert torch.equal(linear(x, weight), F.linear(x, weight))
