"""`checkpoint.monitor` picks the metric that decides the best checkpoint."""

from fnmatch import fnmatchcase

import pytest

from rwkv_rlhf.runs.best_metric import known_direction
from rwkv_rlhf.runs.folder import RunFolder
from tests.helpers import flags, metrics, run, summary, trained
from tests.methods.test_distill import distill  # noqa: F401
from tests.methods.test_grpo import episodes  # noqa: F401
from tests.methods.test_kto import kto  # noqa: F401
from tests.methods.test_ratings import ratings  # noqa: F401
from tests.methods.test_steps import steps  # noqa: F401

EVERY_STEP = {"trainer.val_check_interval": 1, "trainer.max_steps": 4, "checkpoint.keep": 1}
LOGGING_REWARD = """
def short(completions, log_metric, trainer_state):
    log_metric("distance", abs(trainer_state.global_step - 2))
    return [-len(text) for text in completions]
"""


def best_step(folder, since=0):
    return RunFolder(folder).best_checkpoint(since).read_metadata().step


@pytest.mark.parametrize(
    ("command", "fixture", "options"),
    [
        ("sft", "sft", {}),
        ("rm", "rm", {"rm.heads": 2}),
        ("rm", "ratings", {}),
        ("rm", "steps", {}),
        ("dpo", "dpo", {"dpo.sft_coef": 1}),
        ("kto", "kto", {}),
        ("distill", "distill", {}),
        ("ppo", "everything", {}),
        ("grpo", "episodes", {"grpo.kl_coef": 0, "grpo.max_kl": None}),
    ],
)
def test_each_method_lists_exactly_what_it_logs(request, command, fixture, options):
    options = request.getfixturevalue(fixture) | options | {"trainer.max_steps": 0}
    listed = [f"val/{name}" for name in trained(command, options).val_metric_names]
    logged = {name for name in summary(options["output_dir"]) if name.startswith("val/")}
    assert {name for name in logged if not any(fnmatchcase(name, x) for x in listed)} == set()
    assert set(listed) - logged <= {"val/logged/*"}


@pytest.mark.parametrize(
    ("name", "weights", "direction"),
    [
        ("val/loss", None, "min"),
        ("val/news/accuracy", None, "max"),
        ("val/score/loss", None, "min"),  # the data is score.jsonl
        ("val/rmse/accuracy", None, "min"),
        ("val/monitor/loss", [-1], "max"),
        ("val/reward/toxic", [1, 0], "max"),
        ("val/reward/toxic", [1, -1], None),
        ("val/logged/score", None, None),
        ("val/reward", None, None),
        ("val/kl", None, None),
        ("step", None, None),
    ],
)
def test_a_direction_is_known_only_where_the_name_settles_it(name, weights, direction):
    assert known_direction(name, weights) == direction


def test_the_metric_and_its_direction_decide_and_a_change_starts_afresh(sft, capsys):
    folder = sft["output_dir"]
    run("sft", sft | EVERY_STEP | {"checkpoint.monitor": "val/loss:max"})
    losses = metrics(folder, "val/loss")
    assert losses == sorted(losses, reverse=True) and best_step(folder) == 1
    assert "the highest val/loss" in capsys.readouterr().err

    run("sft", {"output_dir": folder, "resume": "auto", "trainer.max_steps": 5})
    assert best_step(folder) == 1 and "has changed" not in capsys.readouterr().err
    changed = {"trainer.max_steps": 7, "checkpoint.monitor": "val/loss"}
    run("sft", {"output_dir": folder, "resume": "auto"} | changed)
    assert "counts from step 6 on" in capsys.readouterr().err
    assert [x.path.name for x in RunFolder(folder).checkpoints()] == ["step-000007"]


def test_what_a_reward_logs_can_decide_and_is_checked_before_the_first_step(
    grpo, tmp_path, error_of
):
    (tmp_path / "short.py").write_text(LOGGING_REWARD)
    grpo |= EVERY_STEP | {"reward.function": f"{tmp_path}/short.py:short", "overwrite": True}
    message = error_of("grpo", *flags(grpo | {"checkpoint.monitor": "val/logged/distanse:min"}))
    assert "Did you mean val/logged/distance" in message
    assert metrics(grpo["output_dir"], "step") == [0]
    run("grpo", grpo | {"checkpoint.monitor": "val/logged/distance:min"})
    assert best_step(grpo["output_dir"]) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checkpoint.monitor": "val/acuracy"}, "Did you mean val/accuracy? It logs: val/loss, "),
        ({"checkpoint.monitor": "train/loss"}, "does not log at validation"),
        ({"checkpoint.monitor": "val/loss:low"}, "Did you mean val/loss"),
        ({"checkpoint.monitor": "val/margin"}, "--checkpoint.monitor val/margin:max"),
        ({"checkpoint.monitor": "val/loss", "data.val": None, "data.val_fraction": 0}, "data.val"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(rm, error_of, options, message):
    assert message in error_of("rm", *flags(rm | options))
    assert not rm["output_dir"].exists()
