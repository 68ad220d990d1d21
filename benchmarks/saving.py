"""Measures what checksums add to saving a 0.1B checkpoint, and how long verifying one takes."""

import shutil
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

from pytorch_lightning.callbacks import LambdaCallback

from benchmarks.common import interleaved, random_checkpoint, report
from rwkv_rlhf import train
from rwkv_rlhf.storage import checkpoint
from rwkv_rlhf.training.checkpoints.saving import save_checkpoint

CASES = {"AdamW": {}, "LoRA": {"adapter.kind": "lora"}}
METADATA = checkpoint.CheckpointMetadata(1, None, None, None, 0, None, {}, {}, 2)


def measure(folder: Path, options: dict[str, object]) -> dict[str, float]:
    seconds, target = {}, folder / "checkpoint"

    def time_saves(trainer: object, module: object, *_: object) -> None:
        def save(with_checksums: bool) -> None:
            without = patch.object(checkpoint, "compute_checksums", lambda *_: {})
            with nullcontext() if with_checksums else without:
                write_model = partial(module.model.write, weights=module.gather_weights())
                save_checkpoint(target, METADATA, module.weight_updater, write_model)

        def remove() -> None:
            shutil.rmtree(target)

        turns = {"without": lambda: save(False), "removing": remove, "with": lambda: save(True)}
        turns |= {"verifying": checkpoint.Checkpoint(target).verify, "removing again": remove}
        seconds.update(interleaved(turns, 9))

    options = options | {"model.base": folder / "base.pth", "trainer.max_steps": 1}
    options |= {"trainer.accelerator": "cpu", "output_dir": folder / "run", "overwrite": True}
    timer = LambdaCallback(on_train_batch_end=time_saves)
    train("sft", options=options, train_data=[{"text": "A word."}], callbacks=[timer])
    return seconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        random_checkpoint(Path(name) / "base.pth")
        results = {case: measure(Path(name), options) for case, options in CASES.items()}
    rows = [
        (
            case,
            taken["without"],
            taken["with"],
            taken["with"] / taken["without"],
            taken["verifying"],
        )
        for case, taken in results.items()
    ]
    report("A checkpoint, seconds", ("", "No checksums", "Saving", "Ratio", "Verifying"), rows)
