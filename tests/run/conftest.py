import pytest

from tests.helpers import demo_rows, saved, tiny_rwkv, write_rows


@pytest.fixture
def rm(tmp_path):
    """Options for a small reward run. 21 pairs leave a last step of one."""
    rows = demo_rows("pairs", 28)
    return {
        "model.base": saved(tiny_rwkv(), tmp_path / "base.pth"),
        "data.train": write_rows(tmp_path / "pairs.jsonl", rows[:21]),
        "data.val": write_rows(tmp_path / "val_pairs.jsonl", rows[21:]),
        "data.batch_size": 4,
        "optim.lr": 0.01,
        "optim.eps": 1e-4,  # a tiny one turns rounding noise into whole steps
        "trainer.max_steps": 8,
        "trainer.accelerator": "cpu",
        "trainer.log_every_n_steps": 1,
        "output_dir": tmp_path / "run",
    }
