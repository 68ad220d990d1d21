import json
from datetime import timedelta
from itertools import product
from unittest import mock

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback

from rwkv_rlhf import RWKV, train
from rwkv_rlhf.cli import main
from rwkv_rlhf.distributed.sharding import is_sharded, local_shard
from rwkv_rlhf.options.run import TrainerOptions
from rwkv_rlhf.training import fit
from rwkv_rlhf.training.setup import placement
from rwkv_rlhf.training.setup.trainer import build_trainer
from tests.helpers import (
    all_pairs,
    assert_same_weights,
    demo_rows,
    final_weights,
    flags,
    keep_first_rows,
    run,
    summary,
    tiny_rwkv,
    trained,
    write_rows,
)
from tests.ranks import Ranks, on_ranks

HOUR = timedelta(hours=1)
CAN_OFFLOAD = ["deepspeed_stage_2", "deepspeed_stage_3"]
STRATEGIES = ["ddp", "deepspeed_stage_1", *CAN_OFFLOAD, "json", "fsdp"]
METHODS = ["rm", "sft", "ppo", "dpo", "grpo"]
QUICK = {("sft", "deepspeed_stage_2"), ("rm", "fsdp"), ("ppo", "ddp")}
PAIRWISE = all_pairs(
    (method, strategy, offload, optimizer)
    for method, strategy, optimizer in product(METHODS, STRATEGIES, ["sgd", "adamw"])
    for offload in (["", "_offload"] if strategy in CAN_OFFLOAD else [""])
)
# An offloaded AdamW is DeepSpeed's own CPUAdam, which each stage calls in its own way.
CPU_ADAM = [("rm", strategy, "_offload", "adamw") for strategy in CAN_OFFLOAD]
CASES = [
    pytest.param(
        method,
        strategy + offload,
        optimizer,
        marks=pytest.mark.quick if (method, strategy + offload) in QUICK else (),
    )
    for method, strategy, offload, optimizer in dict.fromkeys(PAIRWISE + CPU_ADAM)
]


@pytest.mark.parametrize(("method", "strategy", "optimizer"), CASES, indirect=["method"])
def test_two_ranks_equal_one_process(method, two_ranks, equal_and_resumable, strategy, optimizer):
    """With accumulation, clipping and decay. The last step and validation leave a rank idle.

    PPO's replies are live and uneven. They follow from the seed, so both runs learn from the same.
    """
    command, options = method
    options |= {
        "optim.name": optimizer,
        "optim.weight_decay": 0.1,
        "trainer.gradient_clip_val": 0.7,
    }
    options |= {"optim.lr": 0.05} if optimizer == "sgd" else {}
    keep_first_rows(options["data.val"], 5)
    accumulating = {
        "data.batch_size": 1,
        "trainer.accumulate_grad_batches": 2,
        "data.max_tokens": 0,
    }
    equal_and_resumable(command, options, two_ranks(strategy) | accumulating, atol=2e-5)


@pytest.mark.parametrize(
    ("method", "strategy", "precision"),
    [
        ("ppo", "ddp", "bf16-mixed"),
        ("ppo", "deepspeed_stage_2", "bf16-mixed"),
        ("rm", "json", "bf16-mixed"),
        ("rm", "fsdp", "bf16-mixed"),
        ("rm", "ddp", "bf16-true"),
        ("ppo", "fsdp", "bf16-true"),
        ("ppo", "ddp", "16-mixed"),
        ("rm", "fsdp", "16-mixed"),
    ],
    indirect=["method"],
)
def test_half_precision_resumes_exactly(method, two_ranks, tmp_path, strategy, precision):
    command, options = method
    options |= two_ranks(strategy) | {"trainer.precision": precision, "checkpoint.every": 2}
    options |= {"checkpoint.keep": 9, "model.activation_checkpointing": True}
    on_ranks(run, command, options)
    start = options["output_dir"] / "checkpoints/step-000002"
    on_ranks(run, command, options | {"resume": start, "output_dir": tmp_path / "resumed"})
    assert_same_weights(tmp_path / "resumed", options["output_dir"])
    before, after = (
        RWKV.from_pretrained(x).emb.weight for x in (start, tmp_path / "resumed/final")
    )
    assert not torch.equal(before, after)


def most_held_whole(options):
    """The most elements that this rank held whole in its own memory, and those at the end."""
    most, materialize = [0], placement.materialize

    def place_and_count(module, setup):
        mapped = {x.data_ptr() for x in module.parameters()}

        def counted(*arguments):
            result = materialize(*arguments)
            held = [x for x in module.parameters() if not (is_sharded(x) or x.data_ptr() in mapped)]
            most.append(sum(x.numel() for x in held))
            return result

        with mock.patch.object(placement, "materialize", counted):
            placement.place_models(module, setup)

    with mock.patch.object(fit, "place_models", place_and_count):
        module = trained("ppo", options)
    return max(most), sum(local_shard(x).numel() for x in module.model.parameters())


@pytest.mark.parametrize("strategy", ["json", "fsdp"])
def test_the_model_is_sharded_as_it_loads(ppo, two_ranks, strategy):
    base = RWKV.from_pretrained(ppo["model.base"])
    block, total = (sum(x.numel() for x in part.parameters()) for part in (base.blocks[1], base))
    (most, first), (_, second) = on_ranks(
        most_held_whole, ppo | two_ranks(strategy) | {"trainer.max_steps": 0}
    )
    assert most == block and first + second == total and first < 0.52 * total


def test_a_mapped_model_takes_no_memory(tmp_path):
    def anonymous():
        with open("/proc/self/status") as status:  # noqa: PTH123
            return next(int(line.split()[1]) for line in status if "RssAnon" in line) * 1024

    model = tiny_rwkv(vocab_size=500_000)
    model.save_pretrained(tmp_path / "folder")
    torch.save(model.bfloat16().state_dict(), tmp_path / "file.pth")
    before = anonymous()
    kept = [RWKV.load_mmap(tmp_path / name) for name in ("folder", "file.pth")]
    assert anonymous() - before < kept[1].emb.weight.nbytes / 2


@pytest.mark.parametrize("strategy", ["json", "fsdp"])
def test_a_sharded_checkpoint_exports_and_says_how_to_go_on(
    sft, two_ranks, tmp_path, error_of, strategy
):
    on_ranks(run, "sft", sft | two_ranks(strategy))
    checkpoint = sft["output_dir"] / "checkpoints/step-000008"
    main(["export", f"--model={checkpoint}", f"--to={tmp_path}/out.pth"])
    exported = RWKV.from_pretrained(tmp_path / "out.pth").state_dict()
    torch.testing.assert_close(exported, final_weights(sft["output_dir"]), atol=0, rtol=0)

    alone = {"resume": "auto", "trainer.strategy": "auto", "trainer.devices": 1}
    message = error_of("sft", *flags(sft | alone))
    assert "on 2 rank(s), is unsharded" in message and f"--model.base {checkpoint}" in message
    run(
        "sft",
        sft | {"model.base": checkpoint, "trainer.max_steps": 0, "output_dir": tmp_path / "on"},
    )
    assert_same_weights(tmp_path / "on", sft["output_dir"])


def test_an_unsharded_checkpoint_resumes_on_another_world_size(sft, two_ranks, tmp_path):
    on_ranks(run, "sft", sft | two_ranks("ddp") | {"checkpoint.every": 4, "checkpoint.keep": 9})
    start = sft["output_dir"] / "checkpoints/step-000004"
    run("sft", sft | {"resume": start, "trainer.devices": 1, "output_dir": tmp_path / "alone"})
    assert_same_weights(tmp_path / "alone", sft["output_dir"], atol=1e-5)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"optimizer": {"type": "Adam"}}, "optim.name decides"),
        ({"gradient_accumulation_steps": 4}, "trainer.accumulate_grad_batches"),
        ({"bf16": {"enabled": True}}, "disagrees with trainer.precision"),
        ({"zero_optimization": {"stage": 9}}, "stage"),
        ({"gradient_clipping": 1}, "no ZeRO stage"),
    ],
)
def test_a_deepspeed_config_is_never_overruled_in_silence(rm, tmp_path, error_of, config, message):
    (tmp_path / "zero.json").write_text(json.dumps(config))
    rm |= {"trainer.strategy": tmp_path / "zero.json", "trainer.precision": "32-true"}
    assert message in error_of("rm", *flags(rm))


def test_sizes_come_first_and_running_out_names_what_helps(sft, tmp_path, capsys, error_of):
    rows = write_rows(tmp_path / "few.jsonl", demo_rows("replies", 2))
    run("sft", sft | {"trainer.max_steps": 0, "data.train": rows})
    count = sum(x.numel() for x in final_weights(sft["output_dir"]).values())
    said = capsys.readouterr().err
    assert f"{count:,} trainable of {count:,}" in said and "Memory for a rank" in said
    assert "val/loss" in summary(sft["output_dir"])

    huge = {"model.base": None, "model.width": 2**40, "overwrite": True}
    assert "activation_checkpointing" in error_of("sft", *flags(sft | huge), code=1)


def hours_that_collectives_wait(options):
    hours = []

    def read(*_):
        for group in torch.distributed.distributed_c10d._world.pg_map:
            hours.append(group._get_backend(torch.device("cpu")).options._timeout / HOUR)

    train("sft", options=options, callbacks=[LambdaCallback(on_train_start=read)])
    return hours


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["auto", "deepspeed_stage_2"])
def test_a_rank_may_keep_the_others_waiting_for_hours(sft, two_ranks, strategy):
    with Ranks() as fresh:
        options = sft | two_ranks(strategy) | {"trainer.max_steps": 1}
        assert [min(x) for x in fresh.call(hours_that_collectives_wait, options)] == [24, 24]


@pytest.mark.parametrize("strategy", ["auto", "fsdp", "deepspeed_stage_2"])
def test_the_long_wait_holds_from_the_moment_that_the_ranks_meet(strategy, monkeypatch):
    monkeypatch.setattr("__main__.__file__", __file__, raising=False)  # ranks need a script
    options = TrainerOptions(accelerator="cpu", devices=2, strategy=strategy, precision="32-true")
    assert build_trainer(options, False, None).trainer.strategy._timeout == 24 * HOUR
