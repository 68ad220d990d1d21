import json
import re
import runpy
import shlex

import pytest

from rwkv_rlhf import methods, train
from rwkv_rlhf.cli import main
from rwkv_rlhf.cli.commands import command_options, parse_command
from rwkv_rlhf.data.schemas.kinds import PROMPT_ONLY, STEPWISE, SUPERVISED, ratings_kind
from rwkv_rlhf.generation import Reply
from rwkv_rlhf.methods import METHODS
from rwkv_rlhf.options.dotted import option_types
from rwkv_rlhf.options.reward_sources import RewardOptions
from rwkv_rlhf.options.trl import TRL_NAMES
from rwkv_rlhf.rewards.weighted import WeightedReward
from rwkv_rlhf.support.imports import PythonObject
from tests.helpers import (
    ROOT,
    answered,
    assert_same_weights,
    record_of,
    run,
    summary,
    tiny_reward_model,
    tiny_rwkv,
)

CONTRIBUTING = ROOT / "CONTRIBUTING.md"
PAGES = [ROOT / "README.md", CONTRIBUTING, *sorted(ROOT.glob("docs/*.md"))]
OPTIONS = {name for options in command_options().values() for name in option_types(options)}
TESTED_APART = {"CONTRIBUTING", "tutorial_tools", "tutorial_reward_models"}
METHOD_PAGES = {
    "sft": "sft",
    "rm": "reward_models",
    "dpo": "dpo",
    "ppo": "ppo",
    "grpo": "grpo",
    "distill": "distill",
    "kto": "kto",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    text = "".join(blocks(page, "bash")).replace("\\\n", " ")
    return re.findall(r"(?:rwkv-rlhf |train_)(\w+)(?:\.py)?(.*)", text)


def for_pages(pages):
    """Only the pages that have something to check, and there must be some."""
    pages = list(pages)
    assert pages
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@for_pages(page for page in PAGES if blocks(page, "python") and page.stem not in TESTED_APART)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_reward_model().save_pretrained("runs/rm/final")
    tiny_rwkv().save_pretrained("runs/sft/final")
    namespace = {"__name__": "__main__"}
    exec("\n".join(blocks(page, "python")), namespace)
    assert namespace.keys() - {"__name__", "__builtins__"}


@for_pages(filter(commands, PAGES))
def test_the_commands_parse(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for name, rest in commands(page):
        arguments = shlex.split(rest.removesuffix("&"), comments=True)
        assert parse_command(name, arguments)


@for_pages(page for page in PAGES if blocks(page, "yaml"))
def test_the_configs_train(page, rm, tmp_path):
    for number, text in enumerate(blocks(page, "yaml")):
        (tmp_path / "config.yaml").write_text(text)
        run(
            "rm", {"config": tmp_path / "config.yaml"} | rm | {"output_dir": tmp_path / f"{number}"}
        )
        assert (tmp_path / f"{number}/final").is_dir()


@pytest.mark.parametrize("name", METHODS)
def test_each_methods_page_shows_records_that_it_reads(name):
    lines = "".join(blocks(ROOT / f"docs/{METHOD_PAGES[name]}.md", "json")).splitlines()
    kind = METHODS[name].module_class.dataset_kind
    assert [record_of(kind, json.loads(line)) for line in lines]


@pytest.mark.parametrize(
    ("page", "kind"),
    [("ratings", ratings_kind(["helpful"])), ("process_rewards", STEPWISE), ("images", SUPERVISED)],
)
def test_the_other_kinds_of_data_are_shown_as_they_are_read(page, kind):
    lines = "".join(blocks(ROOT / f"docs/{page}.md", "json")).splitlines()
    assert [record_of(kind, json.loads(line)) for line in lines]


@for_pages(PAGES)
def test_options_and_links_exist(page):
    text, groups = page.read_text(), "|".join({name.partition(".")[0] for name in OPTIONS})
    named = set(re.findall(rf"(?:`|--)((?:{groups})\.[a-z_]+)[` ]", text))
    others = {
        "model.safetensors",
        "metrics.csv",
        "labels.db",
        "adapter.json",
        "checkpoint.json",
        "tokenizer.json",
        *(f"rm.{name}" for name in ("trace", "collate", "tokenizer", "temperature", "embed")),
    }
    assert (
        named
        - OPTIONS
        - others
        - {"trainer.global_step", "state.safetensors", "chat_template.jinja", "samples.jsonl"}
        == set()
    )
    links = re.findall(r"\]\(([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_is_up_to_date():
    made = runpy.run_path(ROOT / "docs/make_reference.py")["reference"]()
    assert made == (ROOT / "docs/reference.md").read_text(), "run python docs/make_reference.py"
    groups = {name.rpartition(".")[0] for name in OPTIONS}
    assert [name for name in OPTIONS - groups if f"| `{name}` |" not in made] == []


def test_the_page_for_trl_users_maps_every_name_that_the_command_line_knows():
    rows = re.findall(r"^\|(.*?)\|(.*?)\|", (ROOT / "docs/trl.md").read_text(), re.MULTILINE)
    for theirs, ours in TRL_NAMES.items():
        (row,) = (right for left, right in rows if f"`{theirs}`" in left)
        assert all(f"`{option}`" in row and option in OPTIONS for option in ours.split()), theirs


def test_the_method_in_contributing_is_one_package_and_one_line(sft, tmp_path, monkeypatch, capsys):
    *files, registry_line = blocks(CONTRIBUTING, "python")
    (tmp_path / "focal").mkdir()
    for text in files:
        (tmp_path / re.match(r"# rwkv_rlhf/methods/(.*)", text)[1]).write_text(text)
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(tmp_path)])
    monkeypatch.setitem(METHODS, *eval(f"{{\n{registry_line}}}", vars(methods)).popitem())

    main(["--help"])
    assert "focal" in capsys.readouterr().out
    run("sft", sft | {"output_dir": tmp_path / "sft"})
    run("focal", sft | {"focal.gamma": 0})
    assert_same_weights(sft["output_dir"], tmp_path / "sft")
    focused = train("focal", options=sft | {"overwrite": True})
    assert focused.summary["train/loss"] < summary(tmp_path / "sft")["train/loss"]


@pytest.mark.parametrize("prompt", ["q", [{"role": "user", "content": "q"}]])
def test_the_example_reward_scores_text_and_chats(prompt):
    exec(blocks(ROOT / "docs/ppo.md", "python")[0], namespace := {})
    options = RewardOptions(function=[PythonObject(namespace["correct"])])
    record = record_of(PROMPT_ONLY, {"prompt": prompt, "answer": "4"})
    scores = WeightedReward(options, ["answer"])(
        [answered(record, [Reply("It is 4."), Reply("5")])]
    )
    assert scores.tolist() == [1, 0]
