"""A GPU runs a model in the precision that it was trained or released in.

The meta device stands in for the GPU, since it is not a CPU. The weights are cast, but not moved.
"""

from dataclasses import fields
from unittest import mock

import pytest
import torch

from rwkv_rlhf import Policy, RewardModel
from rwkv_rlhf.models.device import inference_dtype
from rwkv_rlhf.models.frozen import place_frozen
from rwkv_rlhf.models.parameters import materialize
from rwkv_rlhf.options import commands
from rwkv_rlhf.rewards.model import ModelReward
from tests.helpers import run, saved, tiny_rwkv

CPU, GPU = torch.device("cpu"), torch.device("meta")


@pytest.fixture(autouse=True)
def placed(monkeypatch):
    """The devices that models were sent to."""
    devices = []

    def cast_only(model, device, *dtypes):
        devices.append(device)
        return materialize(model, CPU, *dtypes)

    monkeypatch.setattr("rwkv_rlhf.models.frozen.materialize", cast_only)
    return devices


def dtype_on(device, source, dtype="auto"):
    return Policy.from_pretrained(
        source, device=device, dtype=dtype
    )._engine.model.head.weight.dtype


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_released_model_keeps_its_files_dtype(tmp_path, dtype):
    source = saved(tiny_rwkv().to(dtype), tmp_path / "model.pth")
    assert dtype_on("meta", source) == dtype
    assert dtype_on("cpu", source) == dtype_on("meta", source, "float32") == torch.float32


@pytest.mark.parametrize("adapter", [None, "lora"])
def test_a_trained_model_keeps_its_last_runs_precision_though_its_file_is_fp32(
    sft, tmp_path, adapter
):
    sft |= {"trainer.max_steps": 1, "adapter.kind": adapter}
    run("sft", sft | {"trainer.precision": "bf16-mixed"})
    final = sft["output_dir"] / "final"
    assert dtype_on("meta", final) == torch.bfloat16
    assert dtype_on("cpu", final) == torch.float32
    run("sft", sft | {"model.base": final, "output_dir": tmp_path / "again"})
    assert dtype_on("meta", tmp_path / "again/final") == torch.float32


def test_a_reward_models_head_stays_in_fp32_and_offloading_keeps_the_gpus_dtype(rm, placed):
    run("rm", rm | {"trainer.max_steps": 1, "trainer.precision": "bf16-mixed"})
    model = place_frozen(RewardModel.load_mmap(final := rm["output_dir"] / "final"), GPU)
    assert model.rwkv.emb.weight.dtype == torch.bfloat16
    assert model.pred_reward.weight.dtype == torch.float32
    (reward := ModelReward([str(final)], normalize=False)).to(GPU, "auto", offload=True)
    assert placed == [GPU, CPU] and reward.models[0].rwkv.emb.weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("capability", "dtype"), [((7, 5), torch.float32), ((8, 9), torch.bfloat16)]
)
def test_a_gpu_without_bf16_takes_fp32(capability, dtype):
    with mock.patch.object(torch.cuda, "get_device_capability", return_value=capability):
        assert inference_dtype(tiny_rwkv().bfloat16(), torch.device("cuda"), "auto") == dtype


@pytest.mark.parametrize("name", ["Score", "Eval", "Chat", "Label", "Generate", "Serve"])
def test_every_command_chooses_so_by_default(name):
    options = fields(getattr(commands, f"{name}Options"))
    assert [each.default for each in options if each.name == "dtype"] == ["auto"]
