"""`plan` says whether a run fits, with no GPU and no download."""

import json
import re
import shlex

import pytest

from rwkv_rlhf.cli import main
from tests.helpers import ROOT

GIB = 2**30
LONG_GROUP = ["--grpo.samples=8", "--sampling.max_new_tokens=16384", "--adapter.kind=lora"]
LONG_GROUP += ["--data.max_tokens=2048", "--model.activation_checkpointing=true"]


@pytest.fixture
def plan(capsys, monkeypatch):
    monkeypatch.setattr("rwkv_rlhf.storage.locate.download", lambda *_: pytest.fail("a download"))

    def run(*arguments):
        main(["plan", *map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("size", ["0.4B", "2.9b", "13.3"])
def test_the_sizes_have_as_many_weights_as_their_names_say(plan, size):
    parts = plan("sft", "--size", size)["parts"]
    count = parts["trainable_weights"] * GIB / 4
    assert count == pytest.approx(float(size.rstrip("Bb")) * 1e9, abs=0.07e9)
    assert parts["optimizer"] == 2 * parts["gradients"] == 2 * parts["trainable_weights"]


def test_long_groups_fit_one_card(plan):
    small = plan("grpo", "--size=2.9B", "--memory", 24, *LONG_GROUP)
    large = plan("grpo", "--size=13.3B", *LONG_GROUP, "--model.quantization", "nf4")
    assert small["fits"] and small["total_gib"] < 14 and large["fits"] and large["total_gib"] < 22
    assert small["parts"]["frozen_weights"] == pytest.approx(2.95e9 * 2 / GIB, rel=0.01)
    assert small["total_gib"] == pytest.approx(sum(small["parts"].values()))


@pytest.mark.parametrize("config", sorted(x.name for x in (ROOT / "configs").glob("*_24gb.yaml")))
def test_the_configs_for_one_card_fit_it(plan, config):
    found = plan(config.partition("_")[0], "--config", f"bundled:{config}", "--memory=22.5")
    assert found["fits"] and found["max_tokens"] >= 2048


@pytest.mark.parametrize(
    ("arguments", "changes"),
    [
        (["sft", "--size=2.9B"], {"adapter.kind": "lora"}),
        (
            ["rm", "--size=1.5B", "--memory=3"],
            {"adapter.kind": "lora", "model.quantization": "nf4"},
        ),
        (["sft", "--size=0.4B", "--data.max_tokens=1000000"], {"data.max_tokens": 2048}),
        (["sft", "--size=1.5B", "--memory=1"], None),
    ],
)
def test_a_run_that_does_not_fit_gets_the_fewest_changes(plan, arguments, changes):
    found = plan(*arguments)
    assert not found["fits"] and found["changes"] == changes


def test_the_advice_works_when_it_is_pasted(plan, capsys):
    command = ["ppo", "--size=0.1B", "--memory=3", "--reward.model=runs/rm/final"]
    main(["plan", *command])
    shown = capsys.readouterr().out
    assert "does not fit" in shown and "counts as the policy's size" in shown
    assert plan(*command, *shlex.split(re.search(r"GiB with: (.*)", shown)[1]))["fits"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--size=7.2B"], "Name the method"),
        (["sft"], "--size"),
        (["sft", "--size=3B"], "2.9B"),
        (["sft", "--model.base=owner/model"], "is not on this machine"),
        (["sft", "--size=7.2B", "--model.quantization=nf4"], "needs an adapter"),
    ],
)
def test_mistakes_are_named(error_of, arguments, message):
    assert message in error_of("plan", *arguments)
