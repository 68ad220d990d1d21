"""The split, the best checkpoint and the closing words of a run do not flatter it."""

import json
import random
import resource
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import save_file

from rwkv_rlhf.data.dataset import load_dataset
from rwkv_rlhf.data.schemas.kinds import SUPERVISED
from rwkv_rlhf.data.tokenized.examples import Truncation
from rwkv_rlhf.options.run import DataOptions
from rwkv_rlhf.runs.folder import RunFolder
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.storage.checkpoint import with_checksum
from rwkv_rlhf.text import ByteTokenizer, ChatFormat
from tests.helpers import assert_same_weights, flags, metrics, run, summary, trained, write_rows

BY_STEP = """
def by_step(completions, trainer_state):
    return [{} trainer_state.global_step] * len(completions)
"""


def test_prompts_that_the_model_reads_alike_stay_on_one_side(tmp_path):
    rng, rows = random.Random(0), []
    for number in range(40):
        end = "".join(rng.choices("abc", k=60))
        prompts = [f"Q{number}", f"User: Q{number}\n\nAssistant:", f"one {end}", f"two {end}"]
        rows += [{"prompt": prompt, "response": "a"} for prompt in prompts]
    file = str(write_rows(tmp_path / "rows.jsonl", rows))
    options = DataOptions(train=[file], val_fraction=0.5, cache_dir=str(tmp_path), template="chat")
    data = load_dataset(options, SUPERVISED, ChatFormat(ByteTokenizer(), "chat", 2), Truncation(48))
    train, val = ({x.prompt.tobytes() for x in split} for split in (data.train, data.val))
    assert len(train) == len(val) == 40 and train.isdisjoint(val)


def test_the_split_is_the_same_for_every_seed(rm, tmp_path):
    rm |= {"data.val": None, "data.val_fraction": 0.3, "trainer.max_steps": 0}
    runs = (trained("rm", rm | {"seed": x, "output_dir": tmp_path / str(x)}) for x in (1, 2))
    assert len({module.context.data.val_digest for module in runs}) == 1


def test_a_stored_run_keeps_the_split_that_followed_its_seed(rm, tmp_path, monkeypatch, error_of):
    rm |= {"data.val": None, "data.val_fraction": 0.3, "seed": 5, "optim.schedule": "constant"}
    rm |= {"optim.warmup": 0, "trainer.max_steps": 4}
    with monkeypatch.context() as as_release_2:
        as_release_2.setattr("rwkv_rlhf.training.setup.resolve.stored_split_seed", lambda _: 5)
        run("rm", rm | {"output_dir": tmp_path / "unbroken"})
        run("rm", rm | {"trainer.max_steps": 2})
    run("rm", rm | {"trainer.max_steps": 3, "resume": "auto"})
    run("rm", rm | {"resume": "auto"})
    assert_same_weights(rm["output_dir"], tmp_path / "unbroken")
    assert "misread" in error_of("rm", *flags(rm | {"resume": "auto", "data.max_length": 16}))


def test_shared_prompts_are_counted(sft, tmp_path, capsys):
    rows = [{"prompt": x, "response": "a"} for x in "abcde"]
    sft["data.train"] = write_rows(tmp_path / "train.jsonl", rows[:4])
    sft["data.val"] = write_rows(tmp_path / "val.jsonl", rows[2:])
    run("sft", sft | {"trainer.max_steps": 0})
    assert "Warning: 2 of the 3 validation records share" in capsys.readouterr().err


def test_no_line_of_progress_shows_an_old_validation(sft, capsys):
    run("sft", sft | {"trainer.val_check_interval": 3})
    lines = [x for x in capsys.readouterr().err.splitlines() if x.startswith("step ")]
    assert [line.split()[1] for line in lines if "val/" in line] == ["3/8", "6/8", "8/8"]
    assert len(lines) == 8


def test_the_best_checkpoint_is_best_after_the_penalties(grpo):
    penalties = {"grpo.kl_coef": 2.0, "grpo.no_stop_penalty": 3.0}
    run("grpo", grpo | penalties | {"trainer.val_check_interval": 1, "checkpoint.keep": 1})
    score, kl, stops, objective = (
        torch.tensor(metrics(grpo["output_dir"], f"val/{name}"))[1:]
        for name in ("score", "kl", "stop_rate", "objective")
    )
    torch.testing.assert_close(objective, score - 2 * kl - 3 * (1 - stops))
    best = RunFolder(grpo["output_dir"]).best_checkpoint(0).read_metadata()
    assert best.step == objective.argmax() + 1
    assert best.signed_monitor_value == pytest.approx(float(objective.max()))


@pytest.mark.parametrize("change", ["nothing", "the code", "a weight", "the validation data"])
def test_an_old_best_value_counts_only_while_it_can_be_compared(grpo, tmp_path, change):
    (file := tmp_path / "falls.py").write_text(BY_STEP.format("100 -"))
    grpo |= {"reward.function": f"{file}:by_step", "trainer.val_check_interval": 1}
    grpo |= {"checkpoint.keep": 1, "grpo.no_stop_penalty": 0.0}
    run("grpo", grpo | {"trainer.max_steps": 2})
    if change == "the code":
        file.write_text(BY_STEP.format("5 -"))
    elif change == "a weight":
        grpo["reward.weights"] = [0.5]
    elif change == "the validation data":
        write_rows(grpo["data.val"], [{"prompt": "another"}])
    run("grpo", grpo | {"resume": "auto"})
    kept = [x.read_metadata().step for x in RunFolder(grpo["output_dir"]).checkpoints()]
    assert kept == ([1, 4] if change == "nothing" else [3, 4])


def test_a_checkpoint_of_version_2_keeps_its_best_value(sft):
    sft |= {"trainer.val_check_interval": 1, "checkpoint.keep": 1}
    run("sft", sft | {"trainer.max_steps": 1})
    file = RunFolder(sft["output_dir"]).checkpoint(1).metadata_file
    stored = json.loads(file.read_text()) | {"format_version": 2, "merit": 0.0, "best": 0.0}
    del stored["best_criterion"], stored["best_since"], stored["stopped_plan"]
    file.write_text(json.dumps(with_checksum(stored)))
    run("sft", sft | {"trainer.max_steps": 3, "resume": "auto"})
    assert [x.read_metadata().step for x in RunFolder(sft["output_dir"]).checkpoints()] == [1, 3]


@pytest.mark.parametrize("is_poor", [False, True])
def test_a_run_ends_by_saying_what_went_wrong(grpo, tmp_path, capsys, is_poor):
    (tmp_path / "by_step.py").write_text(BY_STEP.format("-" if is_poor else ""))
    grpo |= {"reward.function": f"{tmp_path}/by_step.py:by_step", "trainer.max_steps": 1}
    run("grpo", grpo | {"sampling.stop_tokens": [] if is_poor else list(range(128))})
    printed = capsys.readouterr().err
    assert (summary(grpo["output_dir"])["val/stop_rate"] < 0.5) == is_poor
    assert ("of the replies never stopped" in printed) == is_poor
    assert ("the validation score fell from 0.000 to -1.000" in printed) == is_poor


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_write_that_fails_names_its_file(tmp_path):
    writers = [
        lambda path: path.write_bytes(bytes(2**24)),
        lambda path: torch.save(torch.zeros(2**22), path),
        lambda path: save_file({"x": torch.zeros(2**22)}, path),
    ]
    for write in writers:
        with (
            pytest.raises(OSError, match=f"'{tmp_path}/result'"),
            files_limited_to(2**23),
            atomic.writing(tmp_path / "result") as path,
        ):
            write(path)
        assert list(tmp_path.iterdir()) == []
