import os
import resource
import signal
import subprocess
import sys
import time

import psutil
import pytest

from benchmarks import kills
from rwkv_rlhf.methods.sft.module import SFTModule
from rwkv_rlhf.training.module import TrainingModule
from tests.helpers import ROOT, assert_same_weights, flags, noised, run, saved, tiny_rwkv
from tests.ranks import on_new_ranks, on_ranks


def steps_kept(folder):
    return sorted(int(x.name[5:]) for x in (folder / "checkpoints").iterdir())


def with_a_full_disk(options, rank):
    """From step 3 on, the system refuses this rank any file of more than 20 kB."""
    update = TrainingModule.update_weights

    def fill(module, closures):
        if module.completed_steps == 3 and module.global_rank == rank:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        update(module, closures)

    TrainingModule.update_weights = fill
    sys.stderr = open(options["model.base"].with_name(f"said-{os.environ['RANK']}"), "w")  # noqa: PTH123, SIM115
    with pytest.raises(SystemExit):
        run("sft", options)


@pytest.mark.parametrize(("strategy", "rank"), [("ddp", 0), ("fsdp", 1)])
def test_a_full_disk_loses_no_checkpoint(sft, two_ranks, tmp_path, strategy, rank):
    sft |= two_ranks(strategy) | {"checkpoint.every": 2, "checkpoint.keep": 1}
    on_new_ranks(with_a_full_disk, sft, rank)
    said = (tmp_path / "said-0").read_text()
    assert "File too large" in said and "step-000002" in said
    assert steps_kept(sft["output_dir"]) == [2]
    on_ranks(run, "sft", sft | {"resume": "auto"})
    on_ranks(run, "sft", sft | {"output_dir": tmp_path / "unbroken"})
    assert_same_weights(sft["output_dir"], tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "number"),
    [(0, signal.SIGKILL), (1, signal.SIGKILL), (0, signal.SIGTERM), (1, signal.SIGTERM)],
)
def test_when_one_rank_ends_all_do(rm, two_ranks, rank, number):
    rm |= two_ranks("deepspeed_stage_2") | {
        "trainer.max_steps": 10**6,
        "checkpoint.keep_best": False,
    }
    first = psutil.Popen(
        [sys.executable, ROOT / "train_rm.py", *flags(rm)], stderr=subprocess.DEVNULL
    )
    while not (rm["output_dir"] / "metrics.csv").exists() and first.poll() is None:
        time.sleep(0.05)
    ranks = [first, *first.children(recursive=True)]
    try:
        ranks[rank].send_signal(number)
        _, alive = psutil.wait_procs(ranks, timeout=30)
        assert len(ranks) == 2 and not [x for x in alive if x.status() != psutil.STATUS_ZOMBIE]
    finally:
        for process in filter(psutil.Process.is_running, ranks):
            process.kill()
    if number == signal.SIGTERM:
        assert len(steps_kept(rm["output_dir"])) == 1 and first.returncode == 128 + number


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "count"), [("auto", 3), ("deepspeed_stage_2", 2)])
def test_killed_at_random_moments(tmp_path, strategy, count):
    assert all(trial.equal for trial in kills.trials(tmp_path, strategy, count, iterations=8))


def test_the_best_checkpoint_outlives_pruning_and_a_resume(sft, monkeypatch, capsys):
    losses = {2: 3.0, 4: 1.0, 6: 2.0, 8: 1.5, 10: 4.0}
    monkeypatch.setattr(
        SFTModule,
        "compute_val_metrics",
        lambda module: {"val/loss": losses[module.completed_steps]},
    )
    sft |= {"trainer.val_check_interval": 2, "checkpoint.every": 3, "checkpoint.keep": 1}
    run("sft", sft | {"trainer.max_steps": 6})
    run("sft", sft | {"trainer.max_steps": 10, "resume": "auto"})
    assert steps_kept(sft["output_dir"]) == [4, 10]
    assert "best at" in capsys.readouterr().err


def test_a_changed_base_is_named(sft, error_of):
    run("sft", sft)
    saved(noised(tiny_rwkv()), sft["model.base"])
    assert "the starting weights: was" in error_of("sft", *flags(sft | {"resume": "auto"}))
