"""Compares LoRA on a base in NF4 with plain LoRA, and checks that a later stage keeps the result.

It fine-tunes SmolLM2-135M on the chosen replies of HH, and downloads that model.
"""

import gzip
import json
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.common import fixtures, report
from rwkv_rlhf import train

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED = {"adapter.kind": "lora", "data.max_length": 128, "data.batch_size": 4, "overwrite": True}
NF4, BF16 = {"model.quantization": "nf4"}, {"trainer.precision": "bf16-mixed"}


def conversations(split: str, count: int) -> list[dict[str, str]]:
    with gzip.open(fixtures() / f"data/hh/{split}.jsonl.gz", "rt") as file:
        return [{"messages": json.loads(line)["chosen"]} for line in islice(file, count)]


def val_loss(folder: Path, base: object, options: dict[str, Any], steps: int = 0) -> float:
    """With no steps, this is the loss from which a run on that base starts."""
    own = {"model.base": str(base), "trainer.max_steps": steps, "output_dir": str(folder)}
    data = {"train_data": conversations("train", 160), "val_data": conversations("val", 48)}
    return train("sft", options=SHARED | options | own, **data).summary["val/loss"]


def main(folder: Path) -> None:
    rows, scratch = [], folder / "scratch"
    for name, options in (("LoRA", {}), ("LoRA on NF4", NF4)):
        start, end = val_loss(scratch, BASE, options), val_loss(folder / "sft", BASE, options, 40)
        final = folder / "sft/final"
        later = [val_loss(scratch, final, changes) for changes in ({}, BF16, NF4)]
        rows.append((name, start, end, *later))
    header = ["", "Start", "End", "final/", "Next, bf16", "Next, NF4"]
    report("Validation loss", header, rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
