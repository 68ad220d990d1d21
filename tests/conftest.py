import gc
import os
from pathlib import Path
from unittest import mock

if not Path("/dev/nvidiactl").exists():  # Triton reads it as it is imported
    os.environ["TRITON_INTERPRET"] = "1"

if "PYTEST_XDIST_WORKER" in os.environ:  # a thread that spins would take another worker's core
    os.environ["OMP_WAIT_POLICY"] = "passive"

import pytest
import torch

from rwkv_rlhf.cli import main
from rwkv_rlhf.runs import plots

pytest_plugins = ["tests.run_options"]

os.environ.update(
    MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1", DS_ACCELERATOR="cpu"
)


def pytest_configure(config):
    # In pyproject.toml, this would import Lightning, and so Triton, before the lines above.
    advice = "ignore::lightning_fabric.utilities.warnings.PossibleUserWarning"
    config.addinivalue_line("filterwarnings", advice)
    if hasattr(config, "workerinput"):  # pytest-xdist's workers have filled the cores already
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would scan all that has been imported
    gc.set_threshold(50_000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Starting two ranks takes seconds, so `make test` keeps only a few such cases."""
    for item in items:
        if "two_ranks" in item.fixturenames and not item.get_closest_marker("quick"):
            item.add_marker(pytest.mark.slow)
        if "[interpreted" in item.name and "forking" not in item.name:  # as is Triton's interpreter
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        if item.config.option.markexpr == "gpu":
            pytest.fail("The GPU tests were asked for, and torch sees no GPU.")
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def environment_restored():
    """Lightning leaves variables such as MASTER_PORT, which a later test's child would inherit."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def plots_only_where_asked(request, monkeypatch):
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr(plots, "plot_curves", lambda *_: None)


@pytest.fixture(scope="session")
def fixtures():
    """The folder of real checkpoints and data. Once it is named, a missing file is a failure."""
    if not os.environ.get("RWKV_RLHF_FIXTURES"):
        pytest.skip("RWKV_RLHF_FIXTURES does not name the folder of real checkpoints and data")
    return Path(os.environ["RWKV_RLHF_FIXTURES"]).resolve()


@pytest.fixture
def error_of(capsys):
    """Runs a command that must fail as a user's mistake does, and returns its message."""

    def fail(*arguments, code=2):
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        message = capsys.readouterr().err
        assert exit.value.code == code, message
        assert message.count("Error: ") >= 1 and "Traceback" not in message
        return message[message.index("Error: ") :]

    return fail
