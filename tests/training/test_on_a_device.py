"""Each method on the simulated device: no mixed devices, and no waiting within a micro-batch."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from rwkv_rlhf.kernels.backend import Call
from rwkv_rlhf.kernels.check import random_inputs
from rwkv_rlhf.kernels.chunked import Chunked
from rwkv_rlhf.kernels.triton import Triton
from rwkv_rlhf.packing import pack_segments, span
from tests.helpers import assert_same_weights, run, tiny_transformer, trained
from tests.simulated_device import (
    DEVICE,
    MixedDevicesError,
    SimulatedDevice,
    training_on_simulated_device,
)


@pytest.mark.parametrize("method", ["sft", "rm", "dpo", "ppo", "grpo"], indirect=True)
def test_a_step_mixes_no_devices_and_never_waits_within_a_microbatch(method, baseline):
    command, options = method
    options |= {"trainer.max_steps": 1, "optim.warmup": 0}
    with training_on_simulated_device() as waits:
        module = trained(command, options)
        assert {parameter.device for parameter in module.parameters()} == {DEVICE}
    assert waits and not any(waits), waits
    assert_same_weights(options["output_dir"], baseline(command, options), atol=1e-6)


@pytest.mark.parametrize(
    ("command", "changes"),
    [
        ("rm", {"rm.heads": 2, "rm.length_penalty": 0.1, "trainer.precision": "bf16-mixed"}),
        ("sft", {"adapter.kind": "state"}),
        ("grpo", {"adapter.kind": "lora"}),
    ],
)
def test_nor_do_these_options(request, command, changes):
    with training_on_simulated_device() as waits:
        run(command, request.getfixturevalue(command) | changes | {"trainer.max_steps": 1})
    assert waits and not any(waits), waits


def test_a_transformer_waits_once(grpo, tmp_path):
    tiny_transformer(tmp_path / "hf")
    with training_on_simulated_device() as waits:
        run("grpo", grpo | {"model.base": tmp_path / "hf", "trainer.max_steps": 1})
    assert waits and all(names == ["cpu"] for names in waits), waits


def test_launching_the_triton_kernels_waits_for_nothing():
    """The operator hides its inside from the tests above. Here the launches are left out."""
    backend = Triton()
    vars(backend).update(kernels=mock.MagicMock(), using=nullcontext, multiprocessors=lambda _: 128)
    batch = pack_segments([span([0] * 3, 0)] * 4, [-1, 0, 0, 1])
    inputs = random_inputs(7, 12, 1, 2, 16)
    with SimulatedDevice() as device:
        *inputs, state = (tensor.to(DEVICE, non_blocking=True) for tensor in inputs)
        call = Call(7, inputs, state, batch.segments.to(DEVICE))
        y, final = backend.forward(call)
        backend.backward(call, final, y, final)
        assert backend.kernels.backward.mock_calls and not device.synchronizations
        Chunked().forward(call)  # the control
        assert len(device.synchronizations) > 3


def test_the_simulated_device_notices():
    with SimulatedDevice() as device:
        x = torch.ones(3, device=DEVICE, requires_grad=True)
        for mistake in (
            lambda: x + torch.ones(3),
            lambda: torch.ones(3)[x.long()],
            x.detach().numpy,
        ):
            with pytest.raises(MixedDevicesError):
                mistake()
        x.register_hook(lambda gradient: gradient * gradient[0].item())
        (x * torch.tensor(2.0)).sum().backward()
        x.tolist(), x[x > 0], x.cpu(), x.new_tensor([1]), torch.ones(3).to(DEVICE)
    expected = ["_local_scalar_dense", "tolist", "__getitem__", "cpu", "new_tensor", "to"]
    assert device.synchronizations == expected
