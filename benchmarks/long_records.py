"""Measures what cutting batches into chunks costs and gains, each beside its baseline.

Name the sections to run as arguments. With no arguments, all of them run.
"""

import json
import resource
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from time import perf_counter
from unittest import mock

import numpy as np

from benchmarks.common import interleaved, report
from rwkv_rlhf import RWKV, train
from rwkv_rlhf.methods.launch import parse_run_options
from rwkv_rlhf.methods.plan import Planner
from rwkv_rlhf.models import Architecture, chunks
from rwkv_rlhf.models.base import Chunking
from rwkv_rlhf.models.log_probs import compute_log_probs
from rwkv_rlhf.packing import PackedBatch, TokenKind, pack, span
from rwkv_rlhf.support.allocator import keep_freed_memory
from tests.allocations import AllocationCounter


def group(replies: int, length: int) -> PackedBatch:
    rng, prompt = np.random.default_rng(0), span(range(64), TokenKind.PROMPT)
    sampled = (span(rng.integers(256, size=length), TokenKind.RESPONSE) for _ in range(replies))
    return pack([np.concatenate([prompt, reply]) for reply in sampled])


def step(model: RWKV, batch: PackedBatch, max_tokens: int | None, checkpointing: bool) -> None:
    model.chunking, model.activation_checkpointing = Chunking(max_tokens), checkpointing
    model.zero_grad()
    with chunks.recording_chunks() as replays:
        loss = compute_log_probs(model, batch).log_probs.mean()
    loss.backward()
    for replay in replays:
        replay().backward()


def peak() -> None:
    """Counts all live tensors. On a CPU, those include the states that would wait on the host."""
    model, rows = RWKV(Architecture.new(256, 7, 4, 256)), []
    sizes = {"2 replies of 1,024": (2, 1024), "Ten times the length": (2, 10240)}
    for name, size in (sizes | {"Ten times the group": (20, 1024)}).items():
        peaks = []
        for max_tokens in (None, 1024):
            model.zero_grad()
            with AllocationCounter() as counter:
                step(model, group(*size), max_tokens, checkpointing=False)
            peaks.append(counter.peak / 2**20)
        rows.append((name, *peaks))
    table = [(name, x, x / rows[0][1], y, y / rows[0][2]) for name, x, y in rows]
    report("Peak MiB of tensors", ("", "One pass", "Times", "Chunks of 1,024", "Times"), table)


def time() -> None:
    keep_freed_memory()
    run = partial(step, RWKV(Architecture.new(256, 7, 4, 512)), group(2, 4064))
    contenders = {
        "One pass with activation checkpointing": partial(run, None, True),
        "Chunks of 1,024 without it": partial(run, 1024, False),
        "One pass without it": partial(run, None, False),
    }
    seconds = interleaved(contenders, 5)
    first = next(iter(seconds.values()))
    report("8,192 tokens", ("", "Seconds", "Times"), [(*x, x[1] / first) for x in seconds.items()])


def million() -> None:
    """Trains on one pair with the default options, in a process of its own."""
    rng = np.random.default_rng(0)
    row = {side: "".join(rng.choice(list("abc "), 500_000)) for side in ("chosen", "rejected")}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pair.jsonl").write_text(json.dumps({"prompt": "Read this."} | row))
        options = ["--data.train=pair.jsonl", "--model.tokenizer=bytes", "--data.cache_dir=cache"]
        start = perf_counter()
        subprocess.run([sys.executable, "-m", "rwkv_rlhf", "rm", *options], cwd=folder, check=True)
    seconds, used = perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    one_pass = ["--model.tokenizer=bytes", "--model.layers=2", "--data.max_tokens=1000000"]
    one_pass += ["--model.activation_checkpointing=false", "--trainer.accelerator=cpu"]
    calculated = Planner("rm", parse_run_options("rm", one_pass), None, 2**40).plan().total
    rows = [
        ("Chunks, measured", used / 2**20, seconds),
        ("One pass, calculated", calculated / 2**30, ""),
    ]
    report("A pair of a million tokens", ("", "Peak GiB", "Seconds"), rows)


def cue(seed: int = 1) -> None:
    """Only a response's first token says whether it is preferred, and 20 chunks follow that token.

    The control drops the gradient of each chunk's entry state, as truncated backpropagation does.
    """
    rng, size = np.random.default_rng(seed), 16

    def pairs(count: int) -> list[dict[str, str]]:
        def response(mark: str) -> str:
            return mark + "".join(rng.choice(list("abcd"), 20 * size))

        return [
            {"prompt": f"{at}:", "chosen": response("Y"), "rejected": response("N")}
            for at in range(count)
        ]

    data, val, rows = pairs(480), [x | {"prompt": f"9{x['prompt']}"} for x in pairs(200)], []
    options = {"model.tokenizer": "bytes", "model.width": 32, "model.head_size": 16, "seed": seed}
    options |= {"data.max_tokens": size, "data.batch_size": 4, "optim.lr": 0.01}
    drop = mock.patch.object(
        chunks._ChunkedRun, "_collect_state_gradients", lambda run: run.entry_leaves.clear()
    )
    for name, context in (("Exact gradients", nullcontext()), ("Cut gradients", drop)):
        with tempfile.TemporaryDirectory() as folder, context:
            result = train(
                "rm", options=options | {"output_dir": folder}, train_data=data, val_data=val
            )
        rows.append((name, result.summary["val/accuracy"], result.summary["val/loss"]))
    report("A cue 20 chunks before the end", ("", "Accuracy on 200 pairs", "Loss"), rows)


def calculated() -> None:
    """Prints `plan`'s figures for GRPO with 8 replies of 16,384 tokens."""
    shared = ["--adapter.kind=lora", "--sampling.max_new_tokens=16384"]
    shared += ["--model.activation_checkpointing=true"]
    rows = []
    for size, own in (("2.9B", []), ("13.3B", ["--model.quantization=nf4"])):
        planner = Planner("grpo", parse_run_options("grpo", shared + own), size, 24 * 2**30)
        plans = (planner.plan({"data.max_tokens": x}) for x in (8 * 16384, 2048))
        rows.append((size + (" in NF4" if own else ""), *(x.total / 2**30 for x in plans)))
    report("Calculated GiB", ("", "A group in one pass", "Chunks of 2,048"), rows)


SECTIONS = {section.__name__: section for section in (peak, million, time, cue, calculated)}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - SECTIONS.keys():
        sys.exit(f"There is no section {unknown.pop()}. There are: {', '.join(SECTIONS)}.")
    for name in sys.argv[1:] or SECTIONS:
        SECTIONS[name]()
