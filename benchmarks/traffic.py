"""Counts the bytes that one RWKV-7 layer moves outside its matrix products and the WKV operator.

Nothing is computed: the tensors are fake. For the compiled layer, Inductor fuses the graphs with
its Triton scheduler, and its estimates of each kernel's reads and writes are added up.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any
from unittest import mock

import torch
from functorch.compile import make_boxed_func
from torch._inductor import compile_fx, config, ir, scheduler
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.common import report
from rwkv_rlhf import RWKV
from rwkv_rlhf.models import Architecture
from rwkv_rlhf.models.rwkv.layers import LayerState
from rwkv_rlhf.packing import pack_rows

WIDTH, ROWS, LENGTH = 2048, 16, 1024
_NOT_COUNTED = ("mm", "addmm", "bmm", "wkv", "wkv_backward", "_unsafe_view")


def _is_left_out(operator: Any) -> bool:
    return operator is not None and operator.overloadpacket.__name__ in _NOT_COUNTED


class EagerKernels(TorchDispatchMode):
    left_out: tuple[str, ...] = _NOT_COUNTED

    def __init__(self, sizes: list[int]) -> None:
        super().__init__()
        self.sizes = sizes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_left_out = func.overloadpacket.__name__ in self.left_out
        if not (func.is_view or func.namespace == "prim" or is_left_out):
            tensors = filter(torch.is_tensor, tree_leaves((args, kwargs, result)))
            self.sizes.append(sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors))
        return result


def _bytes_moved(kernel: scheduler.BaseSchedulerNode) -> int:
    """Estimates the bytes that a fused kernel reads and writes, as the lower of two bounds.

    Inductor's estimate for the fused kernel assumes that a gather of a few rows reads all rows. The
    sum over the unfused nodes is the other upper bound.
    """
    unfused = sum(node.get_read_write_buffers_sizes() for node in kernel.get_nodes())
    return min(kernel.get_read_write_buffers_sizes(), unfused)


class Counted(BaseException):
    """Raised to stop Inductor after scheduling, before it generates code."""


def schedule_only(
    take: Callable[[list[Any]], None], graph: Any, inputs: Any, **keywords: Any
) -> Any:
    """Runs Inductor on the graph up to fusion, and passes the fused kernels to `take`."""

    def count(fused: scheduler.Scheduler) -> None:
        take(fused.nodes)
        raise Counted

    with (
        mock.patch.object(
            ir, "is_cpu", lambda _: False
        ),  # as for a GPU, it recomputes cheap values
        mock.patch.object(scheduler.Scheduler, "codegen", count),
        suppress(Counted),
    ):
        compile_fx.compile_fx_inner(graph, inputs, **keywords)
    return make_boxed_func(graph.forward)


def _add_sizes(sizes: list[int], kernels: list[Any]) -> None:
    counted = (x for x in kernels if not _is_left_out(getattr(x.node, "op_overload", None)))
    sizes.extend(filter(None, map(_bytes_moved, counted)))


@contextmanager
def on_fake_tensors(block: torch.nn.Module) -> Iterator[None]:
    """Gives the block fake weights, and has Inductor schedule for Triton."""
    settings = config.patch(cpu_backend="triton", fx_graph_cache=False)
    with FakeTensorMode(allow_non_fake_inputs=True), settings:
        for module in block.modules():
            for name, like in module.named_parameters(recurse=False):
                setattr(module, name, torch.nn.Parameter(torch.empty(like.shape, dtype=like.dtype)))
        yield


def scheduled(forward: Any, take: Callable[[list[Any]], None]) -> Any:
    backend = partial(compile_fx.compile_fx, inner_compile=partial(schedule_only, take))
    return torch.compile(forward, backend=backend, dynamic=True)


def kernel_sizes(weight_dtype: torch.dtype, compiled: bool) -> list[int]:
    """Returns the bytes that each kernel moves in the second layer's forward and backward pass.

    The computation is in bf16, with weights of `weight_dtype`.
    """
    sizes: list[int] = []
    with torch.device("meta"):
        block = RWKV(Architecture.new(256, 7, 2, WIDTH)).blocks[1].to(weight_dtype)
    batch = pack_rows(torch.zeros(ROWS, LENGTH, dtype=torch.int64))
    forward = scheduled(block.forward, partial(_add_sizes, sizes)) if compiled else block.forward
    with on_fake_tensors(block):
        x, v_first = (
            torch.empty(ROWS * LENGTH, WIDTH, dtype=dtype, requires_grad=True)
            for dtype in (weight_dtype, torch.bfloat16)
        )
        shift = x.new_empty(ROWS, WIDTH)
        state = LayerState(shift, torch.empty(ROWS, WIDTH // 64, 64, 64), shift)
        d_y = torch.empty_like(x)
        with nullcontext() if compiled else EagerKernels(sizes):
            with torch.autocast("cpu", torch.bfloat16, weight_dtype == torch.float32):
                y = forward(x, v_first, batch, state, True)[0]
            torch.autograd.grad(y, [x, v_first, *block.parameters()], d_y)
    return sizes


def main() -> None:
    rows = []
    for name, dtype in {"bf16-mixed": torch.float32, "bf16-true": torch.bfloat16}.items():
        for mode in ("eager", "compiled"):
            sizes = kernel_sizes(dtype, mode == "compiled")
            rows.append(
                (f"{name}, {mode}", len(sizes), f"{sum(sizes) / (ROWS * LENGTH * WIDTH * 2):.1f}")
            )
    title = f"Counted: an RWKV-7 layer of width {WIDTH:,} on {ROWS * LENGTH:,} tokens"
    report(title, ("", "Kernels", "Widths of bf16 a token"), rows)


if __name__ == "__main__":
    main()
