"""`RewardModel` in a researcher's own code: `collate`, `score_batch`, `embed`, and mistakes."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from rwkv_rlhf import RWKV, Policy, RewardConfig, RewardModel, UserError, loss_function, train
from rwkv_rlhf.models import load_backbone_mmap
from rwkv_rlhf.models.parameters import materialize
from rwkv_rlhf.models.reward import scoring
from rwkv_rlhf.models.reward.inputs import example_sequences
from tests.helpers import (
    saved,
    tiny_reward_model,
    tiny_rwkv,
    tiny_transformer,
    trained,
    write_rows,
)

ASKED = [{"role": "user", "content": "Why?"}]
ROWS = {
    "text": [
        {"prompt": "2 + 2 = ", "chosen": "4", "rejected": "five, I think"},
        {"question": "Hi", "response_a": "Go away", "response_b": "Hello", "winner": "b"},
    ],
    "chat": [
        {"prompt": ASKED, "chosen": "Because.", "rejected": "No."},
        {side: [*ASKED, {"role": "assistant", "content": side}] for side in ("chosen", "rejected")},
    ],
}


@pytest.mark.parametrize(
    ("kind", "vocab_size", "padding"),
    [("text", 256, "skip"), ("chat", 256, "skip"), ("text", 65536, "skip"), ("text", 256, "embed")],
)
def test_collate_gives_the_tokens_that_rm_trains_on(kind, vocab_size, padding, common, tmp_path):
    base = saved(tiny_rwkv(vocab_size=vocab_size, layers=1), tmp_path / "other.pth")
    length = 16 if padding == "embed" else None
    options = {"model.base": base, "data.train": write_rows(tmp_path / "rows.jsonl", ROWS[kind])}
    options |= {"data.val_fraction": 0, "trainer.max_steps": 0, "rm.padding": padding}
    module = trained("rm", common | options | {"data.max_length": length})
    expected = [example_sequences(x, module.model.args) for x in module.context.data.train]

    new = RewardModel(RewardConfig(padding=padding, max_length=length), RWKV.from_pretrained(base))
    for model in (new, RewardModel.from_pretrained(common["output_dir"] / "final")):
        x_p, x_a, m_p, m_a = model.collate(ROWS[kind])
        for side, (tokens, kinds) in enumerate([(x_p, m_p), (x_a, m_a)]):
            for row, sequences in enumerate(expected):
                found = torch.stack([tokens[row], kinds[row]], 1)
                assert found[: len(sequences[side])].tolist() == sequences[side].tolist()
                assert (found[len(sequences[side]) :, 1] == 2).all()


def test_collate_works_in_worker_processes_and_agrees_with_score():
    model = tiny_reward_model()
    rows = [{"prompt": "Count: ", "ranking": ["1 2 3", "1 2", "x"]}]
    collate = pickle.loads(pickle.dumps(model.collate))
    assert len(pickle.dumps(collate)) < 2000
    (batch,) = DataLoader(rows, collate_fn=collate, num_workers=1)
    scores = model.score("Count: ", rows[0]["ranking"])
    torch.testing.assert_close(model.train_forward(*batch), (scores[[0, 0, 1]], scores[[1, 2, 2]]))
    assert model.tokenizer.decode(batch[0][0, 1:-1].tolist()) == "Count: 1 2 3"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ROWS["text"][0], r"pass \[row\]"),
        ([ROWS["text"][0], {"prompt": "a", "best": "b"}], "index 1: no preferences"),
        ([ROWS["text"][0] | {"tie": True}], "a tie"),
        ([ROWS["text"][0] | {"margin": 2}], "a margin"),
        ([ROWS["text"][0] | {"probability": 0.7}], "a soft label"),
        ([{"prompt": "a", "response": "b", "score": 1}], "one response"),
        (["text"], "must be a dict"),
    ],
)
def test_collate_refuses_what_four_tensors_cannot_hold(rows, message):
    with pytest.raises(UserError, match=message):
        tiny_reward_model().collate(rows)


def test_score_batch_equals_scoring_each_alone():
    model = tiny_reward_model(heads=2)
    prompts, responses = ["a", ASKED, "a"], ["b", "Because.", "cc"]
    alone = torch.cat([model.score(*pair) for pair in zip(prompts, responses, strict=True)])
    torch.testing.assert_close(model.score_batch(prompts, responses), alone)
    whole = [*ASKED, {"role": "assistant", "content": "Because."}]
    torch.testing.assert_close(model.score_batch(None, [whole, whole]), alone[[1, 1]])
    assert model.score_batch([], []).shape == (0,)


@pytest.mark.parametrize("tokens_in_a_pass", [4096, 7])
def test_embed_gives_the_vectors_that_the_head_reads(tokens_in_a_pass, monkeypatch):
    model, responses = tiny_reward_model(), ["a long response", "b"]
    scores = model.score("Why?", responses)
    monkeypatch.setattr(scoring, "TOKENS", tokens_in_a_pass)
    vectors = model.embed("Why?", responses)
    assert vectors.shape == (2, 16) and not vectors.requires_grad
    torch.testing.assert_close(vectors @ model.pred_reward.weight[0], scores)


@pytest.mark.parametrize("backbone", ["rwkv", "transformer"])
def test_a_reward_function_has_its_models_name_and_can_be_pickled(backbone, tmp_path):
    made = tiny_reward_model()
    if backbone == "transformer":
        tiny_transformer(tmp_path / "hf")
        made = RewardModel(RewardConfig(), materialize(load_backbone_mmap(tmp_path / "hf")))
    made.save_pretrained(tmp_path / "helpful/final")
    function = RewardModel.from_pretrained(tmp_path / "helpful/final").as_reward_function()
    copy = pickle.loads(pickle.dumps(function))
    assert (copy.__name__, made.as_reward_function().__name__) == ("helpful", "reward_model")
    rewards = copy(prompts=["a"], completions=["b"], answer=["c"])
    assert rewards == pytest.approx(made.score("a", ["b"]).tolist(), abs=1e-5)


IDS = torch.ones(1, 3, dtype=torch.long)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda rm: rm([[1, 2]]), r"RewardModel.forward, x must be a torch.Tensor, .*tensor\(x\)"),
        (lambda rm: rm.train_forward(IDS, IDS, IDS.numpy(), IDS), r"torch.tensor\(m_p\)"),
        (lambda rm: rm.score(None, ["a"]), "prompt must be a string or a list of dicts"),
        (lambda rm: rm.score(ASKED[0], ["a"]), r"pass \[prompt\]"),
        (lambda rm: rm.score("a", np.array(["b"])), r"responses.tolist\(\)"),
        (lambda rm: rm.score("a", (x for x in "b")), r"list\(responses\)"),
        (lambda rm: rm.score("a", ["b"], normalize="yes"), "True or False"),
        (lambda rm: rm.score(["a", "b"], ["c", "d"]), "score_batch"),
        (lambda rm: rm.score_batch("a", ["b"]), "use score"),
        (lambda rm: rm.score_batch(["a"], ["b", "c"]), "1 prompts and 2 responses"),
        (lambda rm: rm.score_batch(None, ASKED), r"pass \[messages\]"),
        (lambda rm: RewardModel(RewardConfig(), "model.pth"), "RWKV.from_pretrained"),
        (lambda rm: RewardModel(None, rm.rwkv), "RewardConfig"),
        (lambda rm: RewardModel(rm.rwkv, RewardConfig()), "rwkv must be a language model"),
        (lambda rm: RewardModel.from_pretrained(None), "source must be a string or a Path"),
        (lambda rm: rm.rwkv([1, 2]), "RWKV.forward, tokens must be"),
        (lambda rm: loss_function(1.0, 2.0), "In loss_function, preferred must be"),
        (lambda rm: train("rm", options=["a"]), "options must be a dict or None"),
        (lambda rm: Policy.from_pretrained("m", slots="4"), "slots must be an integer or None"),
    ],
)
def test_a_mistake_gets_our_own_message(mistake, message):
    with pytest.raises(UserError, match=message) as raised:
        mistake(tiny_reward_model())
    assert "beartype" not in str(raised.getrepr(style="native")).rpartition("UserError")[2]
    assert raised.value.__context__ is None
