"""Presets, dynamic sampling, and runs with several turns."""

import json
import subprocess
import sys

import pytest
import yaml

from rwkv_rlhf import train
from rwkv_rlhf.cli import main
from rwkv_rlhf.examples import calculator
from rwkv_rlhf.methods.grpo.options import PRESETS
from rwkv_rlhf.models import Backbone
from tests.helpers import ROOT, assert_same_weights, flags, metrics, run, summary, trained
from tests.ranks import on_ranks

ENVIRONMENT = """
import os, pathlib, time

def double(n: int):
    return 2 * n

class Talk:
    def reset(self, seed):
        self.turns = 0
        return f" {seed % 7}"

    def step(self, action):
        self.turns += 1
        time.sleep(len(action) % 3 / 1000)
        return "?" * self.turns, sum(map(action.count, "aeiou")), len(action) % 3 == 0

def turns(environments, trainer_state):
    if trainer_state.global_step == int(os.environ.get("KILL_AT", -1)):
        os.kill(os.getpid(), 9)
    return [environment.turns / 4 for environment in environments]
"""


@pytest.fixture
def episodes(grpo, tmp_path):
    """Of one to three turns."""
    (tmp_path / "talk.py").write_text(ENVIRONMENT)
    return grpo | {
        "tools.environment": f"{tmp_path}/talk.py:Talk",
        "tools.functions": f"{tmp_path}/talk.py:double",
        "reward.function": f"{tmp_path}/talk.py:turns",
        "tools.max_turns": 3,
        "sampling.max_new_tokens": 70,
        "sampling.stop_tokens": list(range(180, 240)),
        "trainer.max_steps": 3,
        "grpo.epochs": 1,
    }


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_is_shown_trains_and_holds_a_reference_only_for_a_kl(grpo, preset):
    module = trained("grpo", grpo | {"grpo.preset": preset, "trainer.max_steps": 2})
    stored = yaml.safe_load((grpo["output_dir"] / "config.yaml").read_text())["grpo"]
    assert stored.items() >= PRESETS[preset].items() and stored["preset"] == preset
    has_kl, found = preset == "reinforce_pp", summary(grpo["output_dir"])
    assert sum(isinstance(each, Backbone) for each in module.modules()) == 1 + has_kl
    assert ("train/kl" in found) == has_kl and found["train/grad_norm"] > 0


def test_the_users_value_wins_over_a_preset_and_is_named(grpo, capsys):
    with pytest.raises(SystemExit):
        main(["grpo", *flags(grpo), "--grpo.preset=dapo", "--grpo.kl_coef=0.1", "--print_config"])
    printed = yaml.safe_load(capsys.readouterr().out)["grpo"]
    assert (printed["clip_high"], printed["kl_coef"], printed["max_kl"]) == (0.28, 0.1, None)
    run("grpo", grpo | {"grpo.preset": "gspo", "grpo.clip": 0.1, "trainer.max_steps": 0})
    assert "In place of the preset's values: grpo.clip 0.1." in capsys.readouterr().err


@pytest.mark.parametrize(("limit", "left"), [(20, 0), (1, None)])
def test_dynamic_sampling_refills_flat_groups_up_to_its_limit(grpo, limit, left):
    del grpo["reward.function"]
    calls = []

    def rarely(prompts, completion_ids):
        calls.append(len(prompts))
        return [ids[0] % 8 == 0 for ids in completion_ids]

    grpo |= {"grpo.dynamic_sampling": limit, "data.val": None, "data.val_fraction": 0}
    train("grpo", options=grpo, reward_functions=[rarely])
    flat, rounds, remaining = (
        metrics(grpo["output_dir"], f"train/{name}")
        for name in ("flat_groups", "refill_batches", "flat_groups_left")
    )
    assert min(flat) > 0 and len(calls) == 4 + sum(rounds) and max(rounds) <= limit
    assert sum(remaining) == 0 if left == 0 else 0 < sum(remaining) < sum(flat)


def test_a_reward_that_teaches_nothing_is_warned_of_once(grpo, tmp_path, capsys):
    (tmp_path / "flat.py").write_text("def f(prompts): return list(map(len, prompts))")
    run("grpo", grpo | {"reward.function": f"{tmp_path}/flat.py:f"})
    assert capsys.readouterr().err.count("all replies to a prompt scored alike") == 1


def test_the_start_is_validated_and_the_table_compares_it_with_the_end(grpo, tmp_path, capsys):
    run("grpo", grpo | {"trainer.max_steps": 0, "output_dir": tmp_path / "untrained"})
    capsys.readouterr()
    run("grpo", grpo)
    start, end = metrics(grpo["output_dir"], "val/score")
    assert start == summary(tmp_path / "untrained")["val/score"] != end
    assert metrics(grpo["output_dir"], "step")[0] == 0
    table = " ".join(capsys.readouterr().out.replace("│", "").split())
    assert "held-out" in table and f"Score {start:.3f} {end:.3f}" in table


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_a_run_of_episodes_trains_on_what_it_sampled(episodes, method):
    run(method, {name.replace("grpo.", f"{method}."): x for name, x in episodes.items()})
    found = summary(episodes["output_dir"])
    assert 1 < found["val/turns"] < 3 and found["val/sampler_gap"] < 1e-5
    assert found["val/reward/turns"] + found["val/reward/environment"] == pytest.approx(
        found["val/score"]
    )
    lines = (episodes["output_dir"] / "samples.jsonl").read_text().splitlines()
    assert {len(json.loads(line)["messages"]) for line in lines} >= {1, 3}


@pytest.mark.parametrize(
    ("strategy", "changes"),
    [
        ("ddp", {"grpo.loss_normalization": "token", "grpo.mask_truncated": True}),
        ("deepspeed_stage_2", {"grpo.preset": "gspo", "grpo.dynamic_sampling": 1}),
        ("json", {"grpo.preset": "dr_grpo"}),
    ],
)
def test_two_ranks_equal_one_with_unequal_turns(
    episodes, two_ranks, equal_and_resumable, strategy, changes
):
    alone = {"data.batch_size": 1, "trainer.accumulate_grad_batches": 4, "data.max_tokens": 0}
    equal_and_resumable("grpo", episodes | changes, two_ranks(strategy), alone)


def test_episodes_from_sharded_weights_keep_the_ranks_in_step(episodes, two_ranks, baseline):
    episodes |= {"trainer.max_steps": 1, "data.val": None, "data.val_fraction": 0}
    episodes |= {"generation.copy_weights": False, "grpo.preset": "cispo"}
    on_ranks(run, "grpo", episodes | two_ranks("json"))
    assert_same_weights(episodes["output_dir"], baseline("grpo", episodes), 1e-5)


@pytest.mark.slow
def test_a_killed_run_of_episodes_resumes_exactly(episodes, tmp_path, monkeypatch):
    episodes |= {"checkpoint.every": 1, "grpo.preset": "dapo"}
    run("grpo", episodes | {"output_dir": tmp_path / "unbroken"})
    with monkeypatch.context() as patched:
        patched.setenv("KILL_AT", "2")
        command = [sys.executable, "-m", "rwkv_rlhf", "grpo", *flags(episodes)]
        assert subprocess.run(command, cwd=ROOT).returncode == -9
    run("grpo", episodes | {"resume": "auto"})
    assert_same_weights(episodes["output_dir"], tmp_path / "unbroken")
    for name in ("val/score", "train/score", "train/turns"):
        assert metrics(episodes["output_dir"], name) == metrics(tmp_path / "unbroken", name)


def test_a_failing_environment_saves_the_run(episodes, tmp_path, error_of):
    (tmp_path / "talk.py").write_text(ENVIRONMENT.replace("self.turns += 1", "1 / 0"))
    message = error_of("grpo", *flags(episodes), code=1)
    assert "Talk.step raised ZeroDivisionError" in message and "step-000000" in message


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data.template": "plain"}, "need a chat"),
        ({"data.max_length": 100}, "a cut would take the tools' definitions"),
        ({"grpo.samples": 1}, "at least 2"),
        ({"tools.environment": "json:dumps"}, "must name a class"),
        ({"reward.weights": [1]}, "2 number(s)"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(episodes, error_of, change, message):
    assert message in error_of("grpo", *flags(episodes | change))
    assert not episodes["output_dir"].exists()


def test_the_calculator_demo_runs(tmp_path, monkeypatch, capsys):
    """Cut short. docs/experiments.md has the figures of whole runs."""
    monkeypatch.setattr(calculator, "SFT_ROWS", 32)
    monkeypatch.setattr(calculator, "VAL_ROWS", 2)
    monkeypatch.setitem(calculator.SFT, "trainer.max_steps", 1)
    monkeypatch.setitem(calculator.GRPO, "grpo.iterations", 1)
    monkeypatch.setattr(sys, "argv", ["calculator", f"--output_dir={tmp_path}"])
    monkeypatch.setitem(calculator.SFT, "data.cache_dir", tmp_path / "cache")
    monkeypatch.setitem(calculator.GRPO, "data.cache_dir", tmp_path / "cache")
    calculator.main()
    assert "47+85" in capsys.readouterr().out
    assert len(metrics(tmp_path / "grpo", "val/tool_calls")) == 2
    assert len({row["prompt"] for row in calculator.problems(0)}) == 8100
