"""Works out the number of processes in a run, and makes sure that none outlives rank 0."""

import os
import sys
import threading
import time

from lightning_fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from lightning_fabric.plugins.environments.slurm import SLURMEnvironment
from lightning_fabric.plugins.environments.torchelastic import TorchElasticEnvironment

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.run import TrainerOptions

_PARENT = "RWKV_RLHF_FIRST_RANK"


def choose_cluster_environment() -> ClusterEnvironment | None:
    """Returns the Lightning cluster environment for the launcher in use, or None for the default.

    Left to itself inside a SLURM job, Lightning would always choose SLURM's, even without srun.
    """
    if _started_by_torchrun():
        return TorchElasticEnvironment()
    if _started_by_srun():
        return SLURMEnvironment(auto_requeue=False)  # it would look for checkpoints of its own
    return LightningEnvironment() if "SLURM_NTASKS" in os.environ else None


def devices_and_nodes(options: TrainerOptions) -> tuple[int | list[int] | str, int]:
    """Returns the devices on each node and the number of nodes, for Lightning's Trainer.

    Under torchrun or srun the launcher decides both, and options that disagree raise UserError.
    """
    variables = os.environ
    if _started_by_torchrun():
        ranks, per_node = int(variables["WORLD_SIZE"]), int(variables["LOCAL_WORLD_SIZE"])
    elif _started_by_srun():
        ranks = int(variables["SLURM_STEP_NUM_TASKS"])
        per_node = ranks // int(variables["SLURM_NNODES"])
    else:
        return options.devices, options.num_nodes or 1
    devices = per_node if options.devices in ("auto", 1) else options.devices  # 1 for each process
    count, nodes = len(devices) if isinstance(devices, list) else devices, ranks // per_node
    if count != per_node or options.num_nodes not in (None, nodes):
        raise UserError(
            f"The launcher started {per_node} process(es) on each of {nodes} node(s). "
            "Leave trainer.devices and trainer.num_nodes unset, or make them agree."
        )
    return devices, nodes


def exit_with_rank_zero(nodes: int) -> None:
    """Makes the worker processes that Lightning launches exit when their parent, rank 0, dies.

    Lightning itself only handles the reverse, ending the run when a worker dies. On a single Linux
    node this also makes gloo default to the loopback interface.
    """
    if nodes == 1 and sys.platform == "linux" and "WORLD_SIZE" not in os.environ:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if os.environ.get("LOCAL_RANK", "0") == "0":
        os.environ[_PARENT] = str(os.getpid())
    elif os.environ.get(_PARENT) == str(parent := os.getppid()):
        threading.Thread(target=_follow, args=[parent], daemon=True).start()


def _started_by_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _started_by_srun() -> bool:
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1


def _follow(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
