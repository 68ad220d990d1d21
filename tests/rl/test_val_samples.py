"""Each validation logs its replies to the same few prompts."""

import json

import pytest
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger

from rwkv_rlhf import train
from rwkv_rlhf.runs.text_logging import log_val_samples
from tests.helpers import demo_rows, flags, run, write_rows
from tests.methods.test_distill import distill  # noqa: F401
from tests.ranks import on_ranks

SHORT = {"trainer.max_steps": 2, "trainer.val_check_interval": 1, "sampling.max_new_tokens": 4}


class TableLogger(CSVLogger):
    def __init__(self, folder):
        super().__init__(folder)
        self.tables = []

    def log_text(self, key, columns, data, step):
        self.tables.append((key, step, [dict(zip(columns, row, strict=True)) for row in data]))


def rows_of(folder):
    return [json.loads(line) for line in (folder / "val_samples.jsonl").open()]


@pytest.mark.parametrize("command", ["grpo", "distill"])
def test_the_same_prompts_go_to_the_folder_and_the_loggers(request, command, tmp_path):
    prompts = demo_rows("prompts", 44)[28:]
    options = request.getfixturevalue(command) | SHORT
    options["data.val"] = write_rows(tmp_path / "val.jsonl", prompts)
    table = TableLogger(tmp_path / "table")
    train(command, options=options, logger=[table, "tensorboard", "csv"])

    rows = rows_of(options["output_dir"])
    expected = [(step, row["prompt"]) for step in range(3) for row in prompts[::2]]
    assert [(row["step"], row["prompt"]) for row in rows] == expected
    assert ("score" in rows[0]) == (command == "grpo")
    assert [(step, row["prompt"]) for _, step, own in table.tables for row in own] == expected
    (events,) = options["output_dir"].rglob("events.*")
    assert events.read_bytes().count(f"    prompt: {prompts[2]['prompt']}\n".encode()) == 3


def test_a_reply_stays_text_in_tensorboard(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    reply = "```\n\n![x](a.png)\r<b>\nscore: 9\x1b\ud800"
    log_val_samples(logger, [{"reply": reply, "score": None}], 3)
    logger.finalize("success")
    (events,) = tmp_path.rglob("events.*")
    lines = ["    reply: ```", "  ", r"      ![x](a.png)\r<b>", r"      score: 9\x1b\ud800"]
    assert "\n".join([*lines, "    score: null"]).encode() in events.read_bytes()


def test_a_resume_repeats_no_row_and_only_our_file_is_replaced(grpo, tmp_path, error_of):
    grpo |= SHORT | {"checkpoint.every": 1}
    run("grpo", grpo)
    rows = rows_of(folder := grpo["output_dir"])
    run("grpo", grpo | {"resume": "auto"})  # which validates the last step again
    assert rows_of(folder) == rows
    moved = {"resume": folder / "checkpoints/step-000001", "output_dir": tmp_path / "moved"}
    run("grpo", grpo | moved)
    assert rows_of(tmp_path / "moved") == rows

    run("grpo", grpo | {"overwrite": True, "trainer.max_steps": 1})
    assert {row["step"] for row in rows_of(folder)} == {0, 1}
    (folder / "val_samples.jsonl").write_text("mine")
    assert "val_samples.jsonl" in error_of("grpo", *flags(grpo | {"overwrite": True}))


def test_two_ranks_write_what_one_does(grpo, two_ranks, tmp_path):
    run("grpo", grpo | SHORT)
    on_ranks(run, "grpo", grpo | SHORT | two_ranks("ddp") | {"output_dir": tmp_path / "two"})
    assert rows_of(tmp_path / "two") == rows_of(grpo["output_dir"])
