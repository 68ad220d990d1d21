"""Counts what the Triton backend asks of a GPU, from its compiled code and from its launches."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from rwkv_rlhf.data.schemas.kinds import PREFERENCE
from rwkv_rlhf.data.schemas.reader import read_records
from rwkv_rlhf.data.tokenized.examples import encode
from rwkv_rlhf.kernels.backend import Call
from rwkv_rlhf.kernels.triton import Triton
from rwkv_rlhf.packing import pack, pack_rows
from rwkv_rlhf.text import ChatFormat, WorldTokenizer

LOOPS_OVER_CHUNKS = [
    "precompute",
    "forward, small",
    "forward again, small",
    "forward, large",
    "forward again, large",
    "backward",
]
CAPABILITIES = [80, 89, 90, 120]
SMS = [108, 128, 132]  # of an A100, an RTX 4090 and an H100


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Returns the figures of each kernel, by name, for a compute capability and a dtype."""
    folder, script = (
        tmp_path_factory.mktemp("triton"),
        Path(__file__).with_name("compile_triton.py"),
    )
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)}

    @cache
    def figures(capability, dtype):
        command = [sys.executable, script, str(capability), dtype]
        return json.loads(subprocess.check_output(command, env=environment))

    return figures


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype"),
    [(89, "float32"), (90, "float16"), *((x, "bfloat16") for x in CAPABILITIES)],
)
def test_it_uses_tensor_cores_and_fits_a_consumer_gpus_shared_memory(compiled, capability, dtype):
    kernels = compiled(capability, dtype)
    assert all(kernels[name]["tensor_core_instructions"] for name in LOOPS_OVER_CHUNKS), kernels
    assert max(kernel["shared_bytes"] for kernel in kernels.values()) <= 99 * 1024


@pytest.mark.slow
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_bf16_spills_nothing_and_copies_asynchronously(compiled, capability):
    kernels = compiled(capability, "bfloat16")
    assert not any(kernel["spilled_bytes"] for kernel in kernels.values()), kernels
    for name in LOOPS_OVER_CHUNKS:
        assert kernels[name]["asynchronous_copies"], name
        assert not kernels[name]["blocking_loads_in_loop"], name


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89])
def test_the_warps_divide_a_chunks_products(compiled, capability):
    """Eight warps that each repeated all of a chunk's products would take 1,344 instructions."""
    counts = {
        name: kernel["tensor_core_instructions"]
        for name, kernel in compiled(capability, "bfloat16").items()
    }
    # An instruction multiplies 16 x 16 by 16 x 8. The four products with the state alone need this.
    least = 4 * (16 * 64 * 64) // (16 * 16 * 8)
    assert least <= counts["forward, large"] <= 1344 / 2
    assert least <= counts["precompute"] + counts["forward, small"] <= 1344 / 2


def forward_launches(segments, heads, multiprocessors):
    """Runs both passes with no kernel, and returns each forward launch's segments and programs."""
    launches = {False: [], True: []}

    class Recording(Triton):
        def multiprocessors(self, device):
            return multiprocessors

        def _launch(self, name, grid, table, *arguments, **settings):
            if name == "forward":
                rows = slice(arguments[0], arguments[0] + grid[0] // heads)
                launches[settings["FOR_BACKWARD"]].append((rows, heads * grid[1]))

    tokens, roots = int(segments.table[:, 1].sum()), int(segments.levels[1])
    vector = torch.empty(tokens, heads, 64, dtype=torch.bfloat16, device="meta")
    state = torch.empty(roots, heads, 64, 64, device="meta")
    call, backend = Call(7, [vector] * 6, state, segments.to(state.device)), Recording()
    y, final = backend.forward(call)
    backend.backward(call, final, y, final)
    return launches.values()


def busy_programs(segments, launches):
    """The chunks of all programs, divided by those on the critical path of the launches."""
    chunks = (segments.table[:, 1].numpy() + 15) // 16
    work = sum(programs * chunks[rows].sum() for rows, programs in launches)
    return work / sum(chunks[rows].max() for rows, _ in launches)


@pytest.mark.parametrize("multiprocessors", SMS)
def test_eight_hh_pairs_at_width_768_keep_120_programs_busy(fixtures, multiprocessors):
    records = read_records(str(fixtures / "data/hh/train.jsonl.gz"), PREFERENCE)
    chat_format, busy = ChatFormat(WorldTokenizer(), "chat"), []
    for indices in np.random.default_rng(0).permutation(len(records))[:320].reshape(-1, 8):
        examples = [encode(records[i], chat_format, for_reward=True) for i in indices]
        segments = pack([side for example in examples for side in example.sequences()]).segments
        passes = forward_launches(segments, 12, multiprocessors)
        busy.append([busy_programs(segments, launches) for launches in passes])
    assert np.mean(busy, 0).min() >= 120


@pytest.mark.parametrize("multiprocessors", SMS)
@pytest.mark.parametrize(("rows", "heads", "programs"), [(8, 12, 8 * 12 * 4), (8, 64, 8 * 64)])
def test_only_a_small_batch_splits_its_heads(multiprocessors, rows, heads, programs):
    segments = pack_rows(torch.zeros(rows, 64)).segments
    for launches in forward_launches(segments, heads, multiprocessors):
        assert busy_programs(segments, launches) == programs
