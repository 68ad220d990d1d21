"""Runs the CPU benchmarks of speed and memory, whose results are ratios within one run.

Name the sections to run as arguments. With no arguments, all of them run.
"""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from benchmarks import episodes, generation, reward_step, serving
from benchmarks.common import interleaved, report
from rwkv_rlhf.support.allocator import keep_freed_memory


def start_up() -> None:
    commands = {
        "importing the option parser alone": ["-c", "import jsonargparse"],
        "ppo --help": ["-m", "rwkv_rlhf", "ppo", "--help"],
        "a mistyped option": ["-m", "rwkv_rlhf", "ppo", "--optim.lrr=1"],
        "importing torch": ["-c", "import torch"],
    }
    calls = {
        name: partial(subprocess.run, [sys.executable, *arguments], capture_output=True)
        for name, arguments in commands.items()
    }
    report("Start-up", ("", "Seconds"), list(interleaved(calls, 5).items()))


SECTIONS = {
    "step": reward_step.against_peers,
    "even": reward_step.even_lengths,
    "system_prompt": reward_step.system_prompt,
    "ranking": reward_step.ranking,
    "memory": reward_step.memory,
    "length": reward_step.length,
    "long_text": reward_step.long_text,
    "rollout": generation.rollout,
    "ppo": generation.ppo_iteration,
    "episodes": episodes.episodes,
    "scoring": serving.scoring,
    "chat": serving.chat,
    "floods": serving.floods,
    "start_up": start_up,
}


def run_section(name: str) -> None:
    keep_freed_memory()  # as the commands do; memory is measured in processes without it
    SECTIONS[name]()


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - SECTIONS.keys():
        sys.exit(f"There is no section {unknown.pop()}. There are: {', '.join(SECTIONS)}.")
    for name in sys.argv[1:] or SECTIONS:
        # A process for each, since the peers leave many gigabytes in the heap.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(run_section, name).result()
