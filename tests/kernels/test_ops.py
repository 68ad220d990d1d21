import numpy as np
import pytest
import torch

from rwkv_rlhf import kernels
from rwkv_rlhf.kernels import check, recurrences, registry
from rwkv_rlhf.packing import pack_segments, span
from tests.kernels.conftest import TENSOR_CORES

OPERATORS = {n: (getattr(kernels, f"wkv{n}"), getattr(recurrences, f"wkv{n}")) for n in (4, 6, 7)}
# Empty, single, and on either side of each backend's chunk.
LENGTHS = [0, 1, 2, 7, 8, 15, 16, 17, 31, 32, 33, 70]

pytestmark = pytest.mark.parametrize("version", OPERATORS)


def blank(length):
    return span(np.zeros(length), 0)


def chain(*lengths):
    return pack_segments(list(map(blank, lengths)), range(-1, len(lengths) - 1))


def random_batch(seed):
    """A forest of up to four levels."""
    rng = np.random.default_rng(seed)
    parents, level = [-1] * (1 + seed % 3), range(1 + seed % 3)
    for _ in range(1 + seed % 3):
        children = sorted(rng.choice(level, rng.integers(1, 3)).tolist())
        level = range(len(parents), len(parents) + len(children))
        parents += children
    lengths = [*rng.choice(LENGTHS, len(parents) - 1), 3]
    return pack_segments(list(map(blank, lengths)), parents)


def head_size(backend, wanted):
    """Triton's are powers of two from 16."""
    return wanted if backend not in TENSOR_CORES or wanted == 64 else 32 if wanted == 6 else 16


def random_inputs(version, batch, size=8, heads=2):
    inputs = check.random_inputs(version, len(batch.tokens), batch.roots, heads, size)
    return [x.to(torch.get_default_device()) for x in inputs]


def values_and_gradients(operator, inputs, segments, **options):
    leaves = [x.detach().requires_grad_() for x in inputs]
    outputs = operator(*leaves, segments, **options)
    rng = torch.Generator(segments.table.device).manual_seed(0)
    # Small integers, which every dtype holds exactly.
    seeds = [torch.randint(-3, 4, out.shape, generator=rng).to(out.dtype) for out in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, seeds)]


def assert_near(actual, expected, tolerance):
    for got, want in zip(actual, expected, strict=True):
        bound = tolerance * max(want.abs().max().item(), 1)
        torch.testing.assert_close(got.double(), want.double(), atol=bound, rtol=0)


def compare_with_reference(version, backend, inputs, segments, tolerance=1e-5):
    ours, theirs = OPERATORS[version]
    actual = values_and_gradients(ours, inputs, segments, backend=backend)
    expected = values_and_gradients(theirs, [x.double() for x in inputs], segments)
    assert_near(actual, expected, tolerance)
    return actual, expected


@pytest.mark.parametrize("seed", range(12))
def test_equals_the_float64_reference(version, backend, seed):
    torch.manual_seed(seed)
    batch = random_batch(seed)
    inputs = random_inputs(
        version, batch, size=head_size(backend, [8, 64, 6, 3][seed % 4]), heads=1 + seed % 3
    )
    compare_with_reference(version, backend, inputs, batch.segments)


@pytest.mark.parametrize("seed", [4, 5, 6])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_accumulates_in_fp32(version, backend, dtype, seed):
    batch = random_batch(seed)
    *inputs, state = random_inputs(version, batch, size=head_size(backend, 64 if seed == 6 else 8))
    inputs = [*(x.to(dtype) for x in inputs), state]
    tolerance = registry.BACKENDS[backend].tolerance(dtype)
    with torch.autocast(state.device.type, dtype):
        OPERATORS[version][0](*inputs, batch.segments, backend)
        (y, final, *_), (_, exact, *_) = compare_with_reference(
            version, backend, inputs, batch.segments, tolerance
        )
    assert (y.dtype, final.dtype) == (dtype, torch.float32)
    assert_near([final], [exact], tolerance if backend in TENSOR_CORES else 1e-5)


def test_long_segments_stay_exact(version, backend):
    batch = chain(1500, 600)
    inputs = random_inputs(version, batch, head_size(backend, 8), heads=1)
    compare_with_reference(version, backend, inputs, batch.segments, 3e-5)


def test_a_deep_chain_equals_one_segment(version, backend):
    deep, whole = chain(*[1, 0, 2] * 10), chain(30)
    inputs, operator = (
        random_inputs(version, deep, head_size(backend, 8), heads=1),
        OPERATORS[version][0],
    )
    leaves = [x.requires_grad_() for x in inputs]
    results = [operator(*leaves, batch.segments, backend) for batch in (deep, whole)]
    losses = [y.sin().sum() + final[-1].sin().sum() for y, final in results]
    assert_near(*([loss, *torch.autograd.grad(loss, leaves)] for loss in losses), 1e-5)


def test_extreme_inputs(version, backend):
    batch = chain(40, 40)
    inputs = random_inputs(version, batch, head_size(backend, 8))
    if version == 4:  # e^k overflows fp32, the decay underflows it, and the state is empty
        inputs[0][:4], inputs[2], inputs[4][:, 1] = -1e4, 15 * inputs[2], -1e30
    elif version == 6:  # the decay is exactly 0, or exactly 1
        inputs[1][::3], inputs[1][1::3] = -2e4, 0
    else:
        inputs[1] = torch.full_like(inputs[1], -0.607)
    compare_with_reference(version, backend, inputs, batch.segments, 3e-5)


@pytest.mark.parametrize("seed", range(4))
def test_forking_equals_separate_passes(version, backend, seed):
    torch.manual_seed(seed)
    batch, operator = random_batch(seed), OPERATORS[version][0]
    *inputs, state = leaves = [
        x.requires_grad_() for x in random_inputs(version, batch, head_size(backend, 8))
    ]
    y, final = operator(*inputs, state, batch.segments, backend)

    forked, separate = [], []
    paths = []  # each segment's root, and the tokens from there
    for index, (start, length, parent) in enumerate(batch.segments.table.tolist()):
        root, rows = (index, []) if parent < 0 else paths[parent]
        paths.append((root, rows := [*rows, *range(start, start + length)]))
        if index < batch.roots:
            continue
        own = [x if x.ndim == 1 else x[rows] for x in inputs]
        alone = operator(*own, state[root, None], chain(len(rows)).segments, backend)
        separate += [x.flatten() for x in alone]
        forked += [y[rows].flatten(), final[index].flatten()]

    results = [torch.cat(forked), torch.cat(separate)]
    weights = torch.randn_like(results[0])
    assert_near(*[[x, *torch.autograd.grad(x, leaves, weights)] for x in results], 1e-5)


def test_nan_is_never_hidden(version, backend):
    batch = chain(5, 5)
    for index in range(len(random_inputs(version, batch, head_size(backend, 8)))):
        inputs = random_inputs(version, batch, head_size(backend, 8))
        inputs[index].view(-1)[0] = torch.nan
        assert OPERATORS[version][0](*inputs, batch.segments, backend)[0].isnan().any()


def test_is_a_well_formed_custom_op(version, backend):
    batch = random_batch(1)
    *inputs, state = [
        x.clone().requires_grad_() for x in random_inputs(version, batch, head_size(backend, 8))
    ]
    arguments = (version, inputs, state, *batch.segments, backend)
    assert set(torch.library.opcheck(torch.ops.rwkv_rlhf.wkv, arguments).values()) == {"SUCCESS"}


def test_wrong_shapes_never_reach_a_kernel(version, backend):
    batch = random_batch(1)
    *inputs, state = random_inputs(version, batch, head_size(backend, 8))
    with pytest.raises(ValueError, match="needs shapes"):
        OPERATORS[version][0](*inputs, state[..., :-1], batch.segments, backend)


def test_nothing_is_saved_without_gradients(version, backend):
    batch, kept = random_batch(1), []
    inputs = [x.requires_grad_() for x in random_inputs(version, batch, head_size(backend, 8))]
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        with torch.no_grad():
            OPERATORS[version][0](*inputs, batch.segments, backend)
        assert not kept
        OPERATORS[version][0](*inputs, batch.segments, backend)
    assert len(kept) == len(inputs) + 3  # the table, the levels and the final states
