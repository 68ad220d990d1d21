"""Wrong input raises, and input past a limit is refused before any long work."""

import gzip
import re

import pytest
import torch

from rwkv_rlhf import UserError, console, loss_function
from rwkv_rlhf.cli import main
from tests.helpers import flags, run, summary, tiny_reward_model, write_rows

X = torch.tensor([[5, 6, 7, 8]])


@pytest.mark.parametrize(
    "arguments",
    [
        (torch.ones(2), torch.ones(2, 1)),
        (torch.ones(0), torch.ones(0)),
        (torch.ones(2), torch.ones(2), torch.ones(2, 1)),
    ],
)
def test_loss_function_refuses_shapes_that_would_broadcast(arguments):
    with pytest.raises(UserError, match=r"\[0\]|\[2, 1\]"):
        loss_function(*arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mask": torch.tensor([[0, 0, 0, -1e9]])}, "additive"),
        ({"mask": torch.tensor([[0, 0, 0, -torch.inf]])}, "additive"),
        ({"prompt_mask": torch.tensor([[0, 0.5, 1, 1]])}, "prompt_mask holds"),
        ({"prompt_lengths": [5]}, "is 5 for row 0, which has 4"),
        ({"prompt_lengths": [4], "mask": torch.tensor([[1, 1, 1, 0]])}, "which has 3 real"),
        ({"prompt_lengths": torch.tensor([1.5])}, "counts"),
    ],
)
def test_a_mask_that_would_be_misread_is_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        tiny_reward_model()(X, **arguments)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.bfloat16, torch.float64])
def test_masks_of_0_and_1_work_in_any_dtype(dtype):
    model, mask, kinds = (
        tiny_reward_model(),
        torch.tensor([[1, 1, 1, 0]]),
        torch.tensor([[0, 1, 1, 1]]),
    )
    assert model(X, mask.to(dtype), kinds.to(dtype)).equal(model(X[:, :3], prompt_lengths=[1]))


@pytest.mark.parametrize(
    ("prompts", "completions"), [("ab", ["c", "d"]), (["a", "b"], "cd"), (["a"], ["c", "d"])]
)
def test_the_reward_function_needs_two_lists_of_one_length(prompts, completions):
    with pytest.raises(UserError, match="completions"):
        tiny_reward_model().as_reward_function()(prompts=prompts, completions=completions)


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": "p", "ranking": [f"{n}" for n in range(10_000)]}],
        [{"prompt": "p", "response": f"{n}", "score": n} for n in range(10_000)],
    ],
    ids=["one row", "joined rows"],
)
def test_a_huge_ranking_is_refused(rm, tmp_path, error_of, rows):
    data = write_rows(tmp_path / "huge.jsonl", rows)
    assert "over 2,000 responses" in error_of("rm", *flags(rm | {"data.train": data}))
    assert "over 2,000 responses" in error_of("data", data, "--task=rm")


def test_a_ranking_of_a_thousand_trains(rm, tmp_path):
    data = write_rows(
        tmp_path / "long.jsonl", [{"prompt": "p", "ranking": [f"{n}" for n in range(1000)]}]
    )
    run("rm", rm | {"data.train": data, "trainer.max_steps": 1})
    assert summary(rm["output_dir"])["train/grad_norm"] > 0


ALIASES = "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: " + "[" * 5000 + "]" * 5000, "more than 64 deep"),
        ("".join(f"{' ' * n}a:\n" for n in range(5000)), "more than 64 deep"),
        ("optim: {args: &self {a: *self}}", "more than 64 deep"),
        ("a0: &a0 1\n" + ALIASES, "over 100,000 values"),
    ],
    ids=["brackets", "indents", "a cycle", "aliases"],
)
def test_a_config_past_the_limits(tmp_path, error_of, text, message):
    (tmp_path / "config.yaml").write_text(text)
    assert message in error_of("rm", "--config", tmp_path / "config.yaml")


def test_a_flag_that_is_nested_too_deep(error_of):
    assert "cannot be" in error_of(
        "rm", "--data.train=a", "--optim.args=" + '{"a": ' * 5000 + "1" + "}" * 5000
    )


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl.gz", b""), ("a.json.gz", b"["), ("a.csv.gz", b"a,b\n")]
)
def test_a_gzip_of_newlines(tmp_path, error_of, name, start):
    (tmp_path / name).write_bytes(gzip.compress(start) + gzip.compress(b"\n" * 10**7) * 500)
    assert "blank" in error_of("data", tmp_path / name)


def test_score_refuses_a_huge_reply_and_shows_progress_on_long_work(
    tmp_path, error_of, monkeypatch, capsys
):
    tiny_reward_model().save_pretrained(tmp_path / "rm")
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": "p", "response": "word " * 6_000_000}])
    command = ["score", f"--model={tmp_path}/rm", f"--data={data}", "--json"]
    assert "at most 2,000,000" in error_of(*command)

    write_rows(data, [{"prompt": "p", "response": "word " * 2000}])
    monkeypatch.setattr(console, "PROGRESS_DELAY", 0)
    main(command)
    said = capsys.readouterr().err
    assert "Reading" in said and re.search(r"Scoring: \d\.\d\dk tokens", said)
