"""Kills a PPO run at random moments, resumes it, and compares it with an uninterrupted run.

The run saves after every iteration, so many of the kills happen during a save.
"""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.common import report
from tests.helpers import final_weights, run, tiny_reward_model, tiny_rwkv
from tests.ranks import Ranks, on_new_ranks


class Trial(NamedTuple):
    seconds: float
    checkpoint: str
    in_a_save: bool
    equal: bool


def trials(folder: Path, strategy: str, count: int, iterations: int = 20) -> Iterator[Trial]:
    torch.manual_seed(0)
    tiny_rwkv().save_pretrained(folder / "policy")
    tiny_reward_model().save_pretrained(folder / "rm")
    ranks = 1 if strategy == "auto" else 2
    options = {"model.base": folder / "policy", "reward.model": folder / "rm", "resume": "auto"}
    options |= {"data.train": "bundled:demo/prompts.jsonl", "data.batch_size": 2, "optim.lr": 1e-3}
    options |= {
        "ppo.iterations": iterations,
        "ppo.epochs": 1,
        "ppo.kl_target": 1,
        "checkpoint.every": 1,
    }
    options |= {
        "sampling.max_new_tokens": 4,
        "trainer.strategy": strategy,
        "trainer.devices": ranks,
    }
    options |= {"trainer.accelerator": "cpu", "trainer.log_every_n_steps": 1}

    unbroken = folder / "unbroken"
    on_new_ranks(run, "ppo", options | {"output_dir": unbroken}, ranks=ranks)
    length = (unbroken / "final").stat().st_mtime - (unbroken / "config.yaml").stat().st_mtime
    expected, rng = final_weights(unbroken), random.Random(0)
    for number in range(count):
        out, moment = folder / str(number), rng.uniform(0, length)
        with Ranks(ranks) as doomed:
            doomed.start(run, "ppo", options | {"output_dir": out})
            while not (out / "config.yaml").exists() and not doomed.pipes[0].poll():
                time.sleep(0.002)
            time.sleep(moment)
        last = max((path.name for path in out.glob("checkpoints/step-*")), default="none")
        in_a_save = any(out.rglob(".*.partial"))
        on_new_ranks(run, "ppo", options | {"output_dir": out}, ranks=ranks)
        equal = all(
            torch.equal(tensor, expected[name]) for name, tensor in final_weights(out).items()
        )
        yield Trial(moment, last, in_a_save, equal)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--strategy", default="auto", help="any other runs on two ranks")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = list(trials(Path(folder), options.strategy, options.kills))
    header = ("Killed after, seconds", "Newest checkpoint", "Within a save", "Same weights")
    report(f"SIGKILL and resume, {options.strategy}", header, results)
    sys.exit(not all(trial.equal for trial in results))


if __name__ == "__main__":
    main()
