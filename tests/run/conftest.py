import pytest

from tests.helpers import demo_rows, saved, tiny_rwkv, write_rows

REWARDS = """
def vowels(completions, **_):
    return [sum(map(text.count, "aeiou")) - len(text) / 4 for text in completions]
"""


@pytest.fixture
def common(tmp_path):
    return {
        "model.base": saved(tiny_rwkv(), tmp_path / "base.pth"),
        "data.batch_size": 4,
        "optim.lr": 0.01,
        "optim.eps": 1e-4,  # a tiny one turns rounding noise into whole steps
        "trainer.accelerator": "cpu",
        "trainer.log_every_n_steps": 1,
        "output_dir": tmp_path / "run",
    }


def data(folder, name):
    """21 records leave a last step of one."""
    rows = demo_rows(name, 28)
    return {
        "data.train": write_rows(folder / f"{name}.jsonl", rows[:21]),
        "data.val": write_rows(folder / f"val_{name}.jsonl", rows[21:]),
    }


@pytest.fixture
def rm(common, tmp_path):
    return common | data(tmp_path, "pairs") | {"trainer.max_steps": 8}


@pytest.fixture
def sft(common, tmp_path):
    return common | data(tmp_path, "replies") | {"trainer.max_steps": 8}


@pytest.fixture
def ppo(common, tmp_path):
    """A tenth of the tokens stop a reply, so their lengths are uneven."""
    (tmp_path / "rewards.py").write_text(REWARDS)
    options = {
        "reward.function": f"{tmp_path}/rewards.py:vowels",
        "sampling.max_new_tokens": 12,
        "sampling.stop_tokens": list(range(200, 225)),
        "trainer.max_steps": 4,
        "ppo.samples": 2,
        "ppo.epochs": 2,
        "ppo.minibatches": 2,
        "optim.lr": 0.003,
    }
    return common | data(tmp_path, "prompts") | options
