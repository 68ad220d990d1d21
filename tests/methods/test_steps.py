import json

import numpy as np
import pytest
import torch

from rwkv_rlhf import RewardModel
from rwkv_rlhf.cli import main
from rwkv_rlhf.methods.ppo.module import PPOModule
from rwkv_rlhf.models.reward import scoring
from rwkv_rlhf.objectives import ppo as objectives
from tests.helpers import flags, run, summary, tiny_rwkv, write_rows


def solutions(count, seed):
    """A step is wrong if it ends in ?. Some hold a newline of their own."""
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        labels = (rng.random(rng.integers(1, 5)) < 0.7).tolist()
        steps = [str(rng.choice(["a", "b c", "d\ne"])) + "?."[label] for label in labels]
        rows.append({"prompt": f"{seed} {number}", "completions": steps, "labels": labels})
    return rows


@pytest.fixture
def steps(rm, tmp_path):
    return rm | {
        "data.train": write_rows(tmp_path / "steps.jsonl", solutions(21, 0)),
        "data.val": write_rows(tmp_path / "val_steps.jsonl", solutions(12, 1)),
    }


@pytest.fixture
def folder(steps, baseline):
    return baseline("rm", steps | {"trainer.max_steps": 30})


def test_it_learns_and_each_step_weighs_the_same(folder, steps, capsys):
    model, found = RewardModel.from_pretrained(folder / "final"), summary(folder)
    losses = []
    for row in solutions(12, 1):
        chances = model.score_steps(row["prompt"], row["completions"])
        losses += chances.where(torch.tensor(row["labels"]), 1 - chances).log().neg().tolist()
    assert found["val/loss"] == pytest.approx(np.mean(losses), abs=1e-5)
    assert found["val/first_error_f1"] == found["val/accuracy"] == 1 > found["val/correct_steps"]
    capsys.readouterr()
    options = {"model": folder / "final", "data": steps["data.val"], "json": True, "report": None}
    for threshold, f1 in ((0.5, 1), (0, 0)):
        run("eval", options | {"step_threshold": threshold})
        assert json.loads(capsys.readouterr().out)["first_error_f1"] == f1


def test_a_step_is_scored_by_what_precedes_it_and_a_reply_by_its_worst(folder, capsys, monkeypatch):
    model, reply = RewardModel.from_pretrained(folder / "final"), "a.\n\nb c?\na."
    chances = model.score_steps("q", reply)
    alone = [model.score_steps("q", ["a.", "b c?", "a."][:end])[-1] for end in (1, 2, 3)]
    torch.testing.assert_close(chances, torch.stack(alone))
    assert chances.argmin() == 1
    capsys.readouterr()
    monkeypatch.setattr(scoring, "TOKENS", 5)  # so that it is read in pieces
    main(
        [
            "score",
            f"--model={folder}/final",
            "--prompt=q",
            f"--response={reply}",
            "--response=",
            "--json",
        ]
    )
    found = json.loads(capsys.readouterr().out)
    assert found["step_scores"][0] == pytest.approx(chances.tolist(), abs=1e-5)
    assert found["scores"] == [min(own) for own in found["step_scores"]]


def test_steps_after_the_first_error_can_be_left_out(steps, tmp_path):
    rows = [{"prompt": "q", "completions": ["a", "b", "c"], "labels": [True, False, True]}]
    options = {"data.val": write_rows(tmp_path / "one.jsonl", rows), "trainer.max_steps": 1}
    run("rm", steps | options | {"rm.stop_at_first_error": True, "rm.step_separator": "ки"})
    model = RewardModel.from_pretrained(steps["output_dir"] / "final")
    first, second, _ = model.score_steps("q", "aкиbкиc").tolist()
    expected = -np.log(first * (1 - second)) / 2
    assert summary(steps["output_dir"])["val/loss"] == pytest.approx(expected, abs=1e-5)


def test_math_shepherd_and_prm800k_train(rm, tmp_path):
    text = "Q? Step 1: a {}\nStep 2: b {}"
    shepherd = {"input": text.format("ки", "ки"), "label": text.format("+", "-"), "task": "GSM8K"}
    tried = [{"text": "a", "rating": 1}, {"text": "b", "rating": -1}]
    step = {"completions": tried, "chosen_completion": 0, "human_completion": None}
    prm800k = {
        "question": {"problem": "Q?"},
        "label": {"steps": [step], "finish_reason": "solution"},
    }
    for name, row in (("shepherd", shepherd), ("prm800k", prm800k)):
        path = write_rows(tmp_path / f"{name}.jsonl", [row])
        options = {"data.train": path, "data.val": path, "output_dir": tmp_path / name}
        run("rm", rm | options | {"trainer.max_steps": 1})
        assert summary(tmp_path / name)["val/correct_steps"] == 0.5


@pytest.mark.parametrize("strategy", ["ddp", "json"])
def test_two_ranks_equal_one_and_resume(steps, two_ranks, equal_and_resumable, strategy):
    equal_and_resumable("rm", steps | {"trainer.max_steps": 7}, two_ranks(strategy))


@pytest.mark.parametrize("by_step", [True, False])
def test_ppo_is_paid_at_each_step(folder, ppo, tmp_path, monkeypatch, by_step):
    policy = tiny_rwkv()
    with torch.no_grad():  # it writes only these, so its replies have several steps
        policy.ln_out.weight.zero_()
        policy.head.weight.copy_(-policy.ln_out.bias.sign() * 50)
        policy.head.weight[list(b"a?.\n")] = 0
    policy.save_pretrained(tmp_path / "policy")
    seen, gae, advantages = [], objectives.gae, PPOModule.compute_advantages
    monkeypatch.setattr(objectives, "gae", lambda x, *rest: seen.append(x) or gae(x, *rest))
    monkeypatch.setattr(
        PPOModule, "compute_advantages", lambda *x: seen.append(x[1]) or advantages(*x)
    )
    options = {"model.base": tmp_path / "policy", "reward.function": [], "trainer.max_steps": 1}
    options |= {"reward.model": folder / "final", "reward.weights": [2], "data.template": "plain"}
    run("ppo", ppo | options | {"ppo.step_rewards": by_step})

    model, (rollout, rewards), most_steps = RewardModel.from_pretrained(folder / "final"), seen, 0
    for example, own in zip(rollout.examples, rewards, strict=True):
        prompt = bytes(example.prompt[1:, 0].tolist()).decode()
        for response, paid in zip(example.responses, own, strict=True):
            text = bytes(response[:, 0].tolist()).decode()
            ends = [at for at in range(1, 12) if text[at] == "\n" != text[at - 1]]
            most_steps = max(most_steps, len(ends))
            for end in ends:
                so_far = 2 * model.score(prompt, text[:end], normalize=True) * by_step
                assert float(paid[:end].sum()) == pytest.approx(float(so_far), abs=1e-3)
            whole = 2 * model.score(prompt, text, normalize=True) - 1  # as it never stops
            assert float(paid.sum()) == pytest.approx(float(whole), abs=1e-3)
    assert most_steps > 1


def test_what_needs_another_kind_of_model_says_so(folder, ppo, error_of):
    final = folder / "final"
    assert "each step's score" in error_of("score", f"--model={final}", "--response=a", "--explain")
    options = ppo | {"reward.model": final}
    assert "not a process" in error_of("ppo", *flags(options | {"ppo.critic": "reward"}))
    assert "from ratings" in error_of(
        "ppo", *flags(options | {"reward.attribute_weights": {"a": 1}})
    )
