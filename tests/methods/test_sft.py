import pytest
import torch
from torch.nn import functional as F

from rwkv_rlhf import RWKV
from rwkv_rlhf.data.schemas.kinds import SUPERVISED
from rwkv_rlhf.data.tokenized.examples import Truncation, encode, truncate
from rwkv_rlhf.packing import TokenKind
from rwkv_rlhf.text import ByteTokenizer, ChatFormat
from tests.helpers import (
    assert_same_weights,
    demo_rows,
    flags,
    record_of,
    run,
    summary,
    tiny_reward_model,
    trained,
    write_rows,
)


def turns(*words):
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(words)]


def marked(row, limit=99):
    """The text that the model sees, in capitals where it learns and small letters elsewhere."""
    example = encode(record_of(SUPERVISED, row), ChatFormat(ByteTokenizer(), "chat"), False)
    (sequence,) = truncate(example, Truncation(limit, keep_eos=False)).sequences()
    signs = {0: "e", 10: "n"}
    letters = [(signs.get(token, chr(token)), kind) for token, kind in sequence]
    return "".join(x.upper() if kind == TokenKind.RESPONSE else x.lower() for x, kind in letters)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"messages": turns("q", "a", "r", "b", "s")},
            "euser: qnnassistant: ANNUSER: rnnassistant: BE",
        ),
        ({"text": "User: q\n\nAssistant: a"}, "euser: qnnassistant: AE"),
        ({"instruction": "q", "input": "r", "output": "a"}, "euser: qnrnnassistant: AE"),
        ({"prompt": "q", "completion": "a"}, "euser: qnnassistant: AE"),
        ({"text": "just so"}, "eJUST SOE"),
    ],
)
def test_the_loss_is_on_the_assistant_and_its_stop(row, expected):
    assert marked(row) == expected


def test_a_cut_reply_does_not_teach_a_stop():
    assert marked({"text": "abcdfgh"}, limit=5) == "eABCD"


def test_the_loss_is_the_mean_over_tokens(sft):
    run("sft", sft | {"trainer.max_steps": 0})
    model, losses = RWKV.from_pretrained(sft["model.base"]), []
    for row in demo_rows("replies", 28)[21:]:
        tokens = torch.tensor([0, *(row["prompt"] + row["completion"]).encode(), 0])
        each = F.cross_entropy(model(tokens[None])[0, :-1], tokens[1:], reduction="none")
        losses += each[len(row["prompt"]) :].tolist()
    assert summary(sft["output_dir"])["val/loss"] == pytest.approx(
        sum(losses) / len(losses), abs=1e-5
    )


def test_accumulation_changes_nothing(sft, tmp_path):
    sft |= {"optim.name": "sgd", "optim.lr": 0.3}
    run("sft", sft | {"output_dir": tmp_path / "whole"})
    run(
        "sft",
        sft | {"data.batch_size": 1, "trainer.accumulate_grad_batches": 4, "data.max_tokens": 0},
    )
    assert_same_weights(sft["output_dir"], tmp_path / "whole", atol=1e-5)


def test_special_tokens_grow_the_embeddings_and_are_stored(sft, tmp_path):
    rows = [{"prompt": f"{number}", "completion": "<think>x</think>"} for number in range(8)]
    options = {"model.special_tokens": '["<think>", "</think>"]', "data.val": None}
    options |= {"data.train": write_rows(tmp_path / "think.jsonl", rows), "trainer.max_steps": 0}
    run("sft", sft | options)
    base, grown = map(RWKV.from_pretrained, (sft["model.base"], sft["output_dir"] / "final"))
    tokens = torch.randint(256, (1, 9))
    torch.testing.assert_close(grown(tokens)[..., :256], base(tokens))
    assert grown.chat_format.tokenizer.encode("<think>x</think>") == [256, 120, 257]

    options |= {"trainer.max_steps": 40, "optim.lr": 0.03, "output_dir": tmp_path / "on"}
    model = trained("sft", sft | options | {"model.base": sft["output_dir"] / "final"}).model
    assert model(torch.tensor([[0, 49, 256, 120]]))[0, 1:].argmax(1).tolist() == [256, 120, 257]
    assert model.architecture.vocab_size == 258


def test_records_with_nothing_to_learn_are_named_before_step_1(sft, tmp_path, error_of):
    rows = [{"messages": turns("q", "a")}, {"messages": turns("q")}, {"messages": turns("q", " ")}]
    message = error_of("sft", *flags(sft | {"data.train": write_rows(tmp_path / "x.jsonl", rows)}))
    assert "line 2: it has no assistant turn" in message and "line 3: the reply is empty" in message
    assert not sft["output_dir"].exists()


def test_a_reward_model_is_no_policy(sft, tmp_path, error_of):
    tiny_reward_model().save_pretrained(tmp_path / "rm")
    assert "is a reward model" in error_of("sft", *flags(sft | {"model.base": tmp_path / "rm"}))
