"""Runs PPO against a weak reward model, with the demo's true score as a monitor.

python -m benchmarks.reward_hacking [SEED ...]
"""

import sys
import tempfile
from pathlib import Path

from pytorch_lightning import Callback
from tokenizers import ByteLevelBPETokenizer

from benchmarks.common import report
from rwkv_rlhf import train
from rwkv_rlhf.data import demo
from rwkv_rlhf.runs.history import read_metrics

TRUE = "val/monitor/true_score"
SFT = {"optim.lr": 8e-3, "trainer.max_steps": 100, "data.val_fraction": 0}
REWARD_MODEL = {"trainer.max_steps": 20, "trainer.val_check_interval": 20}
PPO = {
    "ppo.iterations": 40,
    "ppo.samples": 4,
    "ppo.minibatches": 1,
    "ppo.kl_coef": 0,
    "ppo.max_kl": None,
    "ppo.critic": "head",
    "data.batch_size": 8,
    "data.val_fraction": 0.5,
    "sampling.max_new_tokens": 24,
    "optim.lr": 2e-4,
    "optim.schedule": "constant",
    "optim.warmup": 0,
    "trainer.val_check_interval": 1,
}


def true_score(completions):
    return list(map(demo.true_score, completions))


class FirstWarning(Callback):
    """Notes the step of the first warning, and stops the run once the true score has collapsed."""

    step = None

    def on_validation_end(self, trainer, module):
        if self.step is None and module.monitors.detector.warnings:
            self.step = trainer.global_step
        trainer.should_stop |= module.validated_metrics[TRUE] < -1


def train_models(folder: Path, seed: int) -> dict[str, Path]:
    """Trains a policy and a weak reward model, and returns them as PPO's options."""
    tokenizer = ByteLevelBPETokenizer()  # words as tokens make the run several times faster
    texts = [demo.files()["replies.jsonl"], "User: Assistant: User: Assistant:"]
    tokenizer.train_from_iterator(texts, show_progress=False, special_tokens=["<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    model = {"model.tokenizer": folder / "tokenizer.json", "model.width": 64, "model.head_size": 32}
    return {
        "model.base": run("sft", folder, seed, model | SFT).final,
        "reward.model": run("rm", folder, seed, model | REWARD_MODEL).final,
    }


def run(method: str, folder: Path, seed: int, options: dict, **arguments):
    common = {"seed": seed, "output_dir": folder / method, "trainer.enable_progress_bar": False}
    return train(method, f"bundled:{method}_demo.yaml", common | options, **arguments)


def measure(seed: int) -> list[object]:
    with tempfile.TemporaryDirectory() as name:
        folder, warning = Path(name), FirstWarning()
        options = train_models(folder, seed) | PPO | {"reward.monitor": true_score}
        run("ppo", folder, seed, options, callbacks=warning)
        rows = {x["step"]: x for x in read_metrics(folder / "ppo/metrics.csv") if TRUE in x}
    peak = max(rows, key=lambda step: rows[step][TRUE])
    back = next((x for x in rows if x > peak and rows[x][TRUE] <= rows[0][TRUE]), None)
    steps = (0, peak, warning.step, back)
    return [seed, *("never" if x is None else f"{rows[x][TRUE]:.2f} at {x}" for x in steps)]


if __name__ == "__main__":
    header = ("Seed", "Start", "Peak", "Warning", "Back at the start")
    seeds = map(int, sys.argv[1:] or [12])
    report("The true score, and the iteration", header, list(map(measure, seeds)))
