"""Generates Inductor's CUDA code for a block with no GPU, and lists its guards on batch sizes.

A run compiles again whenever a batch first breaks a guard, while the other ranks wait. This needs a
CUDA build of torch, and exits with 1 if a batch of any practical size would break one.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import sympy
import torch
import triton
from functorch.compile import make_boxed_func
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, config
from torch._inductor.graph import GraphLowering
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.backends.compiler import GPUTarget

from benchmarks.common import report
from benchmarks.traffic import Counted
from rwkv_rlhf import RWKV
from rwkv_rlhf.generation import Engine, Request
from rwkv_rlhf.generation.decoding.cuda_graphs import compiled_step
from rwkv_rlhf.generation.decoding.sampling import ALL_FEATURES
from rwkv_rlhf.models import Architecture
from rwkv_rlhf.options.generation import InferenceSamplingOptions
from rwkv_rlhf.packing import pack, span
from rwkv_rlhf.text import ByteTokenizer, ChatFormat

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_SIZES = (1, 2, 3, 16, 1000, 5000, 2**17)  # beyond these, Inductor needs 64-bit indices
CARD = SimpleNamespace(
    name="NVIDIA GeForce RTX 4090",
    major=8,
    minor=9,
    multi_processor_count=128,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=1536,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=24 * 2**30,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=101376,
    shared_memory_per_multiprocessor=102400,
    L2_cache_size=72 * 2**20,
)


@contextmanager
def described_card() -> Iterator[None]:
    """Answers torch's and Triton's questions about the GPU, and turns off what would use one."""
    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", 89, 32))
    with (
        mock.patch.multiple(
            torch.cuda,
            get_device_properties=lambda *_: CARD,
            get_device_capability=lambda *_: (8, 9),
            current_device=lambda: 0,
            is_bf16_supported=lambda **_: True,
        ),
        mock.patch.object(CudaInterface, "get_device_properties", lambda *_: CARD),
        mock.patch.object(CudaInterface, "is_bf16_supported", lambda **_: True),
        mock.patch.object(CudaInterface.Worker, "get_device_properties", lambda *_: CARD),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch("torch._inductor.scheduler.has_triton", lambda: True),
        mock.patch("torch._subclasses.fake_tensor.init_gpu_context"),
    ):
        yield


def _breakable(shapes: Any) -> list[str]:
    """Returns the guards that fail for some number of tokens, segments or rows."""
    names = {symbol: sources[0].name for symbol, sources in shapes.var_to_sources.items()}
    leading = [symbol for symbol, name in names.items() if name.endswith(".size()[0]")]
    values = [shapes.backed_var_to_val | dict.fromkeys(leading, size) for size in _SIZES]
    return [
        str(guard.expr.xreplace({symbol: sympy.Symbol(name) for symbol, name in names.items()}))
        for guard in shapes.guards
        if not all(guard.expr.subs(each) for each in values)
    ]


def generate_for_cuda(found: list[Any], graph: Any, inputs: Any, **keywords: Any) -> Any:
    """Adds the guards of the graph's CUDA code to `found`, and returns the graph for the CPU."""

    def keep_guards(lowering: GraphLowering) -> None:
        code = lowering.codegen()[0].value
        assert "empty_strided_cuda" in code and "cpp_fused" not in code
        found.append((code.count(".run("), _breakable(lowering.sizevars.shape_env)))
        raise Counted

    on_cuda = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
    on_cuda.meta = dict(graph.meta)
    values = tree_leaves([inputs, [node.meta.get("val") for node in on_cuda.graph.nodes]])
    for node in on_cuda.graph.nodes:
        node.args, node.kwargs = tree_map_only(
            torch.device, lambda _: CUDA, (node.args, dict(node.kwargs))
        )
    on_cuda.recompile()
    with ExitStack() as undo:
        for tensor in (x for x in values if isinstance(x, FakeTensor)):
            tensor.fake_device = CUDA
            undo.callback(setattr, tensor, "fake_device", CPU)
        undo.enter_context(described_card())
        undo.enter_context(mock.patch.object(GraphLowering, "compile_to_module", keep_guards))
        with suppress(Counted):
            compile_fx.compile_fx_inner(on_cuda, inputs, **keywords)
    return make_boxed_func(graph.forward)


def training(model: RWKV) -> None:
    model.compile_blocks()
    with torch.autocast("cpu", torch.bfloat16):
        hidden, _ = model.hidden_states(pack([span([1] * 20 + [at] * 9, 0) for at in range(3)]))
    hidden.sum().backward()


def decoding(model: RWKV) -> None:
    engine, options = Engine(model.bfloat16(), max_replies=4), InferenceSamplingOptions(top_p=0.9)
    requests = [Request([1], [[at] for at in range(4)], max_new_tokens=1)]
    engine.generate(requests, options, ChatFormat(ByteTokenizer()))
    with torch.no_grad(), compiled_step(engine.decoder):
        engine.decoder.begin(np.zeros((1, 4), np.float32))
        engine.decoder.step(4, ALL_FEATURES)


def guards_of(work: Callable[[RWKV], None]) -> list[tuple[int, list[str]]]:
    """Returns the launches and the breakable guards of each graph that the work compiles."""
    found: list[tuple[int, list[str]]] = []
    backend = partial(compile_fx.compile_fx, inner_compile=partial(generate_for_cuda, found))
    on_a_device = ("shape_padding", "joint_graph_constant_folding", "pattern_matcher")
    with (
        config.patch(
            dict.fromkeys(on_a_device, False),
        ),
        config.patch(force_disable_caches=True, compile_threads=1),
        torch.compiler.set_stance(force_backend=backend),
    ):
        work(RWKV(Architecture.new(256, 7, 2, 768)))
    return found


if __name__ == "__main__":
    # Training has a forward and a backward graph for each block, and decoding also has the filter.
    graphs = [(x.__name__, *graph) for x in (training, decoding) for graph in guards_of(x)]
    report(
        f"CUDA code of torch {torch.__version__} for sm_89, for two RWKV-7 blocks",
        ("Graph of", "Triton launches", "Guards on tokens, segments or rows"),
        [(work, launches, "; ".join(guards) or "none") for work, launches, guards in graphs],
    )
    sys.exit(len(graphs) != 7 or any(guards for *_, guards in graphs))
