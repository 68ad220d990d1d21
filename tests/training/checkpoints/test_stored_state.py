"""What a resume reads: the stored options, and the keys of checkpoint.json."""

import json

import pytest
import yaml

from rwkv_rlhf.cli import main
from rwkv_rlhf.storage.checkpoint import with_checksum
from tests.helpers import assert_same_weights, flags, metrics, run, summary

CONSTANT = {"optim.schedule": "constant", "optim.warmup": 2}
COUNTERS = ["done", "skipped", "skipped_in_a_row"]


def test_a_run_keeps_its_values_when_the_defaults_have_changed(rm, tmp_path, capsys):
    """It starts with what stand for an earlier release's defaults, and goes on without them."""
    then = {"optim.betas": [0.5, 0.8], "optim.lr": 0.02, "trainer.gradient_clip_val": 0.1}
    then |= {"data.max_length": 50, "rm.centering": 0.3}
    command = {name: value for name, value in (rm | CONSTANT).items() if name not in then}
    run("rm", command | then | {"output_dir": tmp_path / "unbroken"})
    run("rm", command | then | {"trainer.max_steps": 3})
    run("rm", command | {"resume": "auto"})
    assert_same_weights(rm["output_dir"], tmp_path / "unbroken")
    assert "rm.centering 0.3" in capsys.readouterr().err
    stored = yaml.safe_load((rm["output_dir"] / "config.yaml").read_text())
    assert stored["optim"]["lr"] == 0.02 and stored["trainer"]["max_steps"] == 8


def test_the_folder_alone_is_enough_and_what_is_given_wins(sft, capsys):
    run("sft", sft | CONSTANT)
    folder = sft["output_dir"]
    main(
        [
            "sft",
            f"--output_dir={folder}",
            "--resume=auto",
            "--trainer.max_epochs=2",
            "--optim.lr=0.5",
        ]
    )
    assert summary(folder)["step"] == 12 and "demo" not in capsys.readouterr().err
    assert metrics(folder, "train/lr")[7:9] == pytest.approx([0.01, 0.5])


@pytest.mark.parametrize(
    ("command", "keys"),
    [("rm", [*COUNTERS, "normalisation"]), ("ppo", [*COUNTERS, "first_entropy", "kl_coef"])],
)
def test_a_missing_key_is_an_error(request, error_of, command, keys):
    options = request.getfixturevalue(command) | {"trainer.max_steps": 1}
    run(command, options)
    file = options["output_dir"] / "checkpoints/step-000001/checkpoint.json"
    stored = json.loads(file.read_text())
    newer = ["temperature"] if command == "rm" else []  # which a stored version 2 lacks
    assert list(stored["task"]) == keys + newer

    def without(mapping, key):
        return {name: value for name, value in mapping.items() if name != key}

    damaged = {key: without(stored, key) for key in stored}
    damaged |= {key: with_checksum(stored | {"task": without(stored["task"], key)}) for key in keys}
    for key, content in damaged.items():
        file.write_text(json.dumps(content))
        assert f"lacks the key '{key}'" in error_of(command, *flags(options | {"resume": "auto"}))
    file.write_text(
        json.dumps(with_checksum(stored | {"identity": without(stored["identity"], "the adapter")}))
    )
    assert "the adapter: was not stored" in error_of(command, *flags(options | {"resume": "auto"}))


def test_a_new_reward_does_not_inherit_the_old_ones_weight(grpo):
    run("grpo", grpo | {"reward.weights": [-1], "trainer.max_steps": 1})
    run("grpo", grpo | {"resume": "auto", "trainer.max_steps": 2})
    assert (
        yaml.safe_load((grpo["output_dir"] / "config.yaml").read_text())["reward"]["weights"]
        is None
    )
