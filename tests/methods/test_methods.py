"""Rankings, ensembles, DPO and GRPO, and backbones of other kinds."""

import math

import pytest
import torch
import transformers
from torch.nn import functional as F

from rwkv_rlhf import RWKV, RewardModel
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.methods.dpo.module import DPOModule
from rwkv_rlhf.options.reward_sources import RewardOptions
from rwkv_rlhf.rewards.weighted import WeightedReward
from tests.helpers import (
    assert_same_weights,
    demo_rows,
    final_weights,
    metrics,
    run,
    saved,
    summary,
    tiny_rwkv,
    tiny_transformer,
    trained,
    write_rows,
)
from tests.ranks import on_ranks
from tests.rewards.test_sources import GROUPS

MIXED = [
    {"prompt": "p", "ranking": ["a", "bb", "c"]},
    {"prompt": "q", "response_a": "d", "response_b": "e", "label": "tie"},
    {"prompt": "r", "chosen": "f", "rejected": "g", "probability": 0.8},
]


@pytest.mark.parametrize("ranking", ["pairs", "plackett_luce"])
def test_rankings_ties_and_soft_labels_weigh_a_record_each(rm, tmp_path, ranking):
    data = write_rows(tmp_path / "mixed.jsonl", MIXED)
    model = trained(
        "rm", rm | {"data.val": data, "rm.ranking": ranking, "trainer.max_steps": 0}
    ).model
    three, tie, soft = (
        model.score(*x) for x in (("p", ["a", "bb", "c"]), ("q", ["d", "e"]), ("r", ["f", "g"]))
    )
    subsets = (
        [three, three[1:]] if ranking == "plackett_luce" else [three[:2], three[::2], three[1:]]
    )
    losses = [sum(F.cross_entropy(x, torch.tensor(0)) for x in subsets) / len(subsets)]
    losses += [
        F.cross_entropy(tie, torch.tensor([0.5, 0.5])),
        F.cross_entropy(soft, torch.tensor([0.8, 0.2])),
    ]
    found = summary(rm["output_dir"])
    assert found["val/loss"] == pytest.approx(sum(losses).item() / 3, abs=1e-5)
    right = sum(three[i] > three[j] for i, j in ((0, 1), (0, 2), (1, 2))) / 3 + (soft[0] > soft[1])
    assert found["val/accuracy"] == pytest.approx(right.item() / 2)
    assert found["val/longer_wins"] == pytest.approx(0.5)


def test_the_length_penalty_unties_reward_from_length(rm, tmp_path):
    rows = [
        {"prompt": f"{n}", "chosen": "x" * (n + 6), "rejected": "x" * (n % 5 + 1)}
        for n in range(16)
    ]
    rm |= {"data.train": write_rows(tmp_path / "long.jsonl", rows), "data.batch_size": 16}

    def length_correlation(weight):
        run("rm", rm | {"rm.length_penalty": weight, "trainer.max_steps": 30, "overwrite": True})
        return abs(summary(rm["output_dir"])["train/length_correlation"])

    assert length_correlation(0) > 0.6 and length_correlation(10) < 0.3


def test_an_ensemble_of_heads_is_stored_levelled_and_can_be_pessimistic(rm):
    run("rm", rm | {"rm.heads": 4})
    model = RewardModel.from_pretrained(final := rm["output_dir"] / "final")
    pairs = [(x["prompt"], [x["chosen"], x["rejected"]]) for x in demo_rows("pairs", 28)[21:]]
    tokens = torch.tensor([[0, *b"ab", 0]])
    assert model.score("a", "b").item() == pytest.approx(
        model(tokens, prompt_lengths=[2]).item(), abs=1e-5
    )
    members = model.score_heads([Record(x, tuple(y)) for x, y in pairs], normalize=True)
    assert members.shape == (14, 4) and members.mean(0).abs().max() < 1e-4

    mean, spread = (f("a", ["b c", "c"], normalize=True) for f in (model.score, model.spread))
    wary = WeightedReward(RewardOptions(model=[str(final)], ensemble="mean_less_spread"), [])
    assert wary(GROUPS[:1]).tolist() == pytest.approx((mean - spread).tolist(), abs=1e-5)
    least = WeightedReward(RewardOptions(model=[str(final)] * 2, ensemble="min"), [])(GROUPS[:1])
    assert spread.min() > 0 and (least < mean).all()


def test_each_head_learns_from_its_own_records(rm, tmp_path):
    one = write_rows(tmp_path / "one.jsonl", demo_rows("pairs", 1))
    rm |= {"rm.heads": 16, "data.train": one}
    run("rm", rm | {"trainer.max_steps": 0, "output_dir": tmp_path / "start"})
    run("rm", rm)
    before, after = (
        final_weights(x)["pred_reward.weight"] for x in (tmp_path / "start", rm["output_dir"])
    )
    assert 0 < (before != after).any(1).sum() < 16


def test_the_reference_is_computed_once_and_outlasts_a_resume(dpo, tmp_path, monkeypatch):
    dpo |= {"checkpoint.every": 4, "checkpoint.keep": 9}
    module = trained("dpo", dpo)
    assert [name for name, _ in module.named_children()] == ["model"]
    assert metrics(dpo["output_dir"], "train/loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    start = dpo["output_dir"] / "checkpoints/step-000004"
    with monkeypatch.context() as patch:
        patch.delattr(DPOModule, "_log_probs_of_split")
        run("dpo", dpo | {"resume": start, "output_dir": tmp_path / "cached"})
    (cached,) = dpo["data.cache_dir"].glob("reference-*")
    cached.unlink()
    run("dpo", dpo | {"resume": start, "output_dir": tmp_path / "again"})
    for name in ("cached", "again"):
        assert_same_weights(tmp_path / name, dpo["output_dir"])


@pytest.mark.parametrize("loss", ["dpo", "ipo", "simpo", "orpo"])
def test_each_preference_loss_learns_with_rankings_and_ties(dpo, tmp_path, loss):
    data = write_rows(tmp_path / "mixed.jsonl", MIXED)
    run(
        "dpo",
        dpo | {"data.train": data, "data.val": data, "dpo.loss": loss, "trainer.max_steps": 25},
    )
    losses = metrics(dpo["output_dir"], "train/loss")
    assert losses[-1] < losses[0] and summary(dpo["output_dir"])["val/accuracy"] > 0.8


def test_grpo_raises_the_reward(grpo):
    run("grpo", grpo | {"grpo.samples": 8, "trainer.max_steps": 20, "optim.lr": 0.01})
    scores = metrics(grpo["output_dir"], "train/score")
    assert scores[-1] > scores[0] + 1 and metrics(grpo["output_dir"], "train/kl")[0] == 0


@pytest.mark.parametrize("kind", ["lora", "state"])
@pytest.mark.parametrize("method", ["rm", "ppo", "dpo", "grpo"], indirect=True)
def test_every_method_takes_every_adapter(method, kind):
    command, options = method
    run(command, options | {"adapter.kind": kind})
    base, final = map(
        RWKV.from_pretrained, (options["model.base"], options["output_dir"] / "final")
    )
    tokens = torch.randint(256, (1, 9))
    assert torch.equal(base.emb.weight, final.emb.weight) and not torch.equal(
        base(tokens), final(tokens)
    )


@pytest.mark.parametrize("backbone", ["5", "6", "qwen3", "llama with LoRA"])
@pytest.mark.parametrize("method", ["rm", "sft", "ppo", "dpo", "grpo"], indirect=True)
@pytest.mark.slow
def test_every_method_takes_every_backbone(method, tmp_path, backbone):
    command, options = method
    if backbone.isdigit():
        options["model.base"] = saved(tiny_rwkv(int(backbone)), tmp_path / "other.pth")
    else:
        tiny_transformer(tmp_path / "other", backbone.split()[0])
        options |= {
            "model.base": tmp_path / "other",
            "adapter.kind": "lora" if "LoRA" in backbone else None,
        }
    live, tokens = trained(command, options).backbone, torch.randint(256, (1, 9))
    found = summary(options["output_dir"])
    assert found["train/grad_norm"] > 0
    if command in ("ppo", "grpo"):
        assert found["train/sampler_gap"] < 1e-5
    if not backbone.isdigit() and command != "rm":
        theirs = transformers.AutoModelForCausalLM.from_pretrained(options["output_dir"] / "final")
        torch.testing.assert_close(theirs(tokens).logits, live(tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize("strategy", ["json", "fsdp"])
def test_qwen3_with_adalomo_on_two_ranks(sft, two_ranks, tmp_path, strategy):
    tiny_transformer(tmp_path / "qwen3")
    sft |= {"model.base": tmp_path / "qwen3", "optim.name": "adalomo", "trainer.max_steps": 4}
    run("sft", sft | {"output_dir": tmp_path / "alone"})
    on_ranks(run, "sft", sft | two_ranks(strategy))
    assert_same_weights(sft["output_dir"], tmp_path / "alone", atol=5e-5)
    losses = metrics(sft["output_dir"], "train/loss")
    assert losses[-1] < losses[0]
