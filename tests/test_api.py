import asyncio
import json
import os
import signal

import datasets
import numpy as np
import pytest
import torch
import yaml
from pytorch_lightning.callbacks import LambdaCallback
from torch.nn import functional as F

from rwkv_rlhf import RewardModel, TrainingError, UserError, train
from tests.helpers import assert_same_weights, demo_rows, run, summary, write_rows
from tests.methods.test_methods import MIXED


def without_data(options):
    return {
        name: value for name, value in options.items() if name not in ("data.train", "data.val")
    }


def vowels(completions):
    return [sum(map(text.count, "aeiou")) - len(text) / 4 for text in completions]


@pytest.mark.parametrize("wrap", [list, datasets.Dataset.from_list, iter])
def test_rows_in_memory_train_as_their_file_does(rm, baseline, wrap):
    rows = demo_rows("pairs", 28)
    result = train(
        "rm", options=without_data(rm), train_data=wrap(rows[:21]), val_data=wrap(rows[21:])
    )
    assert_same_weights(rm["output_dir"], baseline("rm", rm))
    assert result.final == rm["output_dir"] / "final" and result.summary == summary(
        rm["output_dir"]
    )
    assert RewardModel.from_pretrained(result.final).scale == result.summary["val/reward_std"]


def test_options_are_nested_or_dotted_and_win_over_the_config(sft, tmp_path):
    (tmp_path / "config.yaml").write_text("seed: 3\noptim: {weight_decay: 0.5, warmup: 2}")
    options = without_data(sft) | {"optim": {"warmup": np.int64(4), "betas": (0.5, 0.6)}}
    train("sft", tmp_path / "config.yaml", options, train_data=sft["data.train"])
    stored = yaml.safe_load((sft["output_dir"] / "config.yaml").read_text())
    assert stored["seed"] == 3 and stored["data"]["train"] == [str(sft["data.train"])]
    assert [stored["optim"][name] for name in ("weight_decay", "warmup", "betas")] == [
        0.5,
        4,
        [0.5, 0.6],
    ]


def test_an_async_reward_works_where_an_event_loop_is_running(grpo, baseline):
    async def slow_vowels(completions):
        await asyncio.sleep(0)
        return vowels(completions)

    async def notebook_cell():
        options = {name: value for name, value in grpo.items() if name != "reward.function"}
        train("grpo", options=options, reward_functions=[slow_vowels])

    asyncio.run(notebook_cell())
    assert_same_weights(grpo["output_dir"], baseline("grpo", grpo))


def test_a_function_of_a_module_is_stored_by_name(grpo, baseline, tmp_path, monkeypatch):
    expected = baseline("grpo", grpo)
    (tmp_path / "rewards.py").rename(tmp_path / "my_rewards.py")
    monkeypatch.syspath_prepend(tmp_path)
    del grpo["reward.function"]
    train("grpo", options=grpo, reward_functions=__import__("my_rewards").vowels)
    config = grpo["output_dir"] / "config.yaml"
    assert yaml.safe_load(config.read_text())["reward"]["function"] == ["my_rewards:vowels"]
    run("grpo", {"config": config, "output_dir": tmp_path / "again"})
    assert_same_weights(tmp_path / "again", expected)


def test_ctrl_c_saves_and_a_resume_asks_for_what_could_not_be_stored(grpo, baseline, error_of):
    def press_ctrl_c(trainer, *_):
        if trainer.global_step == 2:
            os.kill(os.getpid(), signal.SIGINT)

    expected, handler = baseline("grpo", grpo), signal.getsignal(signal.SIGINT)
    del grpo["reward.function"], grpo["data.train"]
    objects = {
        "train_data": demo_rows("prompts", 21),
        "reward_functions": [lambda completions: vowels(completions)],
        "callbacks": [LambdaCallback(on_train_batch_end=press_ctrl_c)],
    }
    with pytest.raises(KeyboardInterrupt, match="step-000002"):
        train("grpo", options=grpo, **objects)
    assert signal.getsignal(signal.SIGINT) is handler
    assert "<lambda passed from Python>" in (grpo["output_dir"] / "config.yaml").read_text()

    message = error_of("grpo", f"--output_dir={grpo['output_dir']}", "--resume=auto")
    assert all(name in message for name in ("data.train was <list", "reward.function was <lambda"))
    grpo["resume"] = "auto"
    with pytest.raises(UserError, match=r"reward\.function was <lambda"):
        train("grpo", options=grpo, **objects | {"reward_functions": None})
    train("grpo", options=grpo, **objects)
    assert_same_weights(grpo["output_dir"], expected)


def test_a_second_ctrl_c_is_a_keyboard_interrupt(sft):
    def press_twice(*_):
        for _ in range(2):
            os.kill(os.getpid(), signal.SIGINT)

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train("sft", options=sft, callbacks=LambdaCallback(on_train_batch_end=press_twice))
    assert signal.getsignal(signal.SIGINT) is handler


def clipped_surrogate(log_probs, old_log_probs, advantages):
    ratio = torch.exp(log_probs - old_log_probs)
    return -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


def dpo_loss(chosen_log_probs, rejected_log_probs, ref_chosen_log_probs, ref_rejected_log_probs):
    chosen, rejected = (
        chosen_log_probs - ref_chosen_log_probs,
        rejected_log_probs - ref_rejected_log_probs,
    )
    return F.softplus(0.1 * (rejected - chosen))


LOSSES = {
    "sft": lambda log_probs: -log_probs,
    "rm": lambda chosen_rewards, rejected_rewards: F.softplus(rejected_rewards - chosen_rewards),
    "dpo": dpo_loss,
    "ppo": clipped_surrogate,
    "grpo": clipped_surrogate,
}


@pytest.mark.parametrize("command", LOSSES)
def test_a_custom_loss_takes_the_place_of_the_objective(request, baseline, tmp_path, command):
    options = request.getfixturevalue(command) | {
        "trainer.max_steps": 2,
        "optim.name": "sgd",
        "optim.lr": 0.1,
    }
    if command in ("rm", "dpo"):
        options["data.train"] = write_rows(tmp_path / "mixed.jsonl", MIXED)
    if command == "grpo":
        options["grpo.kl_coef"] = 0
    train(command, options=options, loss=LOSSES[command])
    assert_same_weights(options["output_dir"], baseline(command, options), atol=1e-6)

    train(
        command,
        options=options | {"overwrite": True},
        loss=lambda **inputs: 0 * sum(inputs.values()),
    )
    name = "train/policy_loss" if command in ("ppo", "grpo") else "train/loss"
    assert summary(options["output_dir"])[name] == 0


@pytest.mark.parametrize("hook", ["on_train_start", "on_validation_start"])
def test_a_stop_iteration_within_a_step_is_not_taken_for_the_end_of_the_data(sft, hook):
    def exhaust(trainer, module):
        calls = iter([lambda: next(iter([]))])  # only once, so that a fault cannot hang the test
        module.backbone.ln_out.register_forward_hook(lambda *_: next(calls, lambda: None)())

    with pytest.raises(RuntimeError, match=r"(generator|validate_batch) raised StopIteration"):
        train("sft", options=sft, callbacks=[LambdaCallback(**{hook: exhaust})])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "stf"}, "Did you mean sft"),
        ({"options": {"learning_rate": 1}}, "Did you mean optim.lr"),
        ({"options": {"optim.lr": "fast"}}, "optim.lr cannot be fast"),
        ({"options": {"seed": object()}}, "seed cannot be a object"),
        ({"options": {"data.train": "a.jsonl"}}, "not both"),
        ({"reward_functions": [vowels]}, "sft takes no reward_functions"),
        ({"train_data": {"text": ["a"]}}, "a list of dicts"),
        ({"train_data": [{"text": "a"}, 5]}, "must be a dict"),
        ({"train_data": []}, "no record"),
        ({"loss": lambda logits: logits}, "needs logits"),
        ({"loss": lambda log_probs: log_probs.mean()}, "Leave the mean"),
        ({"loss": lambda log_probs: log_probs.detach()}, "no gradient"),
    ],
)
def test_mistakes_raise(sft, arguments, message):
    arguments = {"method": "sft", "train_data": demo_rows("replies", 4)} | arguments
    with pytest.raises(UserError, match=f"(?i){message}"):
        train(**arguments | {"options": without_data(sft) | arguments.get("options", {})})


def test_a_run_that_fails_raises(grpo):
    del grpo["reward.function"]
    with pytest.raises(TrainingError, match="ZeroDivisionError"):
        train("grpo", options=grpo, reward_functions=lambda prompts: 1 / 0)
    stored = json.loads(
        (grpo["output_dir"] / "checkpoints/step-000000/checkpoint.json").read_text()
    )
    assert stored["step"] == 0
