"""What can be shown of the CUDA kernels without a GPU. `test_ops.py` runs them, too."""

import os
import re
import shutil
import subprocess
import warnings
from itertools import product
from pathlib import Path

import pytest
import torch

from rwkv_rlhf import kernels
from rwkv_rlhf.kernels import build, check
from rwkv_rlhf.kernels.backend import Call
from rwkv_rlhf.packing import pack_rows
from rwkv_rlhf.support import bundled
from tests.helpers import all_pairs, tiny_reward_model
from tests.kernels.conftest import EMULATED
from tests.kernels.emulated import HOST, Emulated

SOURCES = bundled.folder("cuda")
VERSIONS = [4, 6, 7]
FILES = {4: "vector.cu", 6: "matrix.cu", 7: "matrix.cu"}
BARRIER = "__syncthreads();"


@pytest.fixture
def nvcc():
    if not shutil.which(build.cuda_compiler(8, 0).command[0]):
        assert not os.environ.get("RWKV_RLHF_REQUIRE_NVCC"), "nvcc is missing"
        pytest.skip("needs nvcc")


def changed(folder, name, change):
    shutil.copytree(SOURCES, folder)
    text = (folder / name).read_text()
    assert change(text) != text
    (folder / name).write_text(change(text))
    return folder


def reward_step(model):
    tokens = torch.randint(256, (2, 3, 21), generator=torch.Generator().manual_seed(0))
    tokens[1, :, :17] = tokens[0, :, :17]
    model.zero_grad()
    loss = model.training_step((*tokens, None, None))
    loss.backward()
    return [
        loss.cpu(),
        *(x.grad.to("cpu", copy=True) for x in model.parameters() if x.requires_grad),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "scalar", "capability"),
    all_pairs(product(VERSIONS, ["float", "__nv_bfloat16", "__half"], [(8, 0), (9, 0), (12, 0)])),
)
def test_nvcc_keeps_the_state_in_registers(nvcc, tmp_path, version, scalar, capability):
    flags = ["-DHEAD_SIZE=64", f"-DSCALAR={scalar}", "-Xptxas=-v", "-cubin", "-o", tmp_path / "out"]
    command = [
        *build.cuda_compiler(*capability).command,
        *flags,
        SOURCES / FILES[version],
        f"-DVERSION={version}",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
    kernels = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+)", done.stderr)
    assert len(kernels) >= 3 and set(kernels) == {("0", "0", "0")}, done.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_the_real_library_loads_and_reports_that_it_cannot_launch(nvcc):
    class WithoutGpu(Emulated):
        def compiler(self, device):
            return build.cuda_compiler(9, 0)

    with pytest.raises(
        build.BuildError, match=r"newer than the GPU's driver|failed to launch: .*device"
    ):
        check.check(WithoutGpu(), 7, 8, torch.float32, torch.device("cpu"))


@pytest.mark.parametrize("version", VERSIONS)
def test_a_whole_reward_step(candidates, version):
    model = tiny_reward_model(version)
    expected = reward_step(model)
    candidates(cuda=EMULATED)
    torch.testing.assert_close(reward_step(model), expected, atol=1e-5, rtol=1e-4)
    assert kernels.choose_backend(version, 16, torch.float32, torch.device("cpu")) is EMULATED


@pytest.mark.gpu
@pytest.mark.parametrize("version", VERSIONS)
def test_a_whole_reward_step_on_a_gpu_and_on_a_side_stream(version):
    model = tiny_reward_model(version)
    expected = reward_step(model)
    with warnings.catch_warnings(), torch.cuda.stream(torch.cuda.Stream()):
        warnings.filterwarnings("error", ".*which is slower")
        torch.testing.assert_close(reward_step(model.cuda()), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("s.dot(token.r)", "s.dot(token.k)"), ("? 0 : d_w", "? 0 : NAN")],
)
def test_a_wrong_kernel_is_reported_and_never_used(candidates, tmp_path, right, wrong):
    model, broken = tiny_reward_model(), Emulated()
    expected = reward_step(model)
    broken.sources = changed(tmp_path / "cuda", "matrix.cu", lambda x: x.replace(right, wrong))
    candidates(cuda=broken)
    with pytest.warns(UserWarning, match="differs from the reference") as warned:
        torch.testing.assert_close(reward_step(model), expected, atol=1e-5, rtol=1e-4)
    assert len(warned) == 1


def test_without_nvcc_one_warning_says_how_to_get_the_kernel(candidates):
    class WithoutNvcc(Emulated):
        def compiler(self, device):
            return build.Compiler(("absent/nvcc",))

    candidates(cuda=WithoutNvcc())
    with pytest.warns(UserWarning, match=r"absent/nvcc is missing.*rwkv_rlhf\[cuda\]") as warned:
        reward_step(tiny_reward_model())
    assert len(warned) == 1


@pytest.mark.slow
def test_offsets_pass_2_to_the_32(tmp_path):
    """The arrays are sparse files, of which only the last tokens are touched."""
    skipped, batch = 2**32 // 8, pack_rows(torch.zeros(1, 5).long())
    *inputs, state = check.random_inputs(7, 5, 1, 1, 8)

    def far(name):
        with (tmp_path / name).open("wb") as file:
            file.truncate(4 * 8 * (skipped + 5))
        return torch.from_file(str(tmp_path / name), True, 8 * (skipped + 5)).view(-1, 1, 8)

    y, *moved = (far(str(number)) for number in range(7))
    for target, x in zip(moved, inputs, strict=True):
        target[skipped:] = x
    call = Call(
        7,
        moved,
        state,
        batch.segments._replace(table=batch.segments.table + torch.tensor([skipped, 0, 0])),
    )
    EMULATED._run("forward", call, y, call.empty_states())
    torch.testing.assert_close(y[skipped:], kernels.wkv7(*inputs, state, batch.segments)[0])


def sanitized(sanitizer, source, folder, *arguments, version=7):
    flags = [f"-fsanitize={sanitizer}", "-O1", "-g", "-DHEAD_SIZE=6", "-DSCALAR=__nv_bfloat16"]
    flags += [f'-DSOURCE="{source}"', f"-DVERSION={version}"]
    driver = Path(__file__).with_name("driver.cpp")
    subprocess.run([*HOST, *flags, driver, "-o", folder / "driver"], check=True)
    # ThreadSanitizer needs its address ranges free, which randomised addresses can take.
    fixed = ["setarch", "-R"] if not subprocess.run(["setarch", "-R", "true"]).returncode else []
    return subprocess.run([*fixed, folder / "driver", *arguments], capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
@pytest.mark.parametrize("version", VERSIONS)
def test_clean_under_the_sanitizers(tmp_path, version, sanitizer):
    done = sanitized(sanitizer, SOURCES / FILES[version], tmp_path, version=version)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize("index", range((SOURCES / "matrix.cu").read_text().count(BARRIER)))
def test_control_each_removed_barrier_is_caught(tmp_path, index):
    def remove(text):
        parts = text.split(BARRIER)
        return BARRIER.join(parts[: index + 1]) + BARRIER.join(parts[index + 1 :])

    source = changed(tmp_path / "cuda", "matrix.cu", remove) / "matrix.cu"
    assert "ThreadSanitizer: data race" in sanitized("thread", source, tmp_path).stderr


@pytest.mark.slow
def test_control_an_overflow_is_caught(tmp_path):
    done = sanitized("address", SOURCES / "matrix.cu", tmp_path, "short")
    assert "heap-buffer-overflow" in done.stderr
