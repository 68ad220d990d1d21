"""What can be shown of the Triton kernels without a GPU. `test_ops.py` runs them, too."""

from unittest import mock

import pytest
import torch
from pytorch_lightning.strategies import SingleDeviceStrategy

from rwkv_rlhf import kernels
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.kernels import check, recurrences, registry
from rwkv_rlhf.kernels.cpu import Cpu
from rwkv_rlhf.packing import pack_rows
from tests.helpers import demo_rows, flags, metrics, run, saved, tiny_rwkv, write_rows
from tests.kernels.conftest import EMULATED, INTERPRETED
from tests.kernels.interpreted import Interpreted
from tests.kernels.test_ops import assert_near, values_and_gradients
from tests.simulated_device import DEVICE, SimulatedDevice

CPU = torch.device("cpu")


@pytest.mark.parametrize("precomputes", [False, True])
def test_one_key_that_is_erased_again_and_again_stays_within_the_tolerance(
    interpreter, monkeypatch, precomputes
):
    """The worst case for inverting a chunk's triangle, and that of a run of one token."""
    monkeypatch.setitem(registry.BACKENDS, "interpreted", Interpreted(precomputes))
    r, w, k, v, a, _, state = check.random_inputs(7, 32, 1, 1, 64)
    a = a[:1].expand_as(a)
    inputs = [*(x.bfloat16() for x in (r, 0 * w - 0.001, k, v, a, -a)), state]
    segments = pack_rows(torch.zeros(1, 32)).segments
    found = values_and_gradients(kernels.wkv7, inputs, segments, backend="interpreted")
    assert_near(
        found, values_and_gradients(recurrences.wkv7, [x.double() for x in inputs], segments), 4e-2
    )


@pytest.mark.slow
def test_a_tiny_model_learns_as_well_with_its_rounding(
    interpreter, sft, candidates, tmp_path, capsys
):
    data = write_rows(tmp_path / "few.jsonl", demo_rows("replies", 2))
    sft |= {"model.base": saved(tiny_rwkv(head_size=16), tmp_path / "base.pth"), "optim.lr": 0.02}
    sft |= {"data.train": data, "data.val": None, "data.val_fraction": 0, "data.max_length": 32}
    sft |= {"trainer.precision": "bf16-mixed", "trainer.max_steps": 15}
    run("sft", sft | {"output_dir": tmp_path / "scalar"})
    candidates(triton=INTERPRETED)
    run("sft", sft)
    assert "with the Triton kernel" in capsys.readouterr().err
    expected, found = (
        metrics(folder, "train/loss") for folder in (tmp_path / "scalar", sft["output_dir"])
    )
    assert found == pytest.approx(expected, rel=0.03) and found[-1] < 0.5 * found[0]


def test_a_backend_that_fails_disables_only_itself(interpreter, candidates):
    class Wrong(Interpreted):
        def forward(self, call):
            return super().forward(call._replace(state=0 * call.state))

    candidates(triton=Wrong(), cuda=EMULATED)
    with pytest.warns(UserWarning, match="Triton kernel failed its check.*Using the CUDA kernel"):
        assert kernels.choose_backend(7, 16, torch.float32, CPU) is EMULATED
    candidates(triton=INTERPRETED, cuda=EMULATED)
    chosen = [
        kernels.choose_backend(version, size, torch.float32, CPU)
        for version, size in ((7, 16), (7, 8), (6, 8))
    ]
    assert chosen == [INTERPRETED, EMULATED, EMULATED]


@pytest.mark.slow
@pytest.mark.parametrize("broken", [False, True])
def test_the_check_at_first_use_covers_both_tilings(interpreter, broken):
    class WrongInOneTiling(Interpreted):
        def forward(self, call):
            y, final = super().forward(call)
            return (2 * y if self.precomputes is broken else y), final

    with pytest.raises(check.MismatchError, match="differs from the reference"):
        check.check(WrongInOneTiling(not broken), 7, 16, torch.float32, CPU)


def test_an_option_forces_a_backend(sft, capsys, error_of):
    assert "cannot run WKV-7 with heads of 8 on cpu" in error_of(
        "sft", *flags(sft | {"model.kernel": "triton"})
    )
    run("sft", sft | {"model.kernel": "chunked", "trainer.max_steps": 1})
    assert "with the PyTorch fallback" in capsys.readouterr().err
    assert kernels.choose_backend(7, 8, torch.float32, CPU) is registry.BACKENDS["cpu"]


@pytest.mark.parametrize("name", ["triton", "cuda"])
def test_a_gpus_backend_is_not_forced_on_the_check_of_the_saved_model(
    sft, candidates, capsys, name
):
    class OnTheDeviceOnly(Cpu):
        description = "the device's kernel"

        def supports(self, version, size, device):
            return device == DEVICE

    candidates(cpu=Cpu(), **{name: OnTheDeviceOnly()})  # so `auto` would not choose it
    with mock.patch.object(SingleDeviceStrategy, "root_device", DEVICE), SimulatedDevice():
        run("sft", sft | {"model.kernel": name, "trainer.max_steps": 1})
    assert "with the device's kernel" in capsys.readouterr().err
    assert (sft["output_dir"] / "final").is_dir()


def test_a_named_backend_holds_on_every_gpu_of_the_run():
    with kernels.force_backend("cpu", torch.device("cuda", 0)):
        for index in (0, 1):
            with pytest.raises(UserError, match=f"cannot run WKV-7 .* on cuda:{index}"):
                kernels.choose_backend(7, 64, torch.float32, torch.device("cuda", index))


def test_bf16_reaches_every_layers_kernel_as_bf16(candidates):
    class Watching(type(registry.BACKENDS["cpu"])):
        def forward(self, call):
            dtypes.append(call.values.dtype)
            return super().forward(call)

    dtypes = []
    candidates(cpu=Watching())
    with torch.autocast("cpu", torch.bfloat16):
        tiny_rwkv(layers=3)(torch.randint(256, (1, 5)))
    assert set(dtypes) == {torch.bfloat16}
