"""Times an SFT step of RWKV-7 with random weights on a GPU, compiled (the default) and eager.

The default size is 1.5B, which needs about 70 GiB. Lower --rows or --layers to use less memory.
"""

import argparse
from functools import partial

import torch

from benchmarks.common import interleaved, report
from rwkv_rlhf import RWKV
from rwkv_rlhf.models import Architecture
from rwkv_rlhf.models.log_probs import compute_log_probs
from rwkv_rlhf.models.parameters import clone_sharing_weights
from rwkv_rlhf.packing import TokenKind, pack, span
from rwkv_rlhf.training.throughput import ThroughputMeter, matmul_rate

VOCAB_SIZE = 65536


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    for name, size in {"layers": 24, "width": 2048, "rows": 8, "length": 1024}.items():
        parser.add_argument(f"--{name}", type=int, default=size)
    options = parser.parse_args()
    device = torch.device(options.device)
    with torch.device("meta"):
        compiled = RWKV(Architecture.new(VOCAB_SIZE, 7, options.layers, options.width))
    for weight in compiled.to_empty(device=device).parameters():
        torch.nn.init.normal_(weight, std=0.02)
    eager, meter = clone_sharing_weights(compiled), ThroughputMeter()
    # One set of parameters, so that there is one optimizer state.
    eager.load_state_dict(compiled.state_dict(keep_vars=True), assign=True)
    compiled.compile_blocks()
    meter.watch(eager, [eager])
    optimizer = torch.optim.AdamW(compiled.parameters(), lr=0.0, fused=True)
    kinds = [TokenKind.PROMPT] + [TokenKind.RESPONSE] * (options.length - 1)
    rows = torch.randint(VOCAB_SIZE, (options.rows, options.length))
    batch = pack([span(row, kinds) for row in rows]).to(device)

    def step(model: RWKV) -> float:
        with torch.autocast(device.type, torch.bfloat16):
            loss = -compute_log_probs(model, batch).log_probs.mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    steps = {"compiled": partial(step, compiled), "eager": partial(step, eager)}
    with meter.measure():
        losses = [warm_up() for warm_up in steps.values()]
    assert abs(losses[0] - losses[1]) < 0.02, f"The losses differ: {losses}"
    rate, tokens = matmul_rate(device, torch.bfloat16, False), len(batch.tokens)
    table = [
        (name, seconds, round(tokens / seconds), f"{meter.flops / seconds / rate:.0%}")
        for name, seconds in interleaved(steps, 5).items()
    ]
    kernel = compiled.prepare_kernel(torch.bfloat16, device)
    title = f"{compiled.architecture}, {tokens:,} tokens, {kernel}, {rate / 1e12:.3g} TFLOP/s"
    report(title, ("", "Seconds", "Tokens a second", "Utilization"), table)


if __name__ == "__main__":
    main()
