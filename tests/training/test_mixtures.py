"""Runs on several sources of training and validation data."""

import json
from pathlib import Path

import pytest
import yaml

from rwkv_rlhf import RewardModel, train
from rwkv_rlhf.cli import main
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.training.validation import source_names
from tests.helpers import (
    assert_same_weights,
    demo_rows,
    flags,
    metrics,
    run,
    summary,
    trained,
    write_rows,
)

FEEDBACK = {
    "kto": lambda n: {"prompt": f"q{n}", "response": "ab"[n % 2] * n, "label": n % 2 == 0},
    "ratings": lambda n: {"prompt": f"q{n}", "response": "a" * n, "score": n},
    "steps": lambda n: {"prompt": f"q{n}", "completions": ["a", "b"], "labels": [True, n % 2 == 0]},
}


def split(path, count):
    """Writes a file's first `count` rows to `one.jsonl` and the others to `two.jsonl`."""
    rows = list(map(json.loads, path.read_text().splitlines()))
    (folder := path.with_suffix("")).mkdir()
    parts = {"one.jsonl": rows[:count], "two.jsonl": rows[count:]}
    return [write_rows(folder / name, own) for name, own in parts.items()]


def mixed(options):
    """The first 4 training records have three quarters of the weight."""
    one, two = split(options["data.train"], 4)
    weighted = [{"path": one, "weight": 3}, two]
    return options | {"data.train": weighted, "data.val": split(options["data.val"], 3)}


@pytest.fixture
def any_method(request, tmp_path):
    """The command and the options of one step of a method, with seven validation records."""
    name = request.param
    if name in FEEDBACK:
        rows = list(map(FEEDBACK[name], range(1, 16)))
        options = request.getfixturevalue("common") | {
            "data.train": write_rows(tmp_path / "train.jsonl", rows[:8]),
            "data.val": write_rows(tmp_path / "val.jsonl", rows[8:]),
        }
    elif name == "distill":
        ppo = request.getfixturevalue("ppo")
        options = {x: value for x, value in ppo.items() if not x.startswith(("ppo.", "reward."))}
        options["distill.teacher"] = options["model.base"]
    else:
        options = request.getfixturevalue(name)
    return "rm" if name in ("ratings", "steps") else name, options | {"trainer.max_steps": 1}


@pytest.mark.parametrize(
    "any_method", ["sft", "rm", "ratings", "steps", "dpo", "kto", "grpo", "distill"], indirect=True
)
def test_joined_sources_equal_one_file_and_each_has_its_own_metrics(any_method, tmp_path):
    """The first validation batch holds records of both sources."""
    command, options = any_method
    parts = {name: split(options[name], 3) for name in ("data.train", "data.val")}
    run(command, options | {"output_dir": tmp_path / "whole"})
    run(command, options | parts)
    run(command, options | {"data.val": parts["data.val"][0], "output_dir": tmp_path / "first"})
    assert_same_weights(options["output_dir"], tmp_path / "whole")

    found, whole, first = (summary(tmp_path / name) for name in ("run", "whole", "first"))
    names = [name.removeprefix("val/") for name in whole if name.startswith("val/")]
    for name in names:
        assert found[f"val/{name}"] == pytest.approx(whole[f"val/{name}"], abs=1e-4), name
    own = {name.removeprefix("val/one/") for name in found if name.startswith("val/one/")}
    assert own == set(names) - {"reward_std", "kl" if command == "kto" else ""}
    for name in own - {"loss" if command == "kto" else ""}:  # KTO's depends on the whole batch
        assert found[f"val/one/{name}"] == pytest.approx(first[f"val/{name}"], abs=1e-4), name
    name = "stop_rate" if command in ("grpo", "distill") else "loss"
    if command != "sft":  # whose mean is over tokens
        mean = (3 * found[f"val/one/{name}"] + 4 * found[f"val/two/{name}"]) / 7
        assert found[f"val/{name}"] == pytest.approx(mean, abs=1e-5)
    if command == "rm":
        models = [RewardModel.from_pretrained(tmp_path / x / "final") for x in ("run", "whole")]
        ours, theirs = ((model.offset, model.scale) for model in models)
        assert ours == pytest.approx(theirs, abs=1e-4)


def test_an_epoch_its_report_and_the_model_card(sft, capsys):
    """An epoch of 21 records is 6 full steps: 18 draws from 4 records, and 6 from 17."""
    context = trained("sft", mixed(sft) | {"trainer.max_steps": -1}).context
    steps = [context.step_indices(step) for step in range(context.total_steps)]
    assert [(len(step), sum(index < 4 for index in step)) for step in steps] == [(4, 3)] * 6
    said = capsys.readouterr().err
    assert "one.jsonl: 4 records, a share of 75.0%, 4.50 passes in this run." in said
    assert "17 records, a share of 25.0%, 0.35 passes in this run, which leaves 11 of" in said
    card = (sft["output_dir"] / "final/README.md").read_text()
    assert "75.0% from `one.jsonl`, 25.0% from `two.jsonl`" in card and "`val/two/loss`" in card
    assert str(sft["output_dir"].parent) not in card


def test_a_resume_is_exact_from_any_directory_and_refuses_other_shares(
    sft, tmp_path, monkeypatch, error_of
):
    options = mixed(sft) | {"optim.schedule": "constant", "optim.warmup": 0}
    monkeypatch.chdir(tmp_path / "replies")
    options["data.train"] = [{"path": "one.jsonl", "weight": 3}, "two.jsonl"]
    run("sft", options | {"output_dir": tmp_path / "unbroken"})
    run("sft", options | {"trainer.max_steps": 3})
    stored = yaml.safe_load((sft["output_dir"] / "config.yaml").read_text())["data"]["train"]
    assert stored[0] == {"path": str(Path("one.jsonl").absolute()), "weight": 3}

    resume = ["sft", f"--output_dir={sft['output_dir']}", "--resume=auto", "--trainer.max_steps=8"]
    was = "the weights in data.train: was 3/4 from 4 records + 1/4 from 17 records, is"
    other = "--data.train=[{path: one.jsonl, weight: 2}, two.jsonl]"
    assert f"{was} 2/3 from 4" in error_of(*resume, other)
    assert f"{was} unset" in error_of(*resume, "--data.train=[one.jsonl, two.jsonl]")
    monkeypatch.chdir(tmp_path)
    main(resume)
    assert_same_weights(sft["output_dir"], tmp_path / "unbroken")


def test_a_run_on_joined_sources_refuses_to_resume_with_weights(sft, error_of):
    options = mixed(sft) | {"trainer.max_steps": 1}
    run("sft", sft | {"trainer.max_steps": 1})
    assert "data.train: was unset, is 3/4" in error_of("sft", *flags(options | {"resume": "auto"}))


@pytest.mark.parametrize(
    ("method", "strategy"),
    [pytest.param("dpo", "ddp", marks=pytest.mark.quick), ("ppo", "ddp"), ("rm", "fsdp")],
    indirect=["method"],
)
def test_two_ranks_equal_one_process(method, two_ranks, equal_and_resumable, strategy):
    command, options = method
    folder = equal_and_resumable(command, mixed(options), two_ranks(strategy), atol=2e-5)
    assert any(name.startswith("val/two/") for name in summary(folder))


def test_dynamic_sampling_draws_by_weight_too(grpo, tmp_path):
    """The reward is flat, so every step draws further prompts."""
    seen = []

    def flat(completions, origin, **_):
        seen.extend(origin)
        return [0.0] * len(completions)

    rare = [{"prompt": f"q{n}", "origin": "rare"} for n in range(50)]
    sources = [{"path": [{"prompt": "p", "origin": "usual"}]}, {"path": rare, "weight": 1e-9}]
    options = {x: value for x, value in grpo.items() if x not in ("data.train", "reward.function")}
    options |= {"data.val": [], "data.val_fraction": 0, "grpo.dynamic_sampling": 2}
    train(
        "grpo",
        options=options | {"trainer.max_steps": 1},
        train_data=sources,
        reward_functions=flat,
    )
    assert seen == ["usual"] * (3 * 4 * 2)


def test_an_online_run_logs_each_source_from_step_0(grpo, capsys):
    options = mixed(grpo) | {"trainer.max_steps": 1}
    options["data.val"][0] = {"path": options["data.val"][0], "weight": 2}
    run("grpo", options)
    assert len(metrics(grpo["output_dir"], "val/one/score")) == 2
    said = capsys.readouterr().err
    assert "val/two/* for " in said and "the weights in data.val have no effect" in said


def test_kto_judges_the_balance_of_the_mixture(common, tmp_path, capsys):
    rows = [{"prompt": f"q{n}", "response": "r", "label": n < 2} for n in range(8)]
    good, bad = split(write_rows(tmp_path / "thumbs.jsonl", rows), 2)
    options = {"data.train": [{"path": good, "weight": 1}, bad], "data.val_fraction": 0}
    run("kto", common | options | {"trainer.max_steps": 0})
    said = capsys.readouterr().err
    assert "4 good and 4 bad in an epoch of the mixture" in said and "out of balance" not in said


def test_python_takes_paths_and_rows_as_sources(sft, tmp_path):
    options = mixed(sft) | {"trainer.max_steps": 2}
    train("sft", options=options | {"output_dir": tmp_path / "files"})
    rows = [{"path": "a column", "Ask": x["prompt"], **x} for x in demo_rows("replies", 4)]
    _, two = options.pop("data.train")
    sources = [{"path": iter(rows), "weight": 3, "columns": {"prompt": "Ask"}}, two]
    assert "val/two/loss" in train("sft", options=options, train_data=sources).summary
    assert_same_weights(sft["output_dir"], tmp_path / "files")
    with pytest.raises(UserError, match=r"data\.train was <list passed from Python>"):
        train("sft", options=options | {"resume": "auto"})

    options |= {"overwrite": True, "trainer.max_steps": 0}
    assert train("sft", options=options, train_data=rows).final.is_dir()
    for source, fix in (({"weight": -1}, "greater than 0"), ({"wieght": 1}, "you mean weight")):
        with pytest.raises(UserError, match=fix):
            train("sft", options=options, train_data=[{"path": two} | source])


@pytest.mark.parametrize(
    ("sources", "names"),
    [
        (["a.jsonl"], []),
        (["x/a.jsonl.gz", {"path": "b v1.2.csv"}, "owner/set-v0.1"], ["a", "b_v1.2", "set-v0.1"]),
        (["hh/val.jsonl", "ethics/val.csv", "c.csv"], ["hh_val", "ethics_val", "c"]),
        (["book.xlsx#Jan", "book.xlsx#Feb", "owner/set#en/test"], ["book_Jan", "book_Feb", "set"]),
        (["parts/*.jsonl", "data/reward.jsonl"], ["parts", "data_reward"]),
        (["a.csv", "a.jsonl", "a_1.csv"], ["a_1_", "a_2", "a_1"]),
    ],
)
def test_the_names_of_validation_sources(sources, names):
    assert source_names(sources) == names
