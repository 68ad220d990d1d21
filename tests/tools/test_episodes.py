import sqlite3
import threading

import pytest
import torch

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.errors import RewardError, UserError
from rwkv_rlhf.generation import Engine
from rwkv_rlhf.generation.replies import as_example, as_record
from rwkv_rlhf.models import load_backbone_mmap
from rwkv_rlhf.models.log_probs import compute_log_probs, pack_examples
from rwkv_rlhf.models.parameters import materialize
from tests.generation.helpers import engine_of
from tests.helpers import VERSIONS, answered, tiny_rwkv, tiny_transformer
from tests.tools.helpers import END, NEXT, call, episodes_of, scripted_episode, toolset_of

UNEVEN = {"stop_tokens": list(range(1, 50)), "temperature": 1.0}


class Talk:
    """It answers any turn, and ends the episode after about one in four."""

    def reset(self, seed):
        return f" ({seed % 100})"

    def step(self, action):
        return f"{len(action)} letters", len(action), len(action) % 4 == 3


@pytest.mark.parametrize("steps", [1, 8])
@pytest.mark.parametrize("version", [*VERSIONS, "transformer"])
def test_each_token_is_read_once_and_training_sees_what_was_sampled(version, steps, tmp_path):
    if version == "transformer":
        tiny_transformer(tmp_path)
        model, steps = (
            materialize(load_backbone_mmap(tmp_path), torch.device("cpu"), torch.float32),
            1,
        )
    else:
        model = tiny_rwkv(version)
    engine = engine_of(model, slots=3, steps=steps)
    episodes = episodes_of(engine, toolset_of(environment=Talk), samples=6, **UNEVEN)
    assert len({len(episode.turns) for episode in episodes}) > 2
    put_in = sum(episode.loss_mask.count(False) for episode in episodes)
    assert engine.prefiller.tokens_read == len(episodes[0].prompt_tokens) + put_in

    batch = pack_examples([as_example(answered(Record("q", ()), episodes))], model.device)
    sampled = [value for episode in episodes for value in episode.log_probs]
    assert compute_log_probs(model, batch).log_probs.tolist() == pytest.approx(sampled, abs=1e-4)


def test_slots_and_the_order_of_answers_change_no_episode():
    model, toolset = tiny_rwkv(), toolset_of(environment=Talk)
    few, many = (
        episodes_of(engine_of(model, slots), toolset, ["a", "b", "c"], 3, **UNEVEN)
        for slots in (1, 64)
    )
    assert [each.token_ids for each in few] == [each.token_ids for each in many]
    assert len({each.prompt for each in few}) == 3  # a group shares its seed


def test_the_others_decode_to_their_end_during_a_slow_call():
    """The slow call returns only when they have, so an engine that waited for it would fail."""
    others_ended = threading.Semaphore(0)

    class Slow:
        def reset(self, prompt):
            self.is_slow, self.turns = prompt == "slow", 0

        def step(self, action):
            self.turns += 1
            if self.is_slow:
                return "", all(others_ended.acquire(timeout=10) for _ in range(5)), True
            if self.turns == 3:
                others_ended.release()
            return "go on", None, self.turns == 3

    engine, prompts = engine_of(tiny_rwkv(), slots=1), ["slow", *"abcde"]
    slow, *others = episodes_of(engine, toolset_of(environment=Slow), prompts, **UNEVEN)
    assert slow.reward == 1 and [len(each.turns) for each in others] == [5] * 5


def test_calls_at_a_time_are_bounded():
    running, most, all_met = [], [], threading.Barrier(2, timeout=10)

    class Counting:
        def step(self, action):
            running.append(self)
            most.append(len(running))
            all_met.wait()
            running.remove(self)
            return "", 0, True

    toolset = toolset_of(environment=Counting, concurrency=2)
    episodes_of(Engine(tiny_rwkv()), toolset, samples=8, **UNEVEN)
    assert max(most) == 2


def test_an_environment_in_trls_style(monkeypatch):
    class Counter:
        def reset(self, target, **row):
            self.count, self.target = 0, target
            return f" Reach {target}."

        async def increment(self, by: int):
            """Adds to the count."""
            self.count += by
            return {"count": self.count}

        def get_reward(self):
            return self.count == self.target

    turn = call("increment", '{"by":2}')
    said, toolset = f"{turn}{turn}{NEXT} Done.{END}", toolset_of(environment=Counter)
    episode = scripted_episode(monkeypatch, toolset, said, columns={"target": 4})
    assert list(toolset.tools) == ["increment"] and b"User: q Reach 4." in bytes(
        episode.prompt_tokens
    )
    assert [turn.content for turn in episode.turns[1:3]] == ['{"count": 2}', '{"count": 4}']
    assert (episode.reward, episode.environment.count) == (1, 4)
    with pytest.raises(UserError, match=r"reset needs target.*Did you mean targets"):
        toolset.environment.check_columns(["targets"])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda *_: 1 / 0, "step raised ZeroDivisionError"),
        (lambda *_: "text", r"must return \(observation, reward, done\)"),
        (lambda *_: ("", float("nan"), True), "gave the reward nan"),
        (lambda *_: threading.Event().wait(5), "step took longer than tools.timeout"),
    ],
)
def test_a_fault_of_the_environment_is_not_the_models(step, message):
    toolset = toolset_of(
        environment=type("Broken", (), {"step": step}), timeout=1.5 if "longer" in message else 30
    )
    with pytest.raises(RewardError, match=message):
        episodes_of(Engine(tiny_rwkv()), toolset, samples=3, **UNEVEN)


def test_episodes_with_questions_of_their_own():
    class Random:
        numbers = iter(range(9))

        def reset(self):
            return f" {next(self.numbers)}"

    episodes = episodes_of(Engine(tiny_rwkv()), toolset_of(environment=Random), samples=2, **UNEVEN)
    group = answered(Record("q", ()), episodes)
    assert {turns[0].content for turns in as_record(group).responses} == {"q 0", "q 1"}
    for sequence, episode in zip(as_example(group).sequences(), episodes, strict=True):
        assert sequence[:, 0].tolist() == [*episode.prompt_tokens, *episode.token_ids]
        assert sequence[:, 1].sum() == len(episode.log_probs)


def test_an_instance_keeps_to_one_thread_and_is_closed():
    class Database:
        def reset(self):
            self.connection, self.is_closed = sqlite3.connect(":memory:"), False

        def step(self, action):
            return {(0, 1): self.connection.execute("select 1").fetchone()}, None, False

        def close(self):
            self.is_closed = not self.connection.close()

    toolset = toolset_of(environment=Database, max_turns=3)
    episodes = episodes_of(Engine(tiny_rwkv()), toolset, samples=8, **UNEVEN)
    assert not toolset.tools and all(each.environment.is_closed for each in episodes)
    assert episodes[0].turns[1].content == "{(0, 1): (1,)}"


def test_an_episode_that_is_cut_off_before_any_step_has_a_score(monkeypatch):
    episode = scripted_episode(monkeypatch, toolset_of(environment=Talk), "", max_new_tokens=4)
    assert (episode.finish_reason, episode.reward) == ("length", 0)
