"""Each method on a real GPU, with the defaults that it gets there."""

import pytest
import yaml

from tests.helpers import metrics, run, saved, tiny_rwkv

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("method", ["sft", "rm", "dpo", "ppo", "grpo"], indirect=True)
def test_a_method_trains_with_the_gpu_defaults(method, tmp_path, baseline, capsys):
    command, options = method
    options |= {"model.base": saved(tiny_rwkv(width=128, head_size=64), tmp_path / "wide.pth")}
    options |= {"trainer.max_steps": 2, "optim.lr": 1e-4}
    compiling = {} if command == "sft" else {"model.compile": False}  # it takes a minute
    run(command, options | compiling | {"trainer.accelerator": "cuda", "trainer.devices": 1})
    assert "torch.compile failed" not in capsys.readouterr().err
    config = yaml.safe_load((options["output_dir"] / "config.yaml").read_text())
    assert config["data"]["max_tokens"] > 0 and config["model"]["compile"] == (command == "sft")
    assert metrics(options["output_dir"], "train/skipped") == [0, 0]
    if command in ("sft", "rm", "dpo"):  # the others sample, which rounding sends elsewhere
        for name in ("train/loss", "train/grad_norm"):
            on_cpu = metrics(baseline(command, options), name)
            assert metrics(options["output_dir"], name) == pytest.approx(on_cpu, rel=0.1)
