import json
from itertools import pairwise

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback

from rwkv_rlhf import RWKV, train
from rwkv_rlhf.cli import main
from tests import oracles
from tests.helpers import (
    VERSIONS,
    assert_same_weights,
    demo_rows,
    flags,
    metrics,
    run,
    saved,
    summary,
    tiny_reward_model,
    tiny_rwkv,
    trained,
)
from tests.ranks import on_ranks


@pytest.mark.parametrize("version", VERSIONS)
def test_kl_starts_at_0_the_ratio_at_1_and_the_sampler_agrees(ppo, tmp_path, version):
    ppo |= {"model.base": saved(tiny_rwkv(version), tmp_path / "base.pth")}
    run("ppo", ppo | {"ppo.epochs": 1, "ppo.minibatches": 1, "sampling.temperature": 0.7})
    folder = ppo["output_dir"]
    kl = metrics(folder, "train/kl")
    assert kl[0] == 0 and kl[-1] != 0
    assert max(metrics(folder, "train/ratio_gap")) < 1e-6
    assert max(metrics(folder, "train/sampler_gap")) < 1e-5


def test_what_is_logged(everything):
    run("ppo", everything)
    folder = everything["output_dir"]
    names = """score reward/vowels kl entropy
    policy_clip_fraction value_clip_fraction explained_variance
        reply_length stop_rate sampler_gap sft_loss"""
    expected = {f"train/{name}" for name in names.split()} | {"val/score", "val/kl"}
    expected |= {f"time/{phase}" for phase in ("sample", "score", "measure", "update")}
    assert expected <= summary(folder).keys()
    samples = [json.loads(line) for line in (folder / "samples.jsonl").open()]
    assert [sample["step"] for sample in samples] == sorted([1, 2, 3, 4] * 4)
    assert {sample["prompt"] for sample in samples} <= {
        x["prompt"] for x in demo_rows("prompts", 21)
    }
    assert metrics(folder, "train/kl_coef")[:2] == pytest.approx([0.05, 0.04])


def test_the_critic_starts_as_the_reward_model(ppo, tmp_path):
    model = tiny_reward_model()
    model.offset, model.scale = 1.0, 2.0
    model.save_pretrained(tmp_path / "rm")
    module = trained("ppo", ppo | {"reward.model": tmp_path / "rm", "trainer.max_steps": 0})
    rollout = module.collector.collect(module.sample_for_training([0]))
    (sequence, _) = rollout.examples[0].sequences()
    tokens, kinds = torch.from_numpy(sequence[:-1]).T[:, None]
    before_the_last = rollout.values[0, 0][rollout.loss_mask[0, 0]][-1]
    assert before_the_last == pytest.approx(
        (model(tokens, prompt_mask=kinds).item() - 1) / 2, abs=1e-5
    )


@pytest.mark.slow
def test_the_sft_loss_and_the_entropy_bonus_pull_their_way(everything, tmp_path):
    def last(name, options):
        run("ppo", everything | options | {"overwrite": True})
        return summary(everything["output_dir"])[name]

    assert (
        last("train/sft_loss", {"ppo.sft_coef": 5})
        < last("train/sft_loss", {"ppo.sft_coef": 0}) - 0.1
    )
    alone = {"ppo.sft_data": None}
    assert last("val/entropy", alone | {"ppo.entropy_coef": 5}) > last("val/entropy", alone) + 0.05


@pytest.mark.slow
def test_a_failing_reward_keeps_the_run_and_it_resumes_exactly(everything, tmp_path, error_of):
    everything |= {"trainer.max_steps": 7}  # past the end of the prompts
    run("ppo", everything | {"output_dir": tmp_path / "unbroken"})
    sound = (tmp_path / "rewards.py").read_text()
    fail = (  # two calls are the validation before the first step
        "\ncalls, sound = iter(range(5)), vowels\nvowels = lambda **x: (next(calls), sound(**x))[1]"
    )
    (tmp_path / "rewards.py").write_text(sound + fail)
    message = error_of("ppo", *flags(everything), code=1)
    assert "rewards.py:vowels raised StopIteration" in message and "step-000003" in message

    (tmp_path / "rewards.py").write_text(sound)
    run("ppo", everything | {"resume": "auto"})
    folders = (everything["output_dir"], tmp_path / "unbroken")
    assert_same_weights(*folders)
    for name in ("train/kl_coef", "train/lr", "train/score", "train/value_loss"):
        assert metrics(folders[0], name) == metrics(folders[1], name)
    assert len({(folder / "samples.jsonl").read_text() for folder in folders}) == 1


def run_with_a_silent_rank(options):
    def silence(trainer, module):
        if module.global_rank == 1:
            module.options.sampling.stop_tokens.extend(range(256))

    train("ppo", options=options, callbacks=[LambdaCallback(on_train_start=silence)])


@pytest.mark.parametrize("strategy", ["ddp", "deepspeed_stage_2", "json", "fsdp"])
def test_one_rank_gets_only_empty_replies(ppo, two_ranks, strategy):
    ppo |= {"generation.copy_weights": False}  # so that sharded ranks keep in step
    on_ranks(run_with_a_silent_rank, ppo | two_ranks(strategy))
    replies = [json.loads(line)["reply"] for line in (ppo["output_dir"] / "samples.jsonl").open()]
    assert any(replies[0::2]) and not any(replies[1::2])


@pytest.mark.parametrize(
    ("accumulation", "ranks"), [(1, 1), (3, 1), pytest.param(2, 2, marks=pytest.mark.slow)]
)
def test_the_rate_never_rises_after_the_warm_up(ppo, accumulation, ranks):
    ppo |= {"trainer.accumulate_grad_batches": accumulation, "trainer.devices": ranks}
    ppo |= {"data.max_tokens": 0}  # which keeps the micro-batches apart
    ppo |= {"trainer.max_steps": 10, "optim.warmup": 2}
    on_ranks(run, "ppo", ppo) if ranks == 2 else run("ppo", ppo)
    rates = metrics(ppo["output_dir"], "train/lr")
    assert rates[0] < rates[1] == pytest.approx(0.003) and rates[-1] < 0.0002
    assert all(a >= b for a, b in pairwise(rates[1:]))


def test_a_collapse_to_empty_replies_is_warned_of_once(ppo, tmp_path, capsys):
    (tmp_path / "short.py").write_text("def f(completions): return [-len(x) for x in completions]")
    ppo |= {"reward.function": f"{tmp_path}/short.py:f", "optim.lr": 0.03, "trainer.max_steps": 10}
    run("ppo", ppo)
    assert capsys.readouterr().err.count("may have collapsed") == 1
    assert metrics(ppo["output_dir"], "train/reply_length")[-1] < 1.5


@pytest.mark.parametrize("version", VERSIONS)
def test_live_checkpoint_final_and_export_give_the_same_logits(ppo, tmp_path, version):
    base = tiny_rwkv(version)
    live = trained("ppo", ppo | {"model.base": saved(base, tmp_path / "base.pth")}).model
    tokens, folder = torch.randint(256, (1, 20)), ppo["output_dir"]
    main(["export", f"--model={folder}/final", f"--to={tmp_path}/policy.pth"])
    checkpoint = folder / "checkpoints/step-000004"
    state = torch.load(checkpoint / "state/rank-0.pt")["weights"]

    expected = live(tokens)[0]
    assert (expected - base(tokens)[0]).abs().max() > 0.05
    base.load_state_dict({name: state[f"model.{name}"] for name in base.state_dict()})
    for model in (base, *map(RWKV.from_pretrained, (checkpoint, folder / "final"))):
        assert torch.equal(model(tokens)[0], expected)
    theirs = oracles.rwkv_package_logits(tmp_path / "policy.pth", version, tokens[0].tolist())
    torch.testing.assert_close(theirs, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward.function": None}, "Name a reward"),
        ({"reward.weights": [1, 2]}, "one for each source"),
        ({"ppo.critic": "reward"}, "ppo.critic is reward"),
        ({"ppo.minibatches": 5}, "too few"),
        ({"data.max_length": 12}, "no room"),
        ({"sampling.stop_tokens": [256]}, "below 256"),
        ({"sampling.temperature": 0}, "greater than 0"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(ppo, error_of, change, message):
    assert message in error_of("ppo", *flags(ppo | change))
    assert not ppo["output_dir"].exists()


@pytest.mark.slow
def test_the_demo_trains_what_is_missing_and_gains_by_the_true_rule(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main(["ppo", "--ppo.iterations=16"])
    out, err = capsys.readouterr()
    assert "this is the demo" in err and err.count("is missing") == 2
    assert summary(tmp_path / "runs/demo/rm")["val/accuracy"] > 0.9
    before, after = map(float, out.partition("Mean of 200")[2].split("│")[1:3])
    assert after > before + 2
