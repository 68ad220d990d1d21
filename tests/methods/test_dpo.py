"""DPO's SFT term and robust loss. `test_against_trl.py` compares their values with TRL's."""

import pytest
import torch

from rwkv_rlhf.objectives.dpo import preference_loss, robust_loss
from tests.helpers import assert_same_weights, demo_rows, flags, metrics, run, summary, write_rows

BOTH = {"dpo.loss": "robust", "dpo.label_smoothing": 0.1, "dpo.sft_coef": 0.5}


def test_the_robust_loss_is_unbiased_under_flipped_labels():
    difference = torch.tensor([-200.0, -1, 0, 3, 200])
    right, wrong = (preference_loss("dpo", x, x, 0.5, 0.3) for x in (difference, -difference))
    expected = 0.8 * robust_loss(right, wrong, 0.2) + 0.2 * robust_loss(wrong, right, 0.2)
    torch.testing.assert_close(expected, right)


def test_the_sft_term_is_the_loss_of_sft_on_the_chosen_replies(dpo, tmp_path):
    dpo |= {"trainer.max_steps": 1}
    rows = [{"prompt": x["prompt"], "completion": x["chosen"]} for x in demo_rows("pairs", 21)]
    chosen = {"data.train": write_rows(tmp_path / "chosen.jsonl", rows), "data.val": None}
    run("sft", dpo | chosen | {"data.val_fraction": 0, "output_dir": tmp_path / "sft"})
    run("dpo", dpo | {"dpo.sft_coef": 0.5})
    expected = summary(tmp_path / "sft")["train/loss"]
    found = summary(dpo["output_dir"])
    assert found["train/sft_loss"] == pytest.approx(expected)
    assert found["train/loss"] == pytest.approx(0.693147 + 0.5 * expected)


def test_micro_batches_change_neither_the_gradient_nor_the_validation_loss(dpo, tmp_path):
    rows = [
        {"prompt": "q", "responses": ["a" * 3 * size, "b" * size, "cc"], "scores": [2, 1, size % 3]}
        for size in range(1, 9)
    ]
    data = write_rows(tmp_path / "ranked.jsonl", rows)
    dpo |= BOTH | {"data.train": data, "data.val": data, "trainer.max_steps": 2}
    run("dpo", dpo)
    apart = {"data.batch_size": 1, "trainer.accumulate_grad_batches": 4, "data.max_tokens": 0}
    run("dpo", dpo | apart | {"output_dir": tmp_path / "apart"})
    assert_same_weights(tmp_path / "apart", dpo["output_dir"], 1e-5)
    for name in ("train/grad_norm", "train/sft_loss", "val/loss"):
        expected = metrics(dpo["output_dir"], name)
        assert metrics(tmp_path / "apart", name) == pytest.approx(expected, rel=1e-4)


def test_two_ranks_equal_one(dpo, two_ranks, equal_and_resumable):
    equal_and_resumable("dpo", dpo | BOTH | {"trainer.max_steps": 6}, two_ranks("ddp"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dpo.label_smoothing": 0.1}, "--dpo.loss robust"),
        (BOTH | {"dpo.label_smoothing": 0.5}, "must be below 0.5"),
        ({"rpo_alpha": 1}, "Did you mean dpo.sft_coef"),
    ],
)
def test_mistakes(dpo, error_of, options, message):
    assert message in error_of("dpo", *flags(dpo | options))
