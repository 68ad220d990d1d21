import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.helpers import ROOT, summary


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo_on_the_native_kernel(tmp_path, route):
    source, venv, work = tmp_path / "source", tmp_path / "venv", tmp_path / "work"
    for name in call("git", "ls-files", "-z", cwd=ROOT).rstrip("\0").split("\0"):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    if route == "wheel":
        call(sys.executable, "-m", "build", "--outdir", tmp_path, source)  # by way of the sdist
        (target,) = tmp_path.glob("*.whl")
    else:
        git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com")
        for arguments in (["init"], ["add", "."], ["commit", "-m", "test"]):
            call(*git, *arguments)
        target = f"git+{source.as_uri()}"
    call(sys.executable, "-m", "venv", venv)
    call(venv / "bin/pip", "install", "--no-deps", target)
    shutil.rmtree(source)

    # The dependencies are borrowed. Path files do not nest, so the checkout stays out of sight.
    (packages,) = venv.glob("lib/*/site-packages")
    assert (packages / "rwkv_rlhf/cuda").is_dir() and not (packages / "cuda").exists()
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    work.mkdir()
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    environment["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # the borrowed ninja
    said = call(venv / "bin/rwkv-rlhf", "rm", "--trainer.max_steps=2", cwd=work, env=environment)
    assert "demo" in said and "native CPU kernel" in said
    assert summary(work / "runs/demo/rm")["step"] == 2
