"""Step-level beam search: the policy proposes next steps, and a process reward model ranks them.

Each beam holds the states of both models, and its candidates fork from those states, so neither
model reads a token twice. Finished replies stay in the ranking, and a prompt's search ends when all
of its top beams are finished.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice

from rwkv_rlhf.generation.decoding.detokenizer import Detokenizer
from rwkv_rlhf.generation.decoding.engine import Engine
from rwkv_rlhf.generation.decoding.requests import PausedSequence, Reply, Request, Score
from rwkv_rlhf.generation.step_scorer import ScoredSteps, StepScorer
from rwkv_rlhf.generation.text_generation import finished_requests
from rwkv_rlhf.options.generation import SamplingOptions, SearchOptions
from rwkv_rlhf.text.steps import complete_steps, split_steps


@dataclass(eq=False)
class _Beam:
    request: Request
    start: ScoredSteps  # the reward model's state after the prompt
    scored: ScoredSteps
    paused: PausedSequence | None = None  # the policy's state; None before the first step
    reply: Reply = field(default_factory=Reply)
    steps: tuple[str, ...] = ()  # the steps that the reply has completed


class BeamSearch:
    """Searches for replies one reasoning step at a time, guided by a process reward model.

    A prompt's replies depend on its own seed, not on the other prompts in the batch.
    """

    def __init__(
        self, engine: Engine, scorer: StepScorer, sampling: SamplingOptions, options: SearchOptions
    ) -> None:
        self.engine, self.scorer, self.options = engine, scorer, options
        self.chat_format, self.separator = (
            engine.model.chat_format,
            scorer.chat_format.step_separator,
        )
        self.detokenizer = Detokenizer(self.chat_format, sampling)
        self.sampling = replace(sampling, stop=[*sampling.stop, self.separator])

    def run(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Yields each request with its best replies, best first: one for each of its seeds."""
        source = iter(requests)
        at_a_time = max(2 * self.engine.slots // (self.options.beams * self.options.candidates), 1)
        while batch := list(islice(source, at_a_time)):
            starts = self.scorer.start([request.prompt for request in batch])
            beams = {x: [_Beam(x, start, start)] for x, start in zip(batch, starts, strict=True)}
            for step in count():
                beams = self._take_step(beams, step)
                for request, own in list(beams.items()):
                    if all(beam.reply.finish_reason for beam in own):
                        request.replies = [
                            x.reply for x in beams.pop(request)[: len(request.seeds)]
                        ]
                        yield request
                if not beams:
                    break

    def _take_step(
        self, beams: dict[Request, list[_Beam]], step: int
    ) -> dict[Request, list[_Beam]]:
        width = self.options.candidates * (1 if step else self.options.beams)
        seeds = {
            beam: [(*request.seeds[0], step, rank, candidate) for candidate in range(width)]
            for request, own in beams.items()
            for rank, beam in enumerate(own)
            if not beam.reply.finish_reason
        }
        candidates = self._sample_steps(seeds)
        # If a stop string has cut into a step that was already scored, rescore the whole reply.
        starts = [
            x.scored if x.steps[: len(x.scored.steps)] == x.scored.steps else x.start
            for x in candidates
        ]
        ranked = {at: [x for x in own if x.reply.finish_reason] for at, own in beams.items()}
        scored = self.scorer.advance(starts, [beam.steps for beam in candidates])
        for beam, own in zip(candidates, scored, strict=True):
            beam.scored, beam.reply.score = own, Score(own.score)
            ranked[beam.request].append(beam)
        return {request: _best(own, self.options.beams) for request, own in ranked.items()}

    def _sample_steps(self, seeds: dict[_Beam, list[tuple[int, ...]]]) -> list[_Beam]:
        """Extends each beam once per seed, until it has one more complete step or has finished."""
        candidates = []
        while seeds:
            requests = {beam: self._next_request(beam, own) for beam, own in seeds.items()}
            list(finished_requests(self.engine, requests.values(), self.sampling, self.chat_format))
            seeds = {}
            for beam, request in requests.items():
                for index, seed in enumerate(request.seeds):
                    longer = self._extended(beam, request, index)
                    if longer.reply.finish_reason or len(longer.steps) > len(beam.steps):
                        candidates.append(longer)
                    else:  # the new step was blank, so keep sampling
                        seeds[longer] = [tuple(seed)]
        return candidates

    def _next_request(self, beam: _Beam, seeds: Sequence[Sequence[int]]) -> Request:
        tokens = () if beam.paused else beam.request.tokens
        remaining = self.sampling.token_limit(self.chat_format.thinking) - len(beam.reply.token_ids)
        return Request(tokens, seeds, beam.request.prompt, beam.paused, remaining, pause=True)

    def _extended(self, beam: _Beam, request: Request, index: int) -> _Beam:
        old, new, prompt = beam.reply, request.replies[index], request.prompt
        tokens, log_probs = old.token_ids + new.token_ids, old.log_probs + new.log_probs
        end = self.detokenizer.find_stop(tokens, len(old.token_ids))  # a stop may span two steps
        reply = Reply(token_ids=tokens[:end], log_probs=log_probs[:end])
        if end is None and len(tokens) < self.sampling.token_limit(self.chat_format.thinking):
            text = self.chat_format.reply_opening(prompt) + self.chat_format.tokenizer.decode(
                tokens
            )
            steps, paused = complete_steps(text, self.separator), request.paused[index]
        else:
            reply.finish_reason = "length" if end is None else "stop"
            reply.text = self.detokenizer.reply_text(prompt, reply.token_ids)
            steps, paused = split_steps(reply.text, self.separator), None
        # A finished reply has its leading spaces stripped, so strip them from unfinished ones too.
        steps[:1] = map(str.lstrip, steps[:1])
        return replace(beam, paused=paused, reply=reply, steps=tuple(steps))


def _best(beams: Sequence[_Beam], width: int) -> list[_Beam]:
    """Returns the `width` best beams, with duplicates ranked after all distinct beams.

    Ties, which are common when the score is a minimum over steps, are broken by the last step's
    probability.
    """
    ranked = sorted(beams, key=lambda x: (x.scored.score, x.scored.probabilities[-1]), reverse=True)
    first: dict[object, _Beam] = {}
    for beam in ranked:
        first.setdefault((beam.steps, beam.reply.finish_reason), beam)
    distinct = list(first.values())
    return [*distinct, *(beam for beam in ranked if beam not in distinct)][:width]
