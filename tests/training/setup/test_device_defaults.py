"""What a run chooses on a GPU. The runs are on the CPU, and only the GPU's model is made up."""

import json
import shutil
from unittest import mock

import pytest
import torch
import yaml
from pytorch_lightning.callbacks import LambdaCallback

from rwkv_rlhf import train
from rwkv_rlhf.cli import commands, main
from rwkv_rlhf.methods.launch import parse_run_options
from rwkv_rlhf.options.run import TrainerOptions
from rwkv_rlhf.training.setup import device_defaults
from tests.helpers import flags, run, tiny_transformer

H100, T4 = (9, 0), (7, 5)


@pytest.fixture
def chosen():
    """The precision, TF32 and compilation that a run stores, once it is seen to have used them."""

    def run_on(capability, options):
        with (
            mock.patch.object(device_defaults, "gpu_capability", return_value=capability),
            mock.patch("rwkv_rlhf.training.fit.BlockCompiler") as compiler,
        ):
            run("sft", {"trainer.max_steps": 1} | options)
        config = yaml.safe_load((options["output_dir"] / "config.yaml").read_text())
        assert compiler.called == config["model"]["compile"]
        return config["trainer"]["precision"], config["trainer"]["tf32"], compiler.called

    return run_on


@pytest.mark.parametrize(
    ("capability", "changes", "expected"),
    [
        (None, {}, ("32-true", False, False)),
        (T4, {}, ("32-true", False, True)),
        (H100, {}, ("bf16-mixed", True, True)),
        (
            H100,
            {"trainer.precision": "32-true", "trainer.tf32": False, "model.compile": False},
            ("32-true", False, False),
        ),
    ],
)
def test_a_new_run_suits_its_device(sft, chosen, capability, changes, expected):
    assert chosen(capability, sft | changes | {"trainer.max_steps": 1}) == expected


def test_a_transformer_is_not_compiled(sft, chosen, tmp_path):
    tiny_transformer(tmp_path / "hf")
    assert not chosen(H100, sft | {"model.base": tmp_path / "hf", "trainer.max_steps": 1})[2]


def test_a_resumed_run_keeps_its_values_even_if_the_command_unsets_them(sft, chosen):
    first = chosen(H100, sft | {"trainer.max_steps": 1})
    unset = dict.fromkeys(["trainer.precision", "trainer.tf32", "model.compile"])
    assert chosen(None, sft | unset | {"resume": "auto", "trainer.max_steps": 2}) == first


def test_a_run_from_before_these_defaults_gets_none_of_them(sft, chosen, tmp_path):
    chosen(None, sft | {"trainer.max_steps": 1})
    alone = shutil.copytree(sft["output_dir"] / "checkpoints/step-000001", tmp_path / "alone")
    sft |= {"resume": alone, "output_dir": tmp_path / "later", "trainer.max_steps": 2}
    assert chosen(H100, sft) == ("32-true", False, False)


@pytest.mark.parametrize(
    ("config", "optimizer", "expected"),
    [
        ({"bf16": {"enabled": "auto"}}, "adamw", "bf16-mixed"),
        ({"fp16": {"enabled": False}}, "adamw", "bf16-mixed"),
        ({"bf16": {"enabled": False}}, "adamw", "32-true"),
        ({"fp16": {"enabled": True}}, "adamw", "16-mixed"),
        ({}, "adalomo", "32-true"),
    ],
)
def test_the_precision_under_deepspeed(tmp_path, config, optimizer, expected):
    (path := tmp_path / "zero.json").write_text(json.dumps(config))
    options = parse_run_options("sft", flags({"trainer.strategy": path, "optim.name": optimizer}))
    with mock.patch.object(device_defaults, "gpu_capability", return_value=H100):
        assert device_defaults.device_defaults(options)["trainer.precision"] == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({}, T4), ({"devices": 1}, H100), ({"devices": [1]}, T4), ({"accelerator": "cpu"}, None)],
)
def test_the_oldest_gpu_in_use_decides(changes, expected):
    gpus = {"is_available": lambda: True, "device_count": lambda: 2}
    with mock.patch.multiple(torch.cuda, get_device_capability=[H100, T4].__getitem__, **gpus):
        assert device_defaults.gpu_capability(TrainerOptions(**changes)) == expected


def test_tf32_is_on_for_the_run_alone(sft):
    matmul, seen = torch.backends.cuda.matmul, []
    spy = LambdaCallback(on_train_start=lambda *_: seen.append(matmul.fp32_precision))
    matmul.allow_tf32 = False  # the `rwkv` package turns it on as it is imported
    before = matmul.fp32_precision
    train("sft", options=sft | {"trainer.tf32": True, "trainer.max_steps": 1}, callbacks=[spy])
    assert seen == ["tf32"] and matmul.fp32_precision == before != "tf32"
    assert not matmul.allow_tf32


def test_a_bare_flag_turns_them_on():
    options = parse_run_options("sft", ["--model.compile", "--trainer.tf32"])
    assert options.model.compile is options.trainer.tf32 is True


@pytest.mark.parametrize("method", ["sft", "rm", "dpo", "ppo", "grpo"])
def test_a_demo_stays_on_the_cpu_unless_it_is_given_a_model(method):
    accelerators = []
    with mock.patch.object(commands, "run_method", lambda _, x: accelerators.append(x.trainer)):
        with mock.patch("rwkv_rlhf.cli.before_and_after.print_before_and_after"):
            main([method])
        assert {each.accelerator for each in accelerators} == {"cpu"}
        main([method, "--model.base=large.pth"])
    assert accelerators[-1].accelerator == "auto"
