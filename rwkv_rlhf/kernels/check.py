"""Compares a kernel with the reference on a small batch, and reports one that fails."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from rwkv_rlhf.errors import first_line
from rwkv_rlhf.kernels import recurrences
from rwkv_rlhf.kernels.backend import Backend, Call
from rwkv_rlhf.kernels.build import BuildError
from rwkv_rlhf.packing import pack_rows, pack_segments, pack_slots, span

Result = TypeVar("Result")


class MismatchError(BuildError):
    """A kernel was compiled, but fails to run or gives results that differ from the reference."""


def describe_failure(name: str, error: BuildError, advice: str) -> str:
    """Returns a message that says why a kernel cannot be used, and what to do about it.

    `advice` says how to get the kernel built.
    """
    if isinstance(error, MismatchError):
        return f"{name} failed its check: {error}. Please report this, with `rwkv-rlhf doctor`."
    return f"{name} could not be built ({error}). To get it, {advice}."


@cache
def warn_once(message: str) -> None:
    """Issues each distinct warning once, as many shapes and dtypes can fail in the same way."""
    warnings.warn(message, stacklevel=2)


def in_new_thread(function: Callable[..., Result], *arguments: object) -> Result:
    """Calls `function` in a new thread, and returns its result.

    In a new thread autograd is on and autocast is off, whatever the caller's settings are.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def check(
    backend: Backend, version: int, size: int, dtype: torch.dtype, device: torch.device
) -> float:
    """Compares a backend's outputs and gradients with the reference on a small batch.

    Returns the largest error, relative to its tensor's largest entry. Raises BuildError if the
    kernel cannot be built, and MismatchError if it fails to run or the error exceeds its tolerance.
    """
    try:
        errors = [
            in_new_thread(_error, variant, version, size, dtype, device)
            for variant in backend.variants()
        ]
    except BuildError:
        raise
    except Exception as failure:  # Triton's compiler has errors of its own
        if "C compiler" in str(failure):  # which Triton needs for its launcher
            raise BuildError(first_line(failure)) from failure
        raise MismatchError(f"it does not run: {first_line(failure)}") from failure
    for error in errors:
        if not error <= backend.tolerance(dtype):
            raise MismatchError(f"it differs from the reference by {error:.1e}")
    return max(errors)


def largest_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Returns the largest max|found - expected| / max|expected| over pairs of tensors.

    The result is NaN if any tensor holds a NaN.
    """
    errors = [
        (a.cpu() - b).abs().max() / b.abs().max() for a, b in zip(found, expected, strict=True)
    ]
    return torch.stack(errors).max().item()


def random_inputs(
    version: int, tokens: int, roots: int, heads: int, size: int, rng: torch.Generator | None = None
) -> list[Tensor]:
    """Returns random inputs for a WKV operator, in realistic ranges, followed by a random state."""

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=rng, dtype=torch.float32, device="cpu")

    if version == 4:
        width = heads * size
        (w, u), (k, v) = normal(2, width), normal(2, tokens, width)
        return [-(2 * w - 1).exp(), u, 3 * k, v, normal(roots, 2, width)]
    r, w, k, v, key, rate = normal(6, tokens, heads, size)
    key, state = F.normalize(key, dim=-1), normal(roots, heads, size, size)
    if version == 6:
        return [r, -(3 * w - 2).exp(), k, v, state]
    return [r, -0.607 * (3 * w).sigmoid(), k, v, -key, key * rate.sigmoid(), state]


def _error(
    backend: Backend, version: int, size: int, dtype: torch.dtype, device: torch.device
) -> float:
    # Three levels, with segments that span several chunks, fill part of one, or are empty.
    spans = [span([0] * length, 0) for length in (35, 0, 18, 0, 1, 5)]
    batch, rng = pack_segments(spans, [-1, -1, 0, 0, 1, 2]), torch.Generator()
    # Three heads, so that RWKV-4's width has the same head size.
    *inputs, state = random_inputs(version, len(batch.tokens), batch.roots, 3, size, rng)
    inputs = [tensor.to(dtype) for tensor in inputs]

    leaves = [tensor.double().requires_grad_() for tensor in (*inputs, state)]
    exact = getattr(recurrences, f"wkv{version}")(*leaves, batch.segments)
    pulls = [torch.randint(-3, 4, tensor.shape, generator=rng).double() for tensor in exact]
    expected = [*exact, *torch.autograd.grad(exact, leaves, pulls)]

    call = Call(
        version,
        [tensor.to(device) for tensor in inputs],
        state.to(device),
        batch.segments.to(device),
    )
    y, final = backend.forward(call)
    found = [y, final, *backend.backward(call, final, pulls[0].to(y), pulls[1].to(final))]
    found += _decoding_step(backend, call)
    expected += _decoding_step_exactly(version, leaves)
    return largest_error(found, expected)


def _decoding_step(backend: Backend, call: Call) -> list[Tensor]:
    """Decodes one token in a batch of two rows, of which the second is unused.

    It returns the first row's output and both rows' states, so that the caller can check that the
    kernel leaves an unused row's state alone.
    """
    slots = torch.arange(2, device=call.state.device)
    inputs = [tensor[:2] if tensor.ndim > 1 else tensor for tensor in call.inputs]
    step = Call(call.version, inputs, call.state.clone(), pack_slots(slots, slots == 0).segments)
    return [backend.step(step)[:1], step.state]


def _decoding_step_exactly(version: int, arguments: list[Tensor]) -> list[Tensor]:
    one_token = pack_rows(torch.zeros(1, 1, dtype=torch.int64, device="cpu")).segments
    y, state = getattr(recurrences, f"wkv{version}")(*arguments, one_token)
    return [y[:1], torch.cat([state, arguments[-1][1:]])]
