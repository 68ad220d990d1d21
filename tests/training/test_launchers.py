import os
import subprocess
import sys

import pytest

from rwkv_rlhf.distributed.cluster import devices_and_nodes
from rwkv_rlhf.options.run import TrainerOptions
from rwkv_rlhf.training.setup.trainer import build_trainer
from tests.helpers import ROOT, assert_same_weights, flags, run
from tests.ranks import free_port, on_new_ranks


def srun_variables(rank, tasks=2):
    """One task on each node."""
    slurm = {"PROCID": rank, "NODEID": rank, "LOCALID": 0, "JOB_ID": 1, "JOB_NAME": "train"}
    slurm |= {"NTASKS": tasks, "STEP_NUM_TASKS": tasks, "NNODES": tasks, "NTASKS_PER_NODE": 1}
    return {f"SLURM_{name}": f"{value}" for name, value in slurm.items()}


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "in_slurm"), [("auto", True), ("deepspeed_stage_3", False)])
def test_two_nodes_under_torchrun(rm, baseline, strategy, in_slurm):
    """Under SLURM, srun starts one torchrun on each node. Its tasks are here in reverse order."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc_per_node=1"]
    launcher += [
        "--master_addr=127.0.0.1",
        "--local_addr=127.0.0.1",
        f"--master_port={free_port()}",
    ]
    options = flags(rm | {"trainer.strategy": strategy, "data.batch_size": 2})
    nodes = [
        subprocess.Popen(
            [*launcher, f"--node_rank={node}", ROOT / "train_rm.py", *options],
            env=os.environ | (srun_variables(1 - node) if in_slurm else {}),
        )
        for node in range(2)
    ]
    assert [node.wait(300) for node in nodes] == [0, 0]
    assert_same_weights(rm["output_dir"], baseline("rm", rm), atol=1e-5)


def as_a_slurm_task(options):
    rank = os.environ.pop("RANK")
    del os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]
    os.environ.update(srun_variables(rank))
    run("rm", options)


@pytest.mark.slow
def test_two_nodes_with_the_variables_that_srun_sets(rm, baseline):
    on_new_ranks(as_a_slurm_task, rm | {"data.batch_size": 2})
    assert_same_weights(rm["output_dir"], baseline("rm", rm), atol=1e-5)


def test_options_that_disagree_with_the_launcher(monkeypatch):
    for name, value in {
        "TORCHELASTIC_RUN_ID": "x",
        "WORLD_SIZE": "8",
        "LOCAL_WORLD_SIZE": "4",
    }.items():
        monkeypatch.setenv(name, value)
    assert devices_and_nodes(TrainerOptions()) == (4, 2)
    with pytest.raises(ValueError, match=r"4 process.* 2 node"):
        devices_and_nodes(TrainerOptions(devices=8))


@pytest.mark.slow
def test_torchrun_starts_two_ranks_within_one_slurm_task(rm, baseline):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
    launcher += [
        "--master_addr=127.0.0.1",
        "--local_addr=127.0.0.1",
        f"--master_port={free_port()}",
    ]
    command = [
        *launcher,
        ROOT / "train_rm.py",
        *flags(rm | {"data.batch_size": 2, "trainer.devices": 1}),
    ]
    done = subprocess.run(
        command, env=os.environ | srun_variables(0, 1), capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0 and done.stderr.count("on 2 cpu device(s)") == 1, done.stderr
    assert_same_weights(rm["output_dir"], baseline("rm", rm), atol=1e-5)


def test_in_a_slurm_job_of_one_task_we_start_the_ranks(monkeypatch):
    for name, value in srun_variables(0, 1).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "train.py", raising=False)
    trainer = build_trainer(
        TrainerOptions(accelerator="cpu", devices=2, precision=32), False, None
    ).trainer
    assert trainer.world_size == 2
    assert not trainer.strategy.cluster_environment.creates_processes_externally
