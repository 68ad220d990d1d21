"""Compiles a model's blocks with `torch.compile`, and falls back to eager mode on failure."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from rwkv_rlhf import console
from rwkv_rlhf.distributed import compat
from rwkv_rlhf.errors import first_line


class BlockCompiler:
    """Compiles a model's blocks with `torch.compile`, and falls back to eager mode on failure.

    Blocks of the same class share their graphs, and each graph handles batches of any size.
    """

    def __init__(self) -> None:
        self.has_failed = False

    def compile(self, blocks: Iterable[nn.Module]) -> None:
        """Replaces each block's `forward` with a compiled version.

        Only `forward` is compiled, so that hooks such as FSDP2's stay outside the graph.
        """
        for block in blocks:
            compiled = torch.compile(type(block).forward, dynamic=True)
            block.forward = partial(self._call, compiled, block)

    def _call(self, compiled: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        with compat.dynamic_compile_settings():
            if not self.has_failed:
                try:
                    return compiled(*arguments, **keywords)
                except compat.compile_error_class() as error:
                    self.has_failed = True
                    cause = first_line(getattr(error, "inner_exception", error))
                    console.info(
                        "Warning: torch.compile failed, so the blocks run in eager mode, which is "
                        f"slower: {cause}. --model.compile false skips the attempt.",
                        "yellow",
                    )
            # Graphs that exist stay in use: activation checkpointing must repeat a call as it was.
            with torch.compiler.set_stance("eager_on_recompile"):
                return compiled(*arguments, **keywords)
