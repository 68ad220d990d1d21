"""Measures the decoding speed of RWKV-7 with random bf16 weights, with and without CUDA graphs.

The bandwidth bound is the time to read the weights, and to read and write the states, at the rate
of a large copy in the same run. The default size is 1.5B.
"""

import argparse
from functools import partial

import torch

from benchmarks.common import interleaved, report
from rwkv_rlhf import RWKV
from rwkv_rlhf.generation import Engine, Request
from rwkv_rlhf.models import Architecture
from rwkv_rlhf.options.generation import EngineOptions, SamplingOptions
from rwkv_rlhf.text import WorldTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    for name, size in {"layers": 24, "width": 2048, "tokens": 128}.items():
        parser.add_argument(f"--{name}", type=int, default=size)
    options = parser.parse_args()
    with torch.device("meta"):
        model = RWKV(Architecture.new(65536, 7, options.layers, options.width)).bfloat16()
    for weight in model.to_empty(device=options.device).parameters():
        torch.nn.init.normal_(weight, std=0.02)
    model.use_tokenizer(WorldTokenizer())
    weight_bytes = sum(x.nbytes for x in (*model.blocks.parameters(), model.head.weight))
    source, target = torch.ones(2, 2**28, device=options.device)
    counts: dict[Engine, int] = {}

    def generate(engine: Engine, batch: int) -> None:
        request = Request([0], [[index] for index in range(batch)])
        engine.generate([request], SamplingOptions(max_new_tokens=options.tokens))
        counts[engine] = sum(len(reply.token_ids) for reply in request.replies)

    rows = []
    for batch in (1, 32, 256):
        engines = {
            name: Engine(model, EngineOptions(slots=batch, cuda_graphs=name == "graphs"))
            for name in ("graphs", "eager")
        }
        runs = {name: partial(generate, engine, batch) for name, engine in engines.items()}
        runs["copy"] = partial(target.copy_, source)
        interleaved(runs, 1)  # which compiles and records
        graphs = engines["graphs"].graphs
        assert not (graphs and graphs.has_failed), "The CUDA graph failed: see the warning."
        seconds = interleaved(runs, 3)
        step_bytes = weight_bytes + 2 * batch * model.architecture.state_bytes
        bound = batch / step_bytes * 2 * source.nbytes / seconds["copy"]
        speeds = [counts[engine] / seconds[name] for name, engine in engines.items()]
        rows.append((batch, *map(round, (*speeds, bound)), f"{speeds[0] / bound:.0%}"))
    header = ("Batch", "With graphs", "Without", "Bandwidth bound", "Share of it")
    report(f"Tokens a second: {model.architecture}, on {model.device}", header, rows)


if __name__ == "__main__":
    main()
