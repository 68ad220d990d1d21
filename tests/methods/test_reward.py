import csv
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from rwkv_rlhf import RewardModel
from rwkv_rlhf.cli import main
from rwkv_rlhf.data.schemas.kinds import PREFERENCE
from rwkv_rlhf.data.schemas.reader import read_records
from tests.helpers import (
    ROOT,
    assert_same_weights,
    demo_rows,
    final_weights,
    flags,
    run,
    saved,
    summary,
    tiny_reward_model,
    tiny_rwkv,
    trained,
    write_rows,
)


def rows(folder):
    with (folder / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.plots
@pytest.mark.parametrize("padding", ["skip", "embed"])
def test_final_scores_as_the_live_model_and_as_the_summary_says(rm, capsys, padding):
    live = trained("rm", rm | {"rm.padding": padding, "data.max_length": 128}).model
    folder = rm["output_dir"]
    expected = {"config.yaml", "metrics.csv", "summary.json", "curves.png", "checkpoints", "final"}
    assert {path.name for path in folder.glob("[!.]*")} == expected
    assert "longer response wins" in capsys.readouterr().out

    stored = RewardModel.from_pretrained(folder / "final")
    pairs = [(x["prompt"], [x["chosen"], x["rejected"]]) for x in demo_rows("pairs", 28)[21:]]
    scores = torch.stack([stored.score(*pair) for pair in pairs])
    assert torch.equal(scores, torch.stack([live.score(*pair) for pair in pairs]))
    margin = scores[:, 0] - scores[:, 1]
    longer = [(len(a) > len(b)) + (len(a) == len(b)) / 2 for _, (a, b) in pairs]
    found = summary(folder)
    assert found["val/margin"] == pytest.approx(margin.mean().item(), abs=1e-5)
    assert found["val/accuracy"] == pytest.approx((margin > 0).float().mean().item())
    assert found["val/longer_wins"] == pytest.approx(sum(longer) / 7)
    normal = torch.cat([stored.score(*pair, normalize=True) for pair in pairs])
    assert torch.std_mean(normal, correction=0) == pytest.approx((1, 0), abs=1e-3)
    assert stored.padding_embed.any() == (padding == "embed")


def test_it_learns_from_scratch(tmp_path):
    run(
        "rm",
        {
            "config": "bundled:rm_demo.yaml",
            "trainer.max_steps": 30,
            "model.width": 64,
            "output_dir": tmp_path,
        },
    )
    assert summary(tmp_path)["val/accuracy"] > 0.85


def test_zero_steps_keep_every_weight(rm, tmp_path):
    model = tiny_reward_model(padding="embed", max_length=128)
    model.save_pretrained(tmp_path / "base")
    run(
        "rm", rm | {"model.base": tmp_path / "base", "trainer.max_steps": 0, "data.max_length": 128}
    )
    stored = RewardModel.from_pretrained(rm["output_dir"] / "final")
    assert torch.equal(stored.score("Hi", ["a", "b"]), model.score("Hi", ["a", "b"]))


def test_multipliers_and_the_schedule_reach_the_weights(rm, tmp_path):
    base = tiny_rwkv(4)
    options = {
        "model.base": saved(base, tmp_path / "v4.pth"),
        "optim.eps": 1e-15,
        "optim.warmup": 2,
    }
    run("rm", rm | options | {"trainer.max_steps": 1})
    for name, multiplier in {"time_mix_k": 1, "time_decay": 2, "time_first": 3}.items():
        name = f"blocks.0.att.{name}"
        moved = final_weights(rm["output_dir"])[f"rwkv.{name}"] - base.get_parameter(name)
        assert moved.abs().median().item() == pytest.approx(0.005 * multiplier, rel=1e-3)


@pytest.mark.parametrize("stop", [2, 6, 8])
def test_a_finished_run_can_be_extended_exactly(rm, tmp_path, stop):
    rm |= {"optim.schedule": "constant", "optim.warmup": 2}
    run("rm", rm | {"output_dir": tmp_path / "unbroken"})
    run("rm", rm | {"trainer.max_steps": stop, "resume": "auto"})
    run("rm", rm | {"resume": "auto"})
    assert_same_weights(rm["output_dir"], tmp_path / "unbroken")
    losses = [
        [row["train/loss"] for row in rows(x)] for x in (rm["output_dir"], tmp_path / "unbroken")
    ]
    assert losses[0] == losses[1]


@pytest.mark.slow
def test_ctrl_c_saves_and_the_run_goes_on_exactly(rm, tmp_path):
    rm |= {"trainer.max_steps": 60, "trainer.val_check_interval": 50}
    process = subprocess.Popen(
        [sys.executable, ROOT / "train_rm.py", *flags(rm)], stderr=subprocess.PIPE, text=True
    )
    while not (rm["output_dir"] / "metrics.csv").exists() and process.poll() is None:
        time.sleep(0.01)
    os.kill(process.pid, signal.SIGINT)
    message = process.communicate()[1]
    assert process.returncode == 130 and "--resume auto" in message and "Traceback" not in message
    assert not (rm["output_dir"] / "final").exists()
    run("rm", rm | {"resume": "auto"})
    run("rm", rm | {"output_dir": tmp_path / "unbroken"})
    assert_same_weights(rm["output_dir"], tmp_path / "unbroken")
    assert [int(row["step"]) for row in rows(rm["output_dir"])] == list(range(1, 61))


def test_the_stored_config_runs_again_from_elsewhere(rm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run("rm", rm | {"data.train": "pairs.jsonl", "trainer.logger": "tensorboard"})
    assert list(rm["output_dir"].rglob("events.out.tfevents.*"))
    monkeypatch.chdir(rm["output_dir"])
    main(["rm", "--config", "config.yaml", "--output_dir", str(tmp_path / "again")])
    assert_same_weights(tmp_path / "again", rm["output_dir"])


def test_an_earlier_run_is_never_lost(rm, tmp_path, error_of):
    folder = rm["output_dir"]
    run("rm", rm | {"checkpoint.every": 3, "checkpoint.keep_best": False})
    assert sorted(x.name for x in (folder / "checkpoints").iterdir()) == [
        "step-000006",
        "step-000008",
    ]
    before = contents(folder)
    mistakes = {
        "holds an earlier run": {},
        "another --output_dir": {"resume": folder / "checkpoints/step-000006"},
        "does not exist": {"overwrite": True, "data.train": tmp_path / "absent.jsonl"},
        "would delete": {"overwrite": True, "model.base": folder / "final"},
        "is not a checkpoint": {"resume": folder / "final"},
        "records in a step: was 4, is 5": {"resume": "auto", "data.batch_size": 5},
        "the training data": {"resume": "auto", "data.train": rm["data.val"]},
        "at step 8": {"resume": "auto", "trainer.max_steps": 4},
    }
    for message, change in mistakes.items():
        assert message in error_of("rm", *flags(rm | change))
    assert contents(folder) == before

    run("rm", rm | {"resume": folder / "checkpoints/step-000006", "output_dir": tmp_path / "fork"})
    assert_same_weights(tmp_path / "fork", folder)
    (folder / "notes.txt").touch()
    run("rm", rm | {"overwrite": True, "trainer.max_steps": 1})
    assert len(rows(folder)) == 1 and (folder / "notes.txt").exists()

    (folder / "checkpoints/step-000001/state/rank-0.pt").write_bytes(b"cut")
    assert "damaged" in error_of("rm", *flags(rm | {"resume": "auto"}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.width": 32}, "model.width is 32, but"),
        ({"model.base": None, "model.width": 100}, "multiple of model.head_size"),
        ({"model.base": "absent.pth"}, "absent.pth does not exist"),
        ({"model.tokenizer": "wrld"}, "world, bytes"),
        ({"trainer.strategy": "deepspeed_stage2"}, "Did you mean deepspeed_stage_2"),
        ({"trainer.accelerator": "abacus"}, "trainer.accelerator"),
        ({"trainer.devices": 0}, "trainer.devices"),
        ({"trainer.logger": "diary"}, "tensorboard"),
        ({"output_dir": "/dev/null/run"}, "Cannot write"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(rm, error_of, change, message):
    assert message in error_of("rm", *flags(rm | change))
    assert not rm["output_dir"].exists()


def test_a_final_that_differs_from_the_live_model_is_no_success(rm, monkeypatch, error_of):
    write = RewardModel.write

    def lose_the_head(model, folder, weights, **settings):
        write(model, folder, {**weights, "pred_reward.weight": torch.zeros(1, 16)}, **settings)

    monkeypatch.setattr(RewardModel, "write", lose_the_head)
    assert "does not match" in error_of("rm", *flags(rm), code=1)
    assert not (rm["output_dir"] / "final").exists()


def test_a_prompt_column_of_another_name_does_not_go_unnoticed(rm, tmp_path, capsys):
    data = write_rows(tmp_path / "ask.jsonl", [{"Ask": "q", "chosen": "a", "rejected": "b"}])
    run("rm", rm | {"data.train": data, "trainer.max_steps": 0})
    said = capsys.readouterr().err
    assert "1 with no prompt" in said and "not used: 'Ask'" in said


def test_a_resume_keeps_the_normalisation(rm, tmp_path):
    options = rm | {"trainer.val_check_interval": 2, "checkpoint.every": 1, "checkpoint.keep": 9}
    run("rm", options)
    start = rm["output_dir"] / "checkpoints/step-000002"
    run("rm", options | {"resume": start, "output_dir": tmp_path / "again"})
    later = tmp_path / "again/checkpoints/step-000003/model/model.safetensors"
    assert RewardModel.from_pretrained(later).scale == RewardModel.from_pretrained(start).scale != 1


def test_without_validation_the_statistics_are_the_training_datas(rm, tmp_path, capsys):
    base = tiny_reward_model()
    base.offset, base.scale = 5.0, 7.0
    base.save_pretrained(tmp_path / "base")
    run("rm", rm | {"model.base": tmp_path / "base", "data.val": None, "data.val_fraction": 0})
    stored = RewardModel.from_pretrained(rm["output_dir"] / "final")
    records = read_records(str(rm["data.train"]), PREFERENCE)
    scores = torch.cat(stored.score_records(records, normalize=True))
    assert (scores.mean(), scores.std(correction=0)) == pytest.approx((0, 1), abs=1e-3)
    assert "those of 21 training records" in capsys.readouterr().err


def test_a_stored_model_with_no_statistics_says_so_and_its_advice_works(rm, ppo, tmp_path, capsys):
    (model := tiny_reward_model()).save_pretrained(folder := tmp_path / "bare")
    with pytest.warns(UserWarning, match="stores no mean and standard deviation"):
        model.score("q", ["a"], normalize=True)
    run("score", {"model": folder, "response": "a", "normalize": True})
    run("ppo", ppo | {"reward.model": folder, "trainer.max_steps": 0, "output_dir": tmp_path / "p"})
    assert capsys.readouterr().err.count(f"Warning: {folder} stores no mean") == 2
    run("rm", rm | {"model.base": folder, "trainer.max_steps": 0})
    measured = RewardModel.from_pretrained(rm["output_dir"] / "final")
    assert measured.has_statistics and measured.score("q", ["a"]) == model.score("q", ["a"])
