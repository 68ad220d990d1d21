import os
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rwkv_rlhf.kernels import build, cpu
from tests.helpers import ROOT, tiny_rwkv


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a $cache"))
    path = tmp_path / "answer.cpp"
    path.write_text('extern "C" int answer() { return 42; }')
    return path


def libraries(source):
    return list(source.parent.glob("*/rwkv_rlhf/kernels/*.so"))


def test_is_cached_by_source_and_compiler(source, monkeypatch):
    assert build.load(source, build.cpu_compiler()).answer() == 42
    with monkeypatch.context() as patch:
        patch.delattr(build, "_compile")
        assert build.load(source, build.cpu_compiler()).answer() == 42
    source.write_text('extern "C" int answer() { return VALUE; }')
    for value in (1, 2):
        assert build.load(source, build.cpu_compiler().using(f"-DVALUE={value}")).answer() == value
    assert len(libraries(source)) == 3


def test_builds_at_once_do_not_collide(source):
    with ThreadPoolExecutor(4) as pool:
        loaded = pool.map(lambda _: build.load(source, build.cpu_compiler()), range(4))
        assert [library.answer() for library in loaded] == [42] * 4
    assert len(libraries(source)) == 1


def test_a_killed_build_blocks_nothing(source, tmp_path):
    hang, started = tmp_path / "hang", tmp_path / "started"
    compiler = tmp_path / "compiler"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *-shared*) touch {started}; '
        f'while [ -e {hang} ]; do sleep 0.05; done;; esac\nexec c++ "$@"\n'
    )
    compiler.chmod(0o755)
    hang.touch()
    code = (
        "import runpy, pathlib; b = runpy.run_path('rwkv_rlhf/kernels/build.py'); "
        f"b['load'](pathlib.Path('{source}'), b['Compiler'](['{compiler}']))"
    )
    builder = subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, start_new_session=True)
    while not started.exists() and builder.poll() is None:
        time.sleep(0.02)
    os.killpg(builder.pid, signal.SIGKILL)
    assert builder.wait() == -signal.SIGKILL and not libraries(source)
    hang.unlink()
    assert build.load(source, build.Compiler([str(compiler)])).answer() == 42


def test_a_damaged_library_is_built_again(source):
    name = f"answer-{build._fingerprint(source, build.cpu_compiler())}.so"
    (build._cache() / name).write_bytes(b"")
    assert build.load(source, build.cpu_compiler()).answer() == 42


def test_builds_without_a_cache(source, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(source / "not a folder"))
    assert build.load(source, build.cpu_compiler()).answer() == 42


@pytest.mark.parametrize("compiler", ["/no/such/compiler", "false"])
def test_without_a_compiler_the_fallback_warns_once(monkeypatch, candidates, compiler):
    models, tokens = [tiny_rwkv(4), tiny_rwkv(7)], torch.randint(256, (2, 9))
    native = [model(tokens) for model in models]
    monkeypatch.setenv("CXX", compiler)
    candidates(cpu=cpu.Cpu())
    monkeypatch.setattr(cpu, "library", cpu.library.__wrapped__)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for model, expected in zip(models, native, strict=True):
            model.activation_checkpointing = True
            logits = model(tokens)
            logits.sum().backward()
            torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert sum("install a C++ compiler" in str(warning.message) for warning in caught) == 1
