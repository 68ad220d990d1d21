"""What TRL gives a reward function, and what it does with the result."""

import asyncio
import json
import threading

import pytest
import transformers

from rwkv_rlhf import train
from rwkv_rlhf.errors import RewardError
from rwkv_rlhf.options.reward_sources import RewardOptions
from rwkv_rlhf.rewards.source import TrainerState
from rwkv_rlhf.rewards.weighted import WeightedReward
from rwkv_rlhf.support.imports import PythonObject
from tests.helpers import assert_same_weights, metrics
from tests.rewards.test_sources import GROUPS


def reward_of(*functions, **options):
    return WeightedReward(RewardOptions(function=list(map(PythonObject, functions)), **options), [])


@pytest.fixture
def options(grpo):
    return {name: value for name, value in grpo.items() if name != "reward.function"}


def test_async_functions_run_together_on_one_loop_that_lasts():
    loops, both_met = set(), asyncio.Barrier(2)

    async def meet(prompts):
        loops.add(asyncio.get_running_loop())
        await asyncio.wait_for(both_met.wait(), 10)
        return [1] * len(prompts)

    reward = reward_of(meet, meet)

    async def in_a_notebook():
        return reward(GROUPS)

    for scores in (reward(GROUPS), asyncio.run(in_a_notebook())):
        assert scores.tolist() == [2] * 4
    assert len(loops) == 1 and reward.names == ["meet", "meet_2"]


def test_an_async_function_that_hangs_is_cancelled_and_one_that_exits_spares_the_loop():
    cancelled = threading.Event()

    async def hang():
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.set()

    async def leave():
        raise SystemExit(0)

    with pytest.raises(RewardError, match="SystemExit"):
        reward_of(leave)(GROUPS)
    with pytest.raises(RewardError, match=r"longer than reward\.timeout"):
        reward_of(hang, timeout=0.2)(GROUPS)
    assert cancelled.wait(10)


@pytest.mark.parametrize(("overlap", "sizes"), [(False, [4]), (True, [2, 2])])
def test_a_function_gets_the_whole_batch_unless_it_may_overlap(overlap, sizes):
    seen = []

    async def ids(completion_ids, log_extra):
        seen.append(len(completion_ids))
        log_extra("id", completion_ids)
        return [each[0] for each in completion_ids]

    reward_of(ids, overlap=overlap).score_as_they_come([*enumerate(GROUPS)][::-1], None)
    scores = [score for group in GROUPS for score in group.scores]
    assert seen == sizes and [score.total for score in scores] == [1, 2, 3, 0]
    assert [score.extras["id"] for score in scores] == [[1], [2], [3], [0]]


def test_the_state_the_logs_and_each_sources_mean(options):
    states = []

    def length(completion_ids, trainer_state, log_metric, log_extra):
        states.append((trainer_state.global_step, trainer_state.max_steps))
        log_metric("step", trainer_state.global_step)
        log_extra("ids", completion_ids)
        return list(map(len, completion_ids))

    def some(prompts):
        return [3 if index % 2 else None for index in range(len(prompts))]

    summary = train("grpo", options=options, reward_functions=[length, some]).summary
    assert list(dict.fromkeys(states)) == [(step, 4) for step in range(5)]
    assert vars(TrainerState()).keys() <= vars(transformers.TrainerState()).keys()
    assert metrics(options["output_dir"], "train/logged/step") == [0, 1, 2, 3]
    assert summary["train/reward/some"] == 3
    assert summary["train/reward/length"] == summary["train/reply_length"]
    assert summary["train/score"] == summary["train/reply_length"] + 1.5
    sample = json.loads((options["output_dir"] / "samples.jsonl").read_text().splitlines()[0])
    assert len(sample["extra"]["ids"]) == sample["score"]


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_replies_that_nothing_scores_are_left_out_and_counted(request, tmp_path, method, capsys):
    options = request.getfixturevalue(method) | {"reward.function": None, "trainer.max_steps": 3}
    del options["reward.function"]
    options |= {f"{method}.samples": 4, f"{method}.epochs": 1}

    def half(completion_ids):
        return [None if index % 2 else sum(x) % 5 for index, x in enumerate(completion_ids)]

    summary = train(method, options=options, reward_functions=[half]).summary
    assert summary["train/unscored"] == 0.5 and summary["train/grad_norm"] > 0
    assert summary["train/skipped"] == 0 and "scored alike" not in capsys.readouterr().err

    def none(prompts):
        return [None] * len(prompts)

    for name, steps in (("none", 3), ("start", 0)):
        changes = {"output_dir": tmp_path / name, "trainer.max_steps": steps}
        train(method, options=options | changes, reward_functions=[none])
    assert_same_weights(tmp_path / "none", tmp_path / "start")
    assert capsys.readouterr().err.count("no reply has a score") == 1
