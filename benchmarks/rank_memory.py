"""Measures a rank's peak memory in SFT at the 0.1B size, and calculates it for larger models.

The measured value is the peak resident set during the training steps minus the resident set before
the run, so it excludes the interpreter and its libraries.
"""

import tempfile
from pathlib import Path

import torch
from pytorch_lightning.callbacks import LambdaCallback

from benchmarks.common import megabytes, random_checkpoint, report, reset_peak
from rwkv_rlhf import RWKV, train
from rwkv_rlhf.models import Architecture
from rwkv_rlhf.training.setup.memory import MemoryLayout, model_state_bytes
from tests.helpers import write_rows
from tests.ranks import on_new_ranks

CASES = {
    "AdamW": (1, {}),
    "ZeRO-2, two ranks": (2, {"trainer.strategy": "deepspeed_stage_2"}),
    "ZeRO-3, two ranks": (2, {"trainer.strategy": "deepspeed_stage_3"}),
    "FSDP2, two ranks": (2, {"trainer.strategy": "fsdp"}),
    "LoRA, rank 16": (1, {"adapter.kind": "lora"}),
    "AdaLomo": (1, {"optim.name": "adalomo"}),
}
STEPS = 3
SIZES = {"1.5B": (24, 2048), "2.9B": (32, 2560), "7.2B": (32, 4096), "13B": (61, 4096)}


def peak(options: dict[str, object]) -> float:
    before = reset_peak()

    class Measured(BaseException):
        pass

    def stop_after_the_steps(trainer: object, *_: object) -> None:
        if trainer.global_step == STEPS:
            raise Measured(megabytes("VmHWM") - before)

    watcher = LambdaCallback(
        on_train_start=lambda *_: reset_peak(), on_train_batch_end=stop_after_the_steps
    )
    try:
        train("sft", options=options, callbacks=[watcher])
    except Measured as measured:
        return measured.args[0]


def measure() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        count = random_checkpoint(folder / "base.pth")
        rows = [{"text": f"{number}" + " word" * 254} for number in range(20)]
        options = {"model.base": folder / "base.pth", "model.activation_checkpointing": True}
        options |= {"data.train": write_rows(folder / "text.jsonl", rows), "data.batch_size": 1}
        options |= {"trainer.accelerator": "cpu", "output_dir": folder / "run", "overwrite": True}
        peaks = {
            name: max(on_new_ranks(peak, options | own | {"trainer.devices": ranks}, ranks=ranks))
            for name, (ranks, own) in CASES.items()
        }
    rows = [
        (name, round(mebibytes), mebibytes / peaks["AdamW"]) for name, mebibytes in peaks.items()
    ]
    report(
        f"Measured: {count:,} parameters in fp32, 256 tokens a rank", ("", "MiB", "Of AdamW"), rows
    )


def calculate() -> None:
    counts = {}
    for name, (layers, width) in SIZES.items():
        with torch.device("meta"):
            model = RWKV(Architecture.new(65536, 7, layers, width))
        linear = [layer for layer in model.blocks.modules() if isinstance(layer, torch.nn.Linear)]
        lora = sum(16 * sum(layer.weight.shape) for layer in linear)
        counts[name] = (
            sum(parameter.numel() for parameter in model.parameters()),
            lora,
            model.emb.weight.numel(),
        )
    cases = [("AdamW, ZeRO-2", 2, n) for n in (1, 8, 64)] + [
        ("AdamW, ZeRO-3", 3, n) for n in (8, 64)
    ]
    cases += [("LoRA, ZeRO-2", 2, 1), ("AdaLomo", 0, 1), ("AdaLomo, ZeRO-3", 3, 8)]
    rows = []
    for name, stage, ranks in cases:
        layout = MemoryLayout(ranks, stage, "adalomo" if "Lomo" in name else "adamw", 2, True)
        sizes = [(b, 2 * a, c) if "LoRA" in name else (a, 0, c) for a, b, c in counts.values()]
        rows.append(
            (
                name,
                ranks,
                *(
                    f"{sum(model_state_bytes(*counts_of_size, layout).values()) / 2**30:.1f}"
                    for counts_of_size in sizes
                ),
            )
        )
    report("Calculated: GiB for a rank in bf16, without activations", ("", "GPUs", *SIZES), rows)


if __name__ == "__main__":
    measure()
    calculate()
