"""Each method on a real GPU, with the defaults that it gets there."""

import json

import pytest
import torch
import yaml

from rwkv_rlhf.cli import main
from tests.helpers import flags, metrics, run, saved, tiny_rwkv, write_rows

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


@pytest.mark.parametrize("changes", [{}, {"adapter.kind": "lora", "model.quantization": "nf4"}])
def test_a_step_in_chunks_peaks_where_plan_says(common, tmp_path, capsys, changes):
    model = tiny_rwkv(layers=12, width=1024, head_size=64)
    rows = [{"prompt": f"{at}", "completion": "long " * 4000} for at in range(2)]
    options = common | changes | {"model.base": saved(model, tmp_path / "wide.pth")}
    options |= {"data.train": write_rows(tmp_path / "long.jsonl", rows), "data.val_fraction": 0}
    options |= {"data.batch_size": 1, "data.max_tokens": 4096, "optim.lr": 1e-5}
    options |= {"trainer.accelerator": "cuda", "trainer.devices": 1, "model.compile": False}
    options |= {"model.activation_checkpointing": False}
    main(["plan", "sft", *flags(options), "--json"])
    planned = json.loads(capsys.readouterr().out)["total_gib"]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run("sft", options)
    measured = (torch.cuda.max_memory_allocated() - before) / 2**30
    with capsys.disabled():
        print(f"\n{changes or 'In chunks'}: {measured:.2f} GiB measured, {planned:.2f} planned")
    assert metrics(options["output_dir"], "train/skipped") == [0, 0]
    assert planned == pytest.approx(measured, rel=0.15)
