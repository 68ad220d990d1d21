"""What a command writes can be read by whoever the umask allows, such as a server's account."""

import os
import stat

import pytest

from rwkv_rlhf.cli import main
from rwkv_rlhf.storage.label_database import LabelDatabase
from tests.helpers import run, saved, tiny_rwkv


@pytest.fixture
def umask(request):
    before = os.umask(request.param)
    yield request.param
    os.umask(before)


@pytest.mark.parametrize(
    ("umask", "method", "adapter"),
    [(0o002, "dpo", "lora"), (0o027, "rm", "state"), (0o077, "sft", None)],
    indirect=["umask"],
)
def test_every_file_and_folder_follows_the_umask(umask, request, tmp_path, method, adapter):
    options = request.getfixturevalue("sft" if method == "sft" else "rm")
    run(method, options | {"trainer.max_steps": 1} | ({"adapter.kind": adapter} if adapter else {}))
    source = saved(tiny_rwkv(4), tmp_path / "in.pth")
    main(["export", f"--model={source}", f"--to={tmp_path}/out.pth"])
    main(["export", f"--model={source}", f"--to={tmp_path}/out", "--layout=transformers"])
    LabelDatabase(tmp_path / "labels.db", for_writing=True).close()

    paths = list(tmp_path.rglob("*"))
    assert tmp_path / "run/final/model.safetensors" in paths
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in paths}
    assert modes == {path: (0o777 if path.is_dir() else 0o666) & ~umask for path in paths}
