"""Measures the time and memory to validate and tokenise 100,000 and 1,000,000 ETHICS pairs."""

import gzip
import json
import multiprocessing
import tempfile
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import psutil

from benchmarks.common import fixtures, report
from rwkv_rlhf.data.dataset import load_dataset
from rwkv_rlhf.data.schemas.kinds import PREFERENCE
from rwkv_rlhf.data.tokenized.examples import Truncation
from rwkv_rlhf.options.run import DataOptions
from rwkv_rlhf.text import ChatFormat, WorldTokenizer


def prepare(path: Path) -> None:
    options = DataOptions(train=[str(path)], cache_dir=str(path.with_name("cache")))
    load_dataset(options, PREFERENCE, ChatFormat(WorldTokenizer()), Truncation(1024))


def measure(path: Path) -> tuple[float, float]:
    """Prepares the dataset in a child process, and returns the seconds taken and the peak MiB.

    The memory is summed over that process and its workers.
    """
    process = multiprocessing.get_context("fork").Process(target=prepare, args=[path])
    start, peak = time.perf_counter(), 0
    process.start()
    while process.is_alive():
        with suppress(psutil.Error):
            family = [first := psutil.Process(process.pid), *first.children(recursive=True)]
            peak = max(peak, sum(process.memory_info().rss for process in family))
        process.join(0.1)
    assert process.exitcode == 0
    return time.perf_counter() - start, peak / 2**20


def main() -> None:
    with gzip.open(fixtures() / "data/ethics/train.jsonl.gz") as file:
        pairs = list(map(json.loads, file))
    rows = []
    for count in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            with (path := Path(folder, "pairs.jsonl")).open("w") as out:
                for number, pair in enumerate(islice(cycle(pairs), count)):
                    print(json.dumps(pair | {"prompt": f"Scenario {number}: "}), file=out)
            (first, peak), (again, _) = measure(path), measure(path)
        rows.append((f"{count:,}", first, round(peak), again))
    report("Preparing data", ("Pairs", "Seconds", "Peak MiB", "Seconds from the cache"), rows)


if __name__ == "__main__":
    main()
