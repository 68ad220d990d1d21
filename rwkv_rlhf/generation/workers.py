"""Generates on one device, or on several with a process for each."""

import multiprocessing
import signal
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from rwkv_rlhf.errors import RewardError, UserError
from rwkv_rlhf.generation.decoding.engine import Engine
from rwkv_rlhf.generation.decoding.requests import Reply, Request
from rwkv_rlhf.generation.text_generation import finished_requests
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.frozen import place_frozen
from rwkv_rlhf.options.generation import EngineOptions, SamplingOptions, SearchOptions
from rwkv_rlhf.options.tools import ToolOptions
from rwkv_rlhf.tools import load_toolset

Result = tuple[int, list[Reply]]  # a request's index, and its replies


@dataclass(frozen=True)
class GenerationJob:
    """Everything needed to generate replies to some requests. It is pickled for each worker."""

    load_model: Callable[[torch.device], Backbone]
    requests: Sequence[Request]
    sampling: SamplingOptions
    engine: EngineOptions
    tools: ToolOptions
    search: SearchOptions
    trust_remote_code: bool
    dtype: str  # of the search's model

    def run(self, devices: Sequence[torch.device]) -> Generator[Result, None, None]:
        """Generates on the devices, and yields (request index, replies) in order of completion.

        Each device takes more requests whenever it has free slots.
        """
        if len(devices) == 1:
            yield from self._run_on(devices[0], range(len(self.requests)))
            return
        context = multiprocessing.get_context("spawn")
        taken, workers = context.Value("q", 0), {}
        threads = max(torch.get_num_threads() // len(devices), 1)
        try:
            for device in devices:
                ours, theirs = context.Pipe(duplex=False)
                arguments = (device, taken, theirs, threads)
                (worker := context.Process(target=self._work, args=arguments, daemon=True)).start()
                workers[ours] = worker
                theirs.close()
            yield from _receive(dict(zip(workers, devices, strict=True)))
        finally:
            for worker in workers.values():
                worker.kill()
                worker.join()

    def _run_on(self, device: torch.device, indices: Iterable[int]) -> Iterator[Result]:
        model = self.load_model(device)
        replies = sum(len(request.seeds) for request in self.requests)
        if self.search.model:
            replies = len(self.requests) * self.search.beams * self.search.candidates
        engine, under_way = Engine(model, self.engine, max_replies=replies), {}

        def requests() -> Iterator[Request]:
            for index in indices:
                # A copy, so that its replies are freed once they are handed on.
                under_way[copy := replace(self.requests[index], replies=[])] = index
                yield copy

        for request in self._finish(engine, requests()):
            yield under_way.pop(request), request.replies

    def _finish(self, engine: Engine, requests: Iterable[Request]) -> Iterator[Request]:
        model, toolset = engine.model, load_toolset(self.tools)
        if not self.search.model:
            return finished_requests(engine, requests, self.sampling, model.chat_format, toolset)
        from rwkv_rlhf.generation.beam_search import BeamSearch  # which imports Lightning
        from rwkv_rlhf.generation.step_scorer import StepScorer, open_step_model

        step_model = open_step_model(self.search.model, self.trust_remote_code)
        place_frozen(step_model, model.device, self.dtype)
        return BeamSearch(engine, StepScorer(step_model), self.sampling, self.search).run(requests)

    def _work(self, device: torch.device, taken: Any, results: Connection, threads: int) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
        torch.set_num_threads(threads)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        try:
            for result in self._run_on(device, _take_indices(taken, len(self.requests))):
                results.send(result)
            results.send(None)
        except BrokenPipeError:  # the parent was killed
            pass
        except (UserError, RewardError, torch.OutOfMemoryError) as error:
            results.send(error)


def _take_indices(taken: Any, count: int) -> Iterator[int]:
    while True:
        with taken.get_lock():
            index, taken.value = taken.value, taken.value + 1
        if index >= count:
            return
        yield index


def _receive(devices: dict[Any, torch.device]) -> Iterator[Result]:
    """Yields the results from the workers' pipes, until every worker reports that it is done."""
    while devices:
        ready: list[Any] = wait(list(devices))
        for pipe in ready:
            try:
                message = pipe.recv()
            except EOFError:
                raise ChildProcessError(
                    f"The process on {devices[pipe]} died. Run the command again to resume."
                ) from None
            if isinstance(message, Exception):
                raise message
            if message is None:
                del devices[pipe]
            else:
                yield message
