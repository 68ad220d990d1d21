"""The CPU's fused kernels, against the PyTorch functions that define them, in float64."""

import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch

from rwkv_rlhf.kernels import build
from rwkv_rlhf.kernels.check import warn_once
from rwkv_rlhf.kernels.cpu import elementwise
from rwkv_rlhf.models.rwkv.layers import head_norm, mix, squared_relu
from rwkv_rlhf.models.rwkv.v7 import gated_output, log_decay, value_residual, wkv7_keys
from tests.helpers import VERSIONS, fusing_any_size, tiny_rwkv

# Each with its numbers of inputs and of parameters.
FUNCTIONS = {
    "mix": (mix, 2, 6),
    "squared_relu": (squared_relu, 1, 0),
    "head_norm": (partial(head_norm, eps=0.1), 1, 2),
    "log_decay": (log_decay, 1, 1),
    "value_residual": (value_residual, 3, 1),
    "wkv7_keys": (wkv7_keys, 2, 3),
    "gated_output": (gated_output, 5, 1),
}
each_function = pytest.mark.parametrize("name", FUNCTIONS)


@pytest.fixture(autouse=True)
def built_anew():
    yield
    for cached in (elementwise.library, elementwise.checked_kernel, warn_once):
        cached.cache_clear()


@pytest.fixture
def fusing():
    with fusing_any_size():
        yield


def arguments(name, tokens=70, heads=3, size=8):
    _, inputs, parameters = FUNCTIONS[name]
    has_heads = name in ("head_norm", "wkv7_keys", "gated_output")
    shape = (heads, size) if has_heads else (heads * size,)
    return [*torch.randn(inputs, tokens, *shape), *torch.randn(parameters, 1, *shape)]


def outputs_and_gradients(name, tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    result = FUNCTIONS[name][0](*leaves)
    outputs = result if isinstance(result, list) else [result]
    is_fused = "elementwise" in outputs[0].grad_fn.name()
    assert is_fused == (tensors[0].dtype == torch.float32)
    rng = torch.Generator()
    pulls = [torch.randint(-3, 4, y.shape[::-1], generator=rng).to(y) for y in outputs]
    pulls = [pull.permute(*reversed(range(pull.ndim))) for pull in pulls]  # not contiguous
    return [*outputs, *torch.autograd.grad(outputs, leaves, pulls)]


def assert_equals_float64(name, tensors):
    exact = outputs_and_gradients(name, [tensor.double() for tensor in tensors])
    for found, expected in zip(outputs_and_gradients(name, tensors), exact, strict=True):
        largest = expected.abs().max().item() if expected.numel() else 0
        torch.testing.assert_close(found.double(), expected.double(), atol=2e-6 * largest, rtol=0)


@pytest.mark.parametrize(
    ("flags", "size"), [("", 64), ("", 6), ("", 5), ("-mno-avx512f", 64), ("-mno-avx", 64)]
)
def test_equals_float64_at_each_vector_width(fusing, monkeypatch, flags, size):
    if flags and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs AVX2")
    compiler = build.cpu_compiler().using(*flags.split())
    monkeypatch.setattr(build, "cpu_compiler", lambda: compiler)
    for name in FUNCTIONS:
        for tokens in (0, 1, 32, 97):
            assert_equals_float64(name, arguments(name, tokens, size=size))


@each_function
@pytest.mark.parametrize("scale", [0, 1e-14, 100])
def test_zeros_and_saturated_gates(fusing, name, scale):
    """The first two are below the least norm that a key is divided by."""
    first, *others = arguments(name)
    assert_equals_float64(name, [first * scale, *others])


@each_function
def test_inputs_need_not_be_contiguous(fusing, name):
    assert_equals_float64(name, [torch.stack([x, x], -1)[..., 0] for x in arguments(name)])


@each_function
def test_a_token_depends_on_no_other_and_nothing_on_the_threads(fusing, name):
    tensors, inputs = arguments(name, tokens=300), FUNCTIONS[name][1]
    expected = outputs_and_gradients(name, tensors)
    torch.set_num_threads(1)
    torch.testing.assert_close(outputs_and_gradients(name, tensors), expected, atol=0, rtol=0)
    for tensor in tensors[:inputs]:
        tensor[0] = torch.nan
    found = outputs_and_gradients(name, tensors)
    assert found[0][0].isnan().all()
    assert all(torch.equal(a[1:], b[1:]) for a, b in zip(found, expected, strict=True))


def test_shapes_that_it_does_not_serve_go_to_torch(fusing):
    x, weight = torch.randn(4, 8), torch.randn(1, 1, 8)
    for start, end, by in [(x, x[:1], weight), (x, -x, weight[..., :1])]:
        torch.testing.assert_close(mix(start, end, by), [torch.lerp(start, end, by[0])])
    with pytest.raises(RuntimeError, match="must match"):
        mix(x, x, weight[..., :4])


def test_a_parameter_that_was_freed_is_not_read(fusing):
    weight = torch.nn.Parameter(torch.randn(1, 1, 8))
    (mixed,) = mix(*torch.randn(2, 4, 8), weight)
    weight.data = torch.empty(0)
    with pytest.raises(ValueError, match="changed since its forward pass"):
        mixed.sum().backward()


def kernels_run(monkeypatch):
    counts, run = Counter(), elementwise._run

    def counted(symbol, *arguments):
        counts[symbol] += 1
        run(symbol, *arguments)

    monkeypatch.setattr(elementwise, "_run", counted)
    return counts


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_model_gives_the_same_logits_and_gradients(monkeypatch, version, checkpointing):
    model, tokens = tiny_rwkv(version), torch.randint(256, (2, 20))
    model.activation_checkpointing = checkpointing
    counts = kernels_run(monkeypatch)

    def logits_and_gradients():
        logits = model(tokens)
        return logits, torch.autograd.grad(logits.logsumexp(-1).mean(), list(model.parameters()))

    expected = logits_and_gradients()
    assert not counts  # on so few tokens, it would not pay
    with fusing_any_size():
        torch.testing.assert_close(logits_and_gradients(), expected, atol=2e-5, rtol=0)
    assert counts["mix_backward"]


def test_a_large_batch_gets_every_kernel(monkeypatch):
    model, counts = tiny_rwkv(width=64), kernels_run(monkeypatch)
    with torch.inference_mode():  # also at first use
        model(torch.randint(256, (2, 1024)))
        counts.clear()
        model(torch.randint(256, (2, 1024)))
    expected = dict.fromkeys(FUNCTIONS, 2) | {"mix": 4, "value_residual": 1}
    assert counts == {f"{name}_forward": count for name, count in expected.items()}


def test_without_a_compiler_it_warns_once(fusing, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(UserWarning, match="no-such-compiler is missing") as warned:
        for x in (torch.randn(4, 13), torch.randn(4, 13), torch.randn(4, 26)):
            assert torch.equal(squared_relu(x), x.relu() ** 2)
    assert len(warned) == 1


@pytest.mark.parametrize(
    "line", ["positive * positive", "positive * 2.f"], ids=["value", "gradient"]
)
def test_a_build_that_miscalculates_is_not_used(fusing, monkeypatch, tmp_path, line):
    folder, load = shutil.copytree(Path(elementwise.__file__).parent, tmp_path / "cpu"), build.load
    faulty = folder / "elementwise.cpp"
    faulty.write_text(faulty.read_text().replace(line, "positive"))
    monkeypatch.setattr(build, "load", lambda _, compiler: load(faulty, compiler))
    x = torch.randn(4, 11)
    with pytest.warns(UserWarning, match="squared_relu differs from the reference"):
        assert torch.equal(squared_relu(x), x.relu() ** 2)
