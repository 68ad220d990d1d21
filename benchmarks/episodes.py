"""Measures what multi-turn episodes and slow tools add to the cost of generation."""

import time
from collections.abc import Callable

import torch

from benchmarks.common import interleaved, report
from benchmarks.reward_step import build
from rwkv_rlhf.generation import Engine, Episode, Request
from rwkv_rlhf.generation.decoding.requests import sample_seeds
from rwkv_rlhf.generation.text_generation import generate_replies
from rwkv_rlhf.options.generation import SamplingOptions
from rwkv_rlhf.options.tools import ToolOptions
from rwkv_rlhf.support.imports import PythonObject
from rwkv_rlhf.text import ChatFormat, WorldTokenizer
from rwkv_rlhf.tools import Toolset

PROMPTS, SAMPLES, PROMPT_TOKENS, TURNS, SLEEP = 8, 8, 64, 8, 0.05
VOCAB = 65536
# The weights are random, so a turn is made to end after 16 tokens on average.
SAMPLING = SamplingOptions(max_new_tokens=2048, temperature=1, stop_tokens=[*range(1, VOCAB, 16)])


def toolset_that_sleeps(seconds: float) -> Toolset:
    """Returns a toolset whose environment sleeps for `seconds` at each turn.

    An environment stands in for a tool, because a random model writes no tool calls. The two are
    scheduled in the same way.
    """

    class Sleeper:
        turns = 0

        def step(self, action: str) -> tuple[str, None, bool]:
            time.sleep(seconds)
            self.turns += 1
            return "The result is 42.", None, self.turns == TURNS

    return Toolset(ToolOptions(environment=PythonObject(Sleeper), max_turns=TURNS))


def episodes() -> None:
    model = build(7, VOCAB).rwkv
    model.chat_format = ChatFormat(WorldTokenizer(), "chat")
    engine, prompts = Engine(model), torch.randint(1, 65530, (PROMPTS, PROMPT_TOKENS)).tolist()

    def rollout(seconds: float, prompts: list[list[int]], samples: int) -> Callable[[], list]:
        def run() -> list[Episode]:
            requests = [
                Request(x, sample_seeds([at], samples), "q") for at, x in enumerate(prompts)
            ]
            toolset = toolset_that_sleeps(seconds)
            generate_replies(engine, requests, SAMPLING, model.chat_format, toolset)
            engine.clear_cache()
            return [reply for request in requests for reply in request.replies]

        return run

    read: list[int] = []
    with model.emb.register_forward_pre_hook(lambda _, given: read.append(given[0].numel())):
        (episode,) = rollout(0, prompts[:1], 1)()
    assert len(episode.turns) == 2 * TURNS - 1
    rows = [("In the episode", PROMPT_TOKENS + len(episode.token_ids)), ("Read", sum(read))]
    report(f"An episode of {TURNS} turns", ("", "Tokens"), rows)

    contenders = {
        "at once": rollout(0, prompts, SAMPLES),
        "asleep": rollout(SLEEP, prompts, SAMPLES),
    }
    seconds, waits = interleaved(contenders, 3), PROMPTS * SAMPLES * TURNS * SLEEP
    added = seconds["asleep"] - seconds["at once"]
    title = f"{PROMPTS * SAMPLES} episodes of {TURNS} turns, whose tool sleeps {SLEEP} s"
    header = ("No sleep, s", "With it, s", "Summed waits, s", "Fraction of those added")
    report(title, header, [(*seconds.values(), waits, added / waits)])
