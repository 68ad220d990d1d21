"""How many processes there are, and that none outlives the first."""

import os
import sys
import threading
import time

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.run import TrainerOptions

_PARENT = "RWKV_RLHF_FIRST_RANK"


def devices_and_nodes(options: TrainerOptions) -> tuple[int | list[int] | str, int]:
    """Devices on each node, and nodes. torchrun and SLURM have already decided both."""
    variables = os.environ
    if "TORCHELASTIC_RUN_ID" in variables:
        ranks, per_node = int(variables["WORLD_SIZE"]), int(variables["LOCAL_WORLD_SIZE"])
    elif int(variables.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        ranks = int(variables["SLURM_STEP_NUM_TASKS"])
        per_node = ranks // int(variables["SLURM_NNODES"])
    else:
        return options.devices, options.num_nodes or 1
    devices = per_node if options.devices == "auto" else options.devices
    count, nodes = len(devices) if isinstance(devices, list) else devices, ranks // per_node
    if count != per_node or options.num_nodes not in (None, nodes):
        raise UserError(
            f"The launcher started {per_node} process(es) on each of {nodes} node(s). "
            "Leave trainer.devices and trainer.num_nodes unset, or make them agree."
        )
    return devices, nodes


def exit_with_rank_zero(nodes: int) -> None:
    """Lightning's launcher ends the run when a child dies. This ends the children when it does."""
    if nodes == 1 and sys.platform == "linux" and "WORLD_SIZE" not in os.environ:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if os.environ.get("LOCAL_RANK", "0") == "0":
        os.environ[_PARENT] = str(os.getpid())
    elif os.environ.get(_PARENT) == str(parent := os.getppid()):
        threading.Thread(target=_follow, args=[parent], daemon=True).start()


def _follow(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
