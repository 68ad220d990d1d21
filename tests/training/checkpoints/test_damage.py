"""A checkpoint or a log that has been damaged on disk."""

import json
import shutil

import pytest

from rwkv_rlhf import RWKV, UserError
from tests.helpers import assert_same_weights, flags, metrics, run

KEEP_ALL = {"checkpoint.every": 2, "checkpoint.keep": 9}


def zero_the_middle(file):
    data = bytearray(file.read_bytes())
    middle = len(data) // 2
    data[middle : middle + 8192] = bytes(8192)
    file.write_bytes(data)


def edit_metadata(checkpoint, change):
    file = checkpoint / "checkpoint.json"
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


def spoil_the_zip_header(file):
    file.write_bytes(b"XXXX" + file.read_bytes()[4:])


DAMAGE = {
    "state": lambda path: zero_the_middle(path / "state/rank-0.pt"),
    "model": lambda path: zero_the_middle(path / "model/model.safetensors"),
    "zip header": lambda path: spoil_the_zip_header(path / "state/rank-0.pt"),
    "no state": lambda path: shutil.rmtree(path / "state"),
    "no metadata": lambda path: (path / "checkpoint.json").unlink(),
    "cut metadata": lambda path: (path / "checkpoint.json").write_text('{"format_version": 2, "st'),
    "incomplete metadata": lambda path: edit_metadata(path, lambda _: {"format_version": 1}),
    "changed metadata": lambda path: edit_metadata(
        path, lambda stored: stored | {"task": stored["task"] | {"done": 7}}
    ),
    "wrong metadata": lambda path: edit_metadata(path, lambda stored: stored | {"step": "eight"}),
}


@pytest.fixture
def finished(sft, baseline):
    """A whole run, and a copy of it in `output_dir` that has no final model yet."""
    sft |= KEEP_ALL
    whole = baseline("sft", sft)
    shutil.copytree(whole, sft["output_dir"], ignore=shutil.ignore_patterns("final"))
    return whole


@pytest.mark.parametrize("damage", DAMAGE)
def test_auto_falls_back_to_the_newest_sound_one_and_keeps_the_damaged(
    sft, finished, error_of, damage, capsys
):
    newest = sft["output_dir"] / "checkpoints/step-000008"
    DAMAGE[damage](newest)
    message = error_of("sft", *flags(sft | {"resume": newest}))
    assert "is damaged" in message and "--resume auto falls back" in message

    run("sft", sft | {"resume": "auto"})
    said = capsys.readouterr().err
    assert "step-000008 is damaged" in said and f"Resuming from {newest.parent}/step-000006" in said
    assert_same_weights(sft["output_dir"], finished)
    assert (newest.with_suffix(".damaged") / "model").is_dir() and (
        newest / "checkpoint.json"
    ).is_file()


def test_the_one_before_a_damaged_one_may_be_named(sft, finished):
    DAMAGE["state"](sft["output_dir"] / "checkpoints/step-000008")
    run("sft", sft | {"resume": sft["output_dir"] / "checkpoints/step-000006"})
    assert_same_weights(sft["output_dir"], finished)


def test_with_none_sound_nothing_is_started_or_removed(sft, finished, error_of):
    checkpoints = sorted((sft["output_dir"] / "checkpoints").iterdir())
    for checkpoint in checkpoints:
        DAMAGE["no metadata"](checkpoint)
    message = error_of("sft", *flags(sft | {"resume": "auto"}))
    assert "Every checkpoint in" in message and all(path.exists() for path in checkpoints)
    weights = message.partition("--model.base ")[2].strip()
    assert RWKV.from_pretrained(weights).emb.weight.equal(
        RWKV.from_pretrained(finished / "final").emb.weight
    )


def test_a_checkpoint_is_verified_as_a_model_too(sft, finished):
    DAMAGE["model"](checkpoint := sft["output_dir"] / "checkpoints/step-000008")
    with pytest.raises(UserError, match=r"model\.safetensors has changed since it was written"):
        RWKV.from_pretrained(checkpoint)


def test_a_checkpoint_of_release_1_is_verified_by_its_crcs(fixtures, tmp_path, error_of):
    folder = shutil.copytree(fixtures / "release-1/runs/sft", tmp_path / "run")
    DAMAGE["state"](folder / "checkpoints/step-000002")
    assert "rank-0.pt has changed" in error_of("sft", f"--output_dir={folder}", "--resume=auto")


@pytest.mark.parametrize(
    "junk", [b"junk\n", b"\0\xff,1\n", b'3,"a\n', b",,,\n", b"nan" + b",1" * 7 + b"\n"]
)
def test_junk_in_the_metrics_is_named_and_left_out(sft, finished, capsys, junk):
    file = sft["output_dir"] / "metrics.csv"
    lines = file.read_bytes().splitlines(keepends=True)
    file.write_bytes(b"".join([*lines[:3], junk, *lines[3:]]))
    run("sft", sft | {"resume": "auto"})
    assert "metrics.csv cannot be read" in capsys.readouterr().err
    assert metrics(sft["output_dir"], "train/loss") == metrics(finished, "train/loss")
