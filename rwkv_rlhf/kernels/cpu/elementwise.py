"""Runs a layer's elementwise function as one C++ kernel, on large fp32 tensors on a CPU.

The PyTorch function stays the definition: it runs everywhere else, and checks its kernel.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from rwkv_rlhf.kernels import build
from rwkv_rlhf.kernels.backend import is_plain_cpu_float, pointer
from rwkv_rlhf.kernels.check import (
    MismatchError,
    describe_failure,
    in_new_thread,
    largest_error,
    warn_once,
)
from rwkv_rlhf.kernels.cpu import Cpu

Function = TypeVar("Function", bound=Callable[..., Tensor | list[Tensor]])

_BLOCK = 32  # tokens that a thread takes at a time
_MIN_ELEMENTS = 2**17  # in an input; on fewer, the call costs more than the fusion saves
_TOLERANCE = 1e-4
_LINEAR = {"mix"}  # in their inputs, which then count only for the parameters' gradients


def fused_on_cpu(inputs: int) -> Callable[[Function], Function]:
    """Decorates a function that `elementwise.cpp` has under the same name.

    Its first `inputs` arguments have one shape: [tokens, width] or [tokens, heads, head size].
    The others have a value for each channel, and it may take `eps` as a keyword. It returns a
    tensor of the inputs' shape, or a list of them.
    """

    def decorate(function: Function) -> Function:
        @wraps(function)
        def dispatch(*tensors: Tensor, **keywords: float) -> Any:
            pays = not torch.compiler.is_compiling() and tensors[0].numel() >= _MIN_ELEMENTS
            if pays and _suits(tensors[:inputs], tensors[inputs:]):
                shapes = (tensors[0].shape[1:], *(tensor.shape for tensor in tensors[inputs:]))
                if kernel := checked_kernel(function, inputs, shapes, **keywords):
                    return kernel(*tensors)
            return function(*tensors, **keywords)

        return cast(Function, dispatch)

    return decorate


def _suits(inputs: Sequence[Tensor], parameters: Sequence[Tensor]) -> bool:
    """The kernels trust these shapes."""
    shape = inputs[0].shape
    return (
        all(map(is_plain_cpu_float, (*inputs, *parameters)))
        and len(shape) in (2, 3)
        and all(tensor.shape == shape for tensor in inputs)
        and all(parameter.numel() == shape[1:].numel() for parameter in parameters)
    )


@cache
def checked_kernel(
    function: Function, inputs: int, shapes: tuple[torch.Size, ...], **keywords: float
) -> Function | None:
    """`shapes`: of one token, then of each parameter. None, with a warning, if it is faulty."""
    try:
        return cast(Function, in_new_thread(_bind_and_check, function, inputs, shapes, keywords))
    except build.BuildError as error:
        problem = describe_failure("A fused CPU kernel", error, Cpu.advice)
        warn_once(f"{problem} Using PyTorch, which is slower.")
        return None


def _bind_and_check(
    function: Function, inputs: int, shapes: Sequence[torch.Size], keywords: dict[str, float]
) -> Callable[..., Tensor | list[Tensor]]:
    normal = partial(torch.randn, generator=torch.Generator(), dtype=torch.float64, device="cpu")
    sizes = [*[(_BLOCK + 3, *shapes[0])] * inputs, *shapes[1:]]
    exact = [normal(size).requires_grad_() for size in sizes]
    rounded = [tensor.detach().float().requires_grad_() for tensor in exact]
    result: Any = function(*exact, **keywords)
    is_single = isinstance(result, Tensor)
    expected = [result] if is_single else result
    name, count, eps = function.__name__, len(expected), keywords.get("eps", 0.0)

    def kernel(*tensors: Tensor) -> Any:
        outputs = _forward(name, list(tensors[:inputs]), list(tensors[inputs:]), count, eps)
        return outputs[0] if is_single else outputs

    found, pulls = kernel(*rounded), [normal(output.shape) for output in expected]
    found = [found] if is_single else found
    error = largest_error(
        [*found, *torch.autograd.grad(found, rounded, [pull.float() for pull in pulls])],
        [*expected, *torch.autograd.grad(expected, exact, pulls)],
    )
    if not error <= _TOLERANCE:
        raise MismatchError(f"{name} differs from the reference")
    return kernel


@cache
def library(size: int) -> ctypes.CDLL:
    """The kernels for that head size."""
    compiler = build.cpu_compiler().using(f"-DHEAD_SIZE={size}")
    return build.load(Path(__file__).with_name("elementwise.cpp"), compiler)


def _run(
    symbol: str,
    inputs: list[Tensor],
    parameters: list[Tensor],
    eps: float,
    *others: Sequence[Tensor],
) -> None:
    x = inputs[0]
    size = x.shape[2] if x.ndim == 3 else math.gcd(x.shape[1], 64)  # any block can act as a head
    arrays = [[tensor.contiguous() for tensor in array] for array in (inputs, parameters, *others)]
    counts = (len(x), x.shape[1:].numel() // size, len(parameters), _BLOCK, torch.get_num_threads())
    kernel = getattr(library(size), symbol)
    kernel(pointer(counts), ctypes.c_float(eps), *map(pointer, arrays))


@torch.library.custom_op("rwkv_rlhf::elementwise", mutates_args=(), device_types="cpu")
def _forward(
    name: str, inputs: list[Tensor], parameters: list[Tensor], count: int, eps: float
) -> list[Tensor]:
    outputs = [inputs[0].new_empty(inputs[0].shape) for _ in range(count)]
    _run(f"{name}_forward", inputs, parameters, eps, outputs)
    return outputs


@torch.library.custom_op("rwkv_rlhf::elementwise_backward", mutates_args=(), device_types="cpu")
def _backward(
    name: str, inputs: list[Tensor], parameters: list[Tensor], d_outputs: list[Tensor], eps: float
) -> list[Tensor]:
    if not _suits([*inputs, *d_outputs], parameters):
        raise ValueError(f"The arguments of {name} have changed since its forward pass.")
    blocks = math.ceil(len(inputs[0]) / _BLOCK)
    d_inputs = [tensor.new_empty(tensor.shape) for tensor in inputs]
    by_block = [parameter.new_zeros(blocks, *parameter.shape) for parameter in parameters]
    _run(f"{name}_backward", inputs, parameters, eps, d_outputs, d_inputs, by_block)
    return [*d_inputs, *(sums.sum(0) for sums in by_block)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.kernel, tensors, parameters, _, ctx.eps = inputs
    ctx.inputs = len(tensors)
    if ctx.kernel in _LINEAR and not any(parameter.requires_grad for parameter in parameters):
        tensors = [None] * len(tensors)
    ctx.save_for_backward(*tensors, *parameters)


def _differentiate(ctx: Any, d_outputs: list[Tensor]) -> tuple[Any, ...]:
    # Where the inputs were not kept, any tensor of their shape serves.
    saved = [d_outputs[0] if tensor is None else tensor for tensor in ctx.saved_tensors]
    inputs = ctx.inputs
    gradients = _backward(ctx.kernel, saved[:inputs], saved[inputs:], d_outputs, ctx.eps)
    return None, gradients[:inputs], gradients[inputs:], None, None


_forward.register_autograd(_differentiate, setup_context=_save)
