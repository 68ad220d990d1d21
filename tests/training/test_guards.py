from unittest import mock

import pytest
import torch

from rwkv_rlhf import RWKV
from rwkv_rlhf.training.module import TrainingModule
from tests.helpers import (
    assert_same_weights,
    final_weights,
    flags,
    metrics,
    run,
    summary,
    trained,
)
from tests.ranks import on_ranks

COMMANDS = ["rm", "sft", "ppo", "dpo", "grpo"]


def spoiling(steps, how, rank=0):
    """`update_weights`, with a loss or only a gradient that is not finite on one rank."""
    update = TrainingModule.update_weights

    def spoiled(module, closures, *arguments):
        def spoil(loss):
            return loss + torch.inf if how == "loss" else loss + (0 * loss).abs().sqrt()

        if module.completed_steps in steps and module.global_rank == rank:
            closures = [lambda run=run: spoil(run()) for run in closures]
        update(module, closures, *arguments)

    return spoiled


def run_spoiled(command, options, *fault):
    with mock.patch.object(TrainingModule, "update_weights", spoiling(*fault)):
        try:
            run(command, options)
        except SystemExit as exit:
            return exit.code


@pytest.mark.parametrize("how", ["loss", "gradient"])
@pytest.mark.parametrize("command", COMMANDS)
def test_a_bad_step_is_skipped_and_counted(request, monkeypatch, baseline, command, how):
    options = request.getfixturevalue(command) | {"optim.schedule": "constant", "optim.warmup": 0}
    shorter = baseline(command, options | {"trainer.max_steps": 2})
    monkeypatch.setattr(TrainingModule, "update_weights", spoiling([2], how))
    run(command, options | {"trainer.max_steps": 3})
    assert_same_weights(options["output_dir"], shorter)
    assert summary(options["output_dir"])["train/skipped"] == (
        4 if command in ("ppo", "grpo") else 1
    )


@pytest.mark.parametrize("strategy", ["ddp", "deepspeed_stage_2", "json", "fsdp"])
def test_one_ranks_bad_step_is_skipped_by_all(sft, tmp_path, monkeypatch, two_ranks, strategy):
    assert on_ranks(run_spoiled, "sft", sft | two_ranks(strategy), [1, 3], "loss", 1) == [
        None,
        None,
    ]
    monkeypatch.setattr(TrainingModule, "update_weights", spoiling([1, 3], "loss"))
    run("sft", sft | {"output_dir": tmp_path / "alone"})
    assert_same_weights(sft["output_dir"], tmp_path / "alone", atol=1e-5)
    assert summary(sft["output_dir"])["train/skipped"] == 2


@pytest.mark.parametrize("command", COMMANDS)
def test_several_in_a_row_stop_the_run_and_leave_the_last_good_weights(
    request, monkeypatch, baseline, error_of, command
):
    options = request.getfixturevalue(command) | {"optim.schedule": "constant", "optim.warmup": 0}
    shorter = baseline(command, options | {"trainer.max_steps": 2})
    monkeypatch.setattr(TrainingModule, "update_weights", spoiling(range(2, 99), "gradient"))
    message, folder = error_of(command, *flags(options), code=1), options["output_dir"]
    assert "5 updates in a row" in message and f"{folder}/last_good" in message
    assert not (folder / "final").exists()
    (folder / "last_good").rename(folder / "final")
    assert_same_weights(folder, shorter)


@pytest.mark.parametrize("ends_there", [False, True])
@pytest.mark.slow
def test_kl_past_the_limit_leaves_the_last_policy_within_it(ppo, tmp_path, error_of, ends_there):
    ppo |= {
        "optim.schedule": "constant",
        "optim.warmup": 0,
        "optim.lr": 0.01,
        "trainer.max_steps": 9,
    }
    run("ppo", ppo | {"output_dir": tmp_path / "free"})
    kl = metrics(tmp_path / "free", "train/kl")  # at index n, after n iterations
    limit = max(kl[:3]) + 1e-3
    past = next(n for n, value in enumerate(kl) if value > limit)
    run("ppo", ppo | {"trainer.max_steps": past - 1, "output_dir": tmp_path / "within"})

    ppo |= {"ppo.max_kl": limit, "trainer.max_steps": past if ends_there else 9}
    assert f"is {kl[past]:.3g} nats" in error_of("ppo", *flags(ppo), code=1)
    assert not (ppo["output_dir"] / "final").exists()
    kept = RWKV.from_pretrained(ppo["output_dir"] / "last_good").state_dict()
    torch.testing.assert_close(kept, final_weights(tmp_path / "within"), atol=0, rtol=0)


@pytest.mark.parametrize("strategy", ["ddp", "deepspeed_stage_3"])
def test_a_reward_that_fails_on_one_rank_stops_all_and_saves(ppo, tmp_path, strategy):
    code = "import os\ndef f(prompts): return [1 / (1 - int(os.environ['RANK']))] * len(prompts)"
    (tmp_path / "one.py").write_text(code)
    ppo |= {"reward.function": f"{tmp_path}/one.py:f", "trainer.strategy": strategy}
    assert on_ranks(run_spoiled, "ppo", ppo | {"trainer.devices": 2}, [], "loss") == [1, 1]
    assert (ppo["output_dir"] / "checkpoints/step-000000").is_dir()


def test_ruined_weights_never_replace_a_sound_checkpoint(sft, monkeypatch, error_of):
    update = TrainingModule.update_weights

    def ruin(module, closures):
        update(module, closures)
        module.model.ln_out.bias.data *= torch.nan if module.completed_steps == 2 else 1

    monkeypatch.setattr(TrainingModule, "update_weights", ruin)
    message = error_of("sft", *flags(sft | {"checkpoint.every": 1, "checkpoint.keep": 1}), code=1)
    assert "not finite" in message and "step-000002" in message


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-mixed"])
@pytest.mark.parametrize("command", COMMANDS)
def test_half_precision_trains(request, command, precision):
    options = request.getfixturevalue(command)
    module = trained(command, options | {"trainer.precision": precision})
    base = RWKV.from_pretrained(options["model.base"]).blocks[0].ffn.key.weight
    now = RWKV.from_pretrained(options["output_dir"] / "final").blocks[0].ffn.key.weight
    assert (now - base).abs().mean() > 0.0005 and (
        precision == "16-mixed" or not module.skipped_updates
    )
