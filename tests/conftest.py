import os
from pathlib import Path

import pytest
import torch

os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def fixtures():
    """The folder of real checkpoints and data. Once it is named, a missing file is a failure."""
    if not os.environ.get("RWKV_RLHF_FIXTURES"):
        pytest.skip("RWKV_RLHF_FIXTURES does not name the folder of real checkpoints and data")
    return Path(os.environ["RWKV_RLHF_FIXTURES"]).resolve()
