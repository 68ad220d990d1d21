"""`reward.monitor` names rewards that are scored at validation and never trained on."""

import json
import re

import pytest
import torch

from rwkv_rlhf import train
from rwkv_rlhf.cli import main
from rwkv_rlhf.options.reward_sources import TrainingRewardOptions
from rwkv_rlhf.runs.folder import RunFolder
from tests.helpers import (
    assert_same_weights,
    demo_rows,
    flags,
    metrics,
    run,
    summary,
    tiny_reward_model,
    trained,
    write_rows,
)
from tests.methods.test_grpo import episodes  # noqa: F401
from tests.rewards.servers import serving

SHORT = {"trainer.max_steps": 2, "trainer.val_check_interval": 1, "sampling.max_new_tokens": 4}
HACKED = """
def proxy(completions, trainer_state):
    return [trainer_state.global_step + len(text) / 100 for text in completions]

def true(completions, trainer_state):
    return [-abs(trainer_state.global_step - 1)] * len(completions)

def broken(completions, trainer_state):
    return [1 / (trainer_state.global_step - 1)] * len(completions)
"""


@pytest.fixture
def hacked(grpo, tmp_path):
    """The trained reward always rises, and the monitor peaks at step 1."""
    (tmp_path / "hacked.py").write_text(HACKED)
    return (grpo | SHORT) | {
        "reward.function": f"{tmp_path}/hacked.py:proxy",
        "reward.monitor": f"{tmp_path}/hacked.py:true",
        "data.val": write_rows(tmp_path / "val.jsonl", demo_rows("prompts", 41)[21:]),
        "checkpoint.every": 1,
    }


def test_the_form_of_a_name_says_which_kind_of_source_it_is():
    models, functions = ["runs/rm", "owner/repo@main", "runs/a:b"], ["math", "a/b.py:f", "a.b:f"]
    urls = ["http://127.0.0.1:5000", "https://127.0.0.1/score.py"]
    options = TrainingRewardOptions(model=["x"], weights=[2], monitor=[*urls, *functions, *models])
    found = options.monitored()
    assert (found.model, found.function, found.url, found.weights) == (
        models,
        functions,
        urls,
        None,
    )
    assert "reward.monitor" not in options.trained().deciding_values()


def test_monitors_change_nothing_in_training(everything, tmp_path):
    """The critic's LoRA weights and the trained reward draw from the global generator."""

    def noisy(completions):
        return torch.rand(len(completions))

    def odd(completions, log_metric, log_extra):
        log_metric("calls", torch.rand(1)), log_extra("text", completions)
        return [len(text) if len(text) % 2 else None for text in completions]

    tiny_reward_model().save_pretrained(tmp_path / "gold")
    everything |= SHORT | {"reward.function": noisy, "adapter.kind": "lora"}
    plain = train("ppo", options=everything | {"output_dir": tmp_path / "plain"}).summary
    monitors = {"reward.monitor": [odd, tmp_path / "gold", tmp_path / "rm"]}
    watched = train("ppo", options=everything | monitors).summary

    assert_same_weights(everything["output_dir"], tmp_path / "plain")
    same = [name for name in plain if name.startswith(("train/", "val/"))]
    assert [watched[name] for name in same] == [plain[name] for name in same]
    added = {f"val/monitor/{name}" for name in ("odd", "gold", "rm")} | {"val/logged/monitor/calls"}
    assert watched.keys() - plain.keys() == added
    assert watched["val/monitor/rm"] == watched["val/reward/rm"] != watched["val/monitor/gold"]
    row = json.loads((everything["output_dir"] / "val_samples.jsonl").read_text().splitlines()[0])
    assert row["monitors"].keys() == {"odd", "gold", "rm"}
    assert row["extra"] == {"monitor/text": row["reply"]}


def test_a_server_and_the_judge_are_only_watched_and_no_key_is_stored(grpo, monkeypatch):
    def answer(body):
        if "query" in body:
            return {"rewards": [3]}
        code = re.search(r"GRADE-\w+", body["messages"][0]["content"])[0]
        return {"choices": [{"message": {"content": f"{code}: 5"}}]}

    monkeypatch.setenv("JUDGE_KEY", "secret-one")
    with serving(answer) as (url, requests):
        judge = {"url": url, "model": "m", "rubric": "Be kind.", "api_key_env": "JUDGE_KEY"}
        grpo |= SHORT | {f"reward.judge.{name}": value for name, value in judge.items()}
        run("grpo", grpo | {"reward.monitor": ["reward.judge", f"{url}/r"]})
    found = summary(folder := grpo["output_dir"])
    assert (found["val/monitor/judge"], found["val/monitor/server"]) == (0.5, 3)
    assert found["val/score"] == found["val/reward/vowels"]
    assert len(requests) == 2 * 3 * 7 * 2  # sources, validations, prompts and samples
    assert [x for x in folder.rglob("*") if x.is_file() and b"secret-" in x.read_bytes()] == []


def test_the_environments_reward_can_be_only_watched(request):
    options = request.getfixturevalue("episodes") | {"trainer.max_steps": 0}
    run("grpo", options)
    both = summary(options["output_dir"])
    monitors = ["tools.environment", options["reward.function"]]  # which reads `environments`
    run("grpo", options | {"reward.monitor": monitors, "overwrite": True})
    found = summary(options["output_dir"])
    assert found["val/monitor/environment"] == both["val/reward/environment"] > 0
    assert found["val/score"] == found["val/monitor/turns"] == both["val/reward/turns"]


def test_the_warning_survives_a_resume_and_a_monitor_picks_the_best(hacked, capsys):
    hacked |= {"checkpoint.monitor": "val/monitor/true", "checkpoint.keep": 1}
    run("grpo", hacked | {"trainer.max_steps": 1})
    assert "exploiting" not in capsys.readouterr().err
    resumed = {"output_dir": (folder := hacked["output_dir"]), "resume": "auto"}
    run("grpo", resumed | {"trainer.max_steps": 2})
    shown = capsys.readouterr()
    assert shown.err.count("From step 1 to step 2") == 2  # at once, and at the end
    assert "val/monitor/true fell from 0.000 to -1.000" in shown.err and "Monitor true" in shown.out
    run("grpo", resumed | {"trainer.max_steps": 3})
    assert capsys.readouterr().err.count("exploiting") == 1
    assert metrics(folder, "val/monitor/true") == [-1, 0, -1, -2]
    assert RunFolder(folder).best_checkpoint(0).read_metadata().step == 1


def test_a_failing_monitor_saves_the_run_which_resumes_without_it(hacked, error_of):
    broken = {"reward.monitor": hacked["reward.monitor"].replace(":true", ":broken")}
    assert "ZeroDivisionError" in error_of("grpo", *flags(hacked | broken), code=1)
    run("grpo", hacked | {"reward.monitor": None, "resume": "auto"})
    assert summary(hacked["output_dir"])["step"] == 2


def test_two_ranks_equal_one(hacked, two_ranks, equal_and_resumable):
    folder = equal_and_resumable("grpo", hacked, two_ranks("ddp"))
    assert "From step 1 to step 2" in RunFolder(folder).checkpoint(2).metadata_file.read_text()


def test_the_memory_estimate_and_plan_count_a_monitor(ppo, tmp_path, capsys):
    (model := tiny_reward_model()).save_pretrained(tmp_path / "gold")
    ppo |= {"reward.monitor": tmp_path / "gold", "trainer.max_steps": 0}
    resident = trained("ppo", ppo).budget.estimate.resident
    size = sum(weight.nbytes for weight in model.parameters())
    assert resident["reward models and teacher"] == pytest.approx(size, rel=0.3)

    def planned(*arguments):
        capsys.readouterr()
        main(["plan", "ppo", "--size=0.1B", "--reward.function=math", "--json", *arguments])
        return json.loads(capsys.readouterr().out)["parts"]

    plain, watched = planned(), planned("--reward.monitor=runs/gold", "--reward.monitor=math")
    assert watched.pop("reward_models_and_teacher") > 0.2 and watched == plain  # it is no critic


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward.monitor": "judge"}, "exact_match, reasoning_format, length_budget, reward.judge"),
        ({"reward.monitor": "reward.judge"}, "reward.judge.url is not set"),
        ({"reward.monitor": "tools.environment"}, "no environment gives a reward"),
        ({"reward.monitor": "gold.py"}, "must look like file.py:name"),
        ({"reward.monitor": "exact_match"}, "needs the column answer"),
        ({"data.val": None, "data.val_fraction": 0}, "needs validation data"),
        ({"checkpoint.monitor": "val/monitor/tru"}, "Did you mean val/monitor/true"),
    ],
)
def test_mistakes(hacked, error_of, options, message):
    assert message in error_of("grpo", *flags(hacked | options))
    assert not hacked["output_dir"].exists()
