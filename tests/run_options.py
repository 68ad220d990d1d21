"""Fixtures: the options of a short run of each method."""

import hashlib
import json
from pathlib import Path

import pytest
import torch

from rwkv_rlhf import RWKV
from tests.helpers import (
    assert_same_weights,
    demo_rows,
    keep_first_rows,
    run,
    saved,
    summary,
    tiny_reward_model,
    tiny_rwkv,
    write_rows,
)
from tests.ranks import on_ranks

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
        "data.cache_dir": tmp_path / "cache",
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


@pytest.fixture
def dpo(rm):
    return rm | {"optim.lr": 0.003}


@pytest.fixture
def grpo(ppo):
    return {name.replace("ppo.", "grpo."): value for name, value in ppo.items()}


@pytest.fixture
def two_ranks(tmp_path):
    """Options that make the same steps as the others do in one process."""

    def options(strategy):
        if strategy == "json":  # by default, ZeRO-3 leaves tensors as small as these whole
            zero = {
                "stage": 3,
                "stage3_param_persistence_threshold": 0,
                "reduce_bucket_size": "auto",
            }
            config = {
                "zero_optimization": zero,
                "train_batch_size": "auto",
                "bf16": {"enabled": "auto"},
            }
            (strategy := tmp_path / "zero.json").write_text(json.dumps(config))
        return {"trainer.strategy": strategy, "trainer.devices": 2, "data.batch_size": 2}

    return options


@pytest.fixture
def everything(ppo, tmp_path):
    """With a separate critic, two rewards, an adaptive coefficient, a bonus and an SFT loss."""
    tiny_reward_model().save_pretrained(tmp_path / "rm")
    return ppo | {
        "reward.model": tmp_path / "rm",
        "ppo.kl_target": 0.01,
        "ppo.kl_horizon": 8,
        "ppo.entropy_coef": 0.01,
        "ppo.sft_data": write_rows(tmp_path / "sft.jsonl", demo_rows("replies", 5)),
    }


@pytest.fixture
def method(request):
    """A method's name, given by `parametrize(..., indirect=True)`, and its options."""
    options = request.getfixturevalue("everything" if request.param == "ppo" else request.param)
    if "reward.function" in options:
        short = {"trainer.max_steps": 3, "sampling.max_new_tokens": 4, f"{request.param}.epochs": 1}
        return request.param, options | short
    # Two whole steps, one of a single record, and one of the next epoch.
    keep_first_rows(options["data.train"], 9)
    return request.param, options | {"trainer.max_steps": 4}


@pytest.fixture(scope="session")
def baseline(tmp_path_factory):
    """The folder of a run in one process. Tests with the same options and inputs share one."""
    folders = {}

    def content(value):
        path = Path(str(value).partition(":")[0])
        if not path.is_absolute():
            return value
        files = sorted(path.rglob("*")) if path.is_dir() else [path]
        data = b"".join(file.read_bytes() for file in files if file.is_file())
        return hashlib.sha256(data).hexdigest(), str(value).partition(":")[2]

    def folder(command, options):
        settings = options.keys() - {"output_dir", "data.cache_dir"}
        key = repr([command, [(name, content(options[name])) for name in sorted(settings)]])
        if key not in folders:
            run(command, options | {"output_dir": (new := tmp_path_factory.mktemp("baseline"))})
            folders[key] = new
        return folders[key]

    return folder


@pytest.fixture
def equal_and_resumable(tmp_path, baseline):
    """Checks that two ranks end where one process does, and that their resume is exact."""

    def check(command, options, on_two_ranks, alone=None, atol=1e-5, trains_text=True):
        folders = {name: tmp_path / name for name in ("ranks", "resumed")}
        folders["alone"] = baseline(command, options | (alone or {}))
        middle = (options["trainer.max_steps"] + 1) // 2
        options = options | on_two_ranks | {"checkpoint.every": middle, "checkpoint.keep": 9}
        on_ranks(run, command, options | {"output_dir": folders["ranks"]})
        start = folders["ranks"] / f"checkpoints/step-{middle:06}"
        on_ranks(run, command, options | {"output_dir": folders["resumed"], "resume": start})

        assert_same_weights(folders["ranks"], folders["alone"], atol)
        assert_same_weights(folders["resumed"], folders["ranks"])
        expected, found = summary(folders["alone"]), summary(folders["ranks"])
        for name in filter(lambda name: name.startswith("val/") or "norm" in name, expected):
            assert found[name] == pytest.approx(expected[name], abs=100 * atol), name
        tokens = torch.randint(256, (1, 9))
        sources = (options["model.base"], folders["alone"] / "final", folders["ranks"] / "final")
        base, one, two = (RWKV.from_pretrained(source)(tokens) for source in sources)
        assert (two - one).abs().max() < 100 * atol
        assert ((two - base).abs().max() > 100 * atol) == trains_text
        return folders["ranks"]

    return check
