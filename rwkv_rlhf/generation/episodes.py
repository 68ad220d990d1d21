"""Generates episodes, which are replies that call tools or talk to an environment.

An episode pauses at the end of a turn and keeps its model state. Its tool calls run on the event
loop while other episodes decode. The model then reads only the results' tokens, so no text is
tokenised or read twice.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import islice
from queue import SimpleQueue
from typing import Any

import numpy as np

from rwkv_rlhf.errors import RewardError, describe_exception
from rwkv_rlhf.generation.decoding.engine import Engine
from rwkv_rlhf.generation.decoding.requests import Episode, Request
from rwkv_rlhf.options.generation import MAX_PROMPT_TOKENS, SamplingOptions
from rwkv_rlhf.support import event_loop
from rwkv_rlhf.text import ChatFormat, Message, Text
from rwkv_rlhf.text.messages import ToolCall, Turns, as_json, as_messages
from rwkv_rlhf.text.tool_calls import parse_turn
from rwkv_rlhf.tools import Toolset
from rwkv_rlhf.tools.environment import Instance

_EPISODES_A_SLOT = 4  # each holds a state while its tool runs
_ANY_QUESTION = (Message("user", "?"),)  # a later turn opens as the answer to any question does


@dataclass(eq=False)
class _Running:
    """An episode that is under way."""

    request: Request
    seed: Sequence[int]
    episode: Episode
    instance: Instance | None = None
    model_turns: int = 0


class EpisodeRunner:
    """Runs multi-turn episodes on the engine, and calls tools or the environment between turns.

    It serves a single `run`. The chat format must already include the toolset's definitions.
    """

    def __init__(
        self,
        engine: Engine,
        toolset: Toolset,
        options: SamplingOptions,
        chat_format: ChatFormat,
        max_prompt_tokens: int = MAX_PROMPT_TOKENS,
    ) -> None:
        self.engine, self.toolset, self.options = engine, toolset, options
        self.chat_format, self.max_prompt_tokens = chat_format, max_prompt_tokens
        self.decoding: dict[Request, _Running] = {}  # keyed by the request for the current turn
        self._waiting: dict[Future[Any], Callable[[Any], None]] = {}  # each with its callback
        self._answered: SimpleQueue[Future[Any]] = SimpleQueue()
        self._finished: list[Request] = []
        self._failure: RewardError | None = None

    def run(self, requests: Iterable[Request]) -> Generator[list[Request], None, None]:
        """Runs an `Episode` for each seed, and yields lists of the requests as they finish."""
        unstarted = (running for request in requests for running in _as_episodes(request))
        upcoming = deque(islice(unstarted, 1))

        def expects_more() -> bool:
            return bool((upcoming or self._waiting) and not self._failure)

        try:
            for turns in self.engine.run([], self.options, self.chat_format, expects_more):
                if self._failure:  # the engine must reach its end, as other ranks may wait for it
                    continue
                for turn in turns:
                    self._end_turn(self.decoding.pop(turn), turn)
                limit = _EPISODES_A_SLOT * self.engine.slots + self.toolset.options.concurrency
                while upcoming and len(self.decoding) + len(self._waiting) < limit:
                    self._start(upcoming.pop())
                    upcoming += islice(unstarted, 1)
                self._take_answers()
                finished, self._finished = self._finished, []
                yield finished
        finally:
            for future in self._waiting:
                future.cancel()
        if self._failure:
            raise self._failure

    def _when_done(self, work: Callable[[], Awaitable[Any]], then: Callable[[Any], None]) -> None:
        async def when_free() -> Any:
            async with self.toolset.semaphore:
                return await work()

        future = event_loop.submit(when_free())
        self._waiting[future] = then
        future.add_done_callback(self._answered.put)

    def _take_answers(self) -> None:
        """Handles finished tool and environment calls, blocking only if nothing else can run."""
        try:
            while not self._answered.empty() or (
                self._waiting and self.engine.is_idle and not self._finished
            ):
                future = self._answered.get()
                self._waiting.pop(future)(future.result())
        except RewardError as error:
            self._failure = error
        except Exception as error:  # for example, a chat template may reject a tool's result
            self._failure = RewardError(f"An episode cannot continue: {describe_exception(error)}.")

    def _start(self, running: _Running) -> None:
        request, environment = running.request, self.toolset.environment
        if not environment:
            self._after_reset(running, (None, ""))
            return
        seed = task_seed(running.seed[:-1])
        row = {"prompt": as_json(request.prompt), "seed": seed, **(request.columns or {})}
        self._when_done(
            partial(environment.reset, row, self.toolset.only_thread),
            partial(self._after_reset, running),
        )

    def _after_reset(self, running: _Running, result: tuple[Instance | None, str]) -> None:
        episode = running.episode
        running.instance, text = result
        episode.environment = running.instance.value if running.instance else None
        if text:
            episode.prompt = _added_to_question(episode.prompt, text)
            episode.prompt_tokens = self.chat_format.encode_prompt(episode.prompt, True)
            if len(episode.prompt_tokens) > self.max_prompt_tokens:
                raise RewardError(
                    f"With the text from reset, a prompt has {len(episode.prompt_tokens):,} "
                    f"tokens, and there is room for {self.max_prompt_tokens:,}. Shorten it; or in "
                    "training, raise data.max_length."
                )
        self._submit(running, Request(episode.prompt_tokens, [running.seed], episode.prompt))

    def _submit(self, running: _Running, turn: Request) -> None:
        turn.pause = True
        turn.max_new_tokens = self.options.token_limit(self.chat_format.thinking) - len(
            running.episode.token_ids
        )
        self.decoding[turn] = running
        self.engine.submit(turn)

    def _end_turn(self, running: _Running, turn: Request) -> None:
        episode, (reply,) = running.episode, turn.replies
        episode.text = reply.text
        episode.token_ids += reply.token_ids
        episode.log_probs += reply.log_probs
        episode.loss_mask += [True] * len(reply.token_ids)
        running.model_turns += 1
        message, calls = parse_turn(reply.text, self.toolset.tools if reply.stopped else ())
        episode.turns += (message,)
        episode.transcript.append(reply.text)
        environment = self.toolset.environment
        if not reply.stopped or (calls and running.model_turns == self.toolset.options.max_turns):
            self._finish(running, stopped=False)
        elif calls:
            work = partial(self._run_calls, calls, running.instance)
            self._when_done(work, partial(self._after_calls, running, turn, calls))
        elif environment and running.instance and environment.has_step:
            step = partial(environment.step, running.instance, reply.text)
            self._when_done(step, partial(self._after_step, running, turn))
        else:
            self._finish(running, stopped=True)

    async def _run_calls(self, calls: list[ToolCall | str], instance: Instance | None) -> list[Any]:
        """Runs one turn's tool calls in order, since each may change the environment."""
        return [await self.toolset.run_call(call, instance) for call in calls]

    def _after_calls(
        self, running: _Running, turn: Request, calls: list[ToolCall | str], results: list[Any]
    ) -> None:
        messages = []
        for call, (result, is_error) in zip(calls, results, strict=True):
            running.episode.tool_calls += 1
            running.episode.tool_errors += is_error
            text = self.toolset.format_result(result, self.chat_format.tokenizer)
            messages.append(Message("tool", text, name="" if isinstance(call, str) else call.name))
        self._continue(running, turn, tuple(messages))

    def _after_step(self, running: _Running, turn: Request, result: Any) -> None:
        observation, reward, done = result
        _add_reward(running.episode, reward)
        if done or running.model_turns == self.toolset.options.max_turns:
            self._finish(running, stopped=done)
            return
        text = self.toolset.format_result(observation, self.chat_format.tokenizer)
        self._continue(running, turn, (Message("user", text),))

    def _continue(self, running: _Running, turn: Request, messages: Turns) -> None:
        episode, chat_format = running.episode, self.chat_format
        tokens = chat_format.renderer.encode_continuation(
            turn.replies[0].token_ids, messages, chat_format.thinking
        )
        if len(episode.token_ids) + len(tokens) >= self.options.token_limit(
            self.chat_format.thinking
        ):
            self._finish(running, stopped=False)
            return
        episode.token_ids += tokens
        episode.loss_mask += [False] * len(tokens)
        episode.turns += messages
        episode.transcript += [f"[{message.role}] {message.content}" for message in messages]
        self._submit(running, Request(tokens, [running.seed], _ANY_QUESTION, turn.paused[0]))

    def _finish(self, running: _Running, stopped: bool) -> None:
        def end(reward: float | None) -> None:
            _add_reward(running.episode, reward)
            running.episode.finish_reason = "stop" if stopped else "length"
            if all(reply.finish_reason for reply in running.request.replies):
                self._finished.append(running.request)

        if (environment := self.toolset.environment) and running.instance:
            if environment.has_step and not stopped:  # an unscored episode would not be trained
                _add_reward(running.episode, 0.0)
            self._when_done(partial(environment.end, running.instance), end)
        else:
            end(None)


def run_requests(
    engine: Engine,
    requests: Iterable[Request],
    options: SamplingOptions,
    chat_format: ChatFormat,
    toolset: Toolset | None,
    max_prompt_tokens: int = MAX_PROMPT_TOKENS,
) -> Generator[list[Request], None, None]:
    """Generates replies, and yields lists of the requests as they finish.

    With a toolset, the model's tool calls are run and each reply is an `Episode`.
    """
    if not toolset:
        return engine.run(requests, options, chat_format)
    return EpisodeRunner(engine, toolset, options, chat_format, max_prompt_tokens).run(requests)


def task_seed(prompt_seed: Sequence[int]) -> int:
    """Derives the seed for the environment's `reset` from a prompt's seed.

    All episodes of one prompt share it, so that they are compared on the same task.
    """
    return int(np.random.SeedSequence(prompt_seed).generate_state(1)[0])


def _as_episodes(request: Request) -> list[_Running]:
    episodes = [Episode(prompt=request.prompt, prompt_tokens=request.tokens) for _ in request.seeds]
    request.replies = [*episodes]
    return [_Running(request, *pair) for pair in zip(request.seeds, episodes, strict=True)]


def _added_to_question(prompt: Text, text: str) -> Turns:
    turns = list(as_messages(prompt, "user"))
    asked = [index for index, turn in enumerate(turns) if turn.role == "user"]
    if not asked:
        return (*turns, Message("user", text))
    turns[asked[-1]] = turns[asked[-1]]._replace(content=turns[asked[-1]].content + text)
    return tuple(turns)


def _add_reward(episode: Episode, reward: float | None) -> None:
    if reward is not None:
        episode.reward = (episode.reward or 0.0) + reward
