"""What the methods that learn from their own replies share. One step is one iteration:

    sample -> score -> measure under the policy and the reference -> several updates

Prompts, samples and minibatches follow from the seed and the iteration's number, so a resumed run
needs no random state, and the number of ranks changes nothing but rounding.
"""

import math
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rwkv_rlhf import console
from rwkv_rlhf.data.examples import Example
from rwkv_rlhf.data.schedule import MicroBatch
from rwkv_rlhf.distributed.sharding import all_reduce_sum, is_sharded
from rwkv_rlhf.errors import RewardError, TrainingError
from rwkv_rlhf.generation import Sampler
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.parameters import clone_sharing_weights
from rwkv_rlhf.options.policy import OnlineOptions, SamplingOptions
from rwkv_rlhf.packing import PackedBatch
from rwkv_rlhf.storage.weights import Weights
from rwkv_rlhf.tasks.language import LanguageTask, TokenLogProbs, compute_log_probs
from rwkv_rlhf.tasks.ranks import MeanMetrics, all_gather_object, any_rank
from rwkv_rlhf.tasks.rollout import Group, Reward, Rollout
from rwkv_rlhf.tasks.task import Metrics, Plan
from rwkv_rlhf.text.messages import content

_SAMPLES_SHOWN = 4
_TRAINING, _VALIDATION, _MINIBATCHES = range(3)  # keep the random streams apart


class OnlineTask(LanguageTask):
    headline = ("train/score", "train/kl", "train/reply_length")
    merit = ("val/score", 1)
    remembered = (*LanguageTask.remembered, "first_entropy")

    def __init__(
        self,
        plan: Plan,
        model: Backbone,
        reward: Reward,
        options: OnlineOptions,
        sampling: SamplingOptions,
    ) -> None:
        super().__init__(plan, model)
        self.reward, self.options, self.temperature = reward, options, sampling.temperature
        self.reference = (
            None if model.adapter else clone_sharing_weights(model).requires_grad_(False)
        )
        self.sampler = Sampler(model, sampling, chat=model.chat_format.template == "chat")
        self.first_entropy: float | None = None
        self._within_limit: Weights | None = None
        self._collapsed = False

    @abstractmethod
    def credit(self, rollout: Rollout, scores: Tensor) -> None:
        """Turns scores, [prompts, samples], into the rollout's `advantages`."""

    @abstractmethod
    def loss(self, rollout: Rollout, epoch: int, minibatch: list[int], share: MicroBatch) -> Tensor:
        """The part of the minibatch's loss that falls to the share's prompts."""

    def extras(self, batch: PackedBatch, prediction: TokenLogProbs) -> dict[str, Tensor]:
        """What else the method must know of each token before it updates."""
        return {}

    def most_tokens(self, example: Example) -> int:
        return example.num_tokens + self.options.samples * self.sampler.options.max_new_tokens

    def pass_tokens(self, rollout: Rollout, epoch: int, prompts: list[int]) -> list[int]:
        """How many each of those prompts brings to a pass that learns."""
        return [rollout.examples[index].num_tokens for index in prompts]

    def advance(self) -> None:
        options, seed = self.options, self.plan.order.seed
        rollout = self._training_rollout(scored=True)
        self._check_kl(rollout)
        with self._timed("other"):
            self._remember_weights()
            self._describe(rollout, "train", self.tally)
            self._watch(rollout)
            penalty = options.no_stop_penalty * ~rollout.stopped
            self.credit(rollout, rollout.scores["score"] - penalty)
        with self._timed("update"):
            for epoch in range(options.epochs):
                rng = np.random.default_rng([seed, _MINIBATCHES, self.done, epoch])
                shuffled = rng.permutation(len(rollout.groups))
                for part in np.array_split(shuffled, options.minibatches):
                    minibatch = part.tolist()
                    run = partial(self._pass, rollout, epoch, minibatch)
                    shares = self.split_microbatches(
                        minibatch, self.pass_tokens(rollout, epoch, minibatch)
                    )
                    self.update([partial(run, share) for share in shares])

    def evaluate(self) -> Metrics:
        tally, val = MeanMetrics(), self.plan.data.val
        for indices in self.plan.order.sequential_batches(len(val)):
            rollout = self._sample([val[i] for i in indices], [(_VALIDATION, i) for i in indices])
            self._score(rollout)
            self._measure(rollout)
            self._describe(rollout, "val", tally)
        return tally.read()

    def verify(self) -> None:
        """No iteration has looked at what the last one made."""
        self._check_kl(self._training_rollout(scored=False))

    def last_good(self) -> Weights | None:
        if self._within_limit is None:
            return None
        return self.weights() | self._within_limit

    def note(self, share: MicroBatch, **metrics: Tensor) -> None:
        for name, values in metrics.items() if share.counts else ():
            self.tally.add(f"train/{name}", values)

    def _pass(
        self, rollout: Rollout, epoch: int, minibatch: list[int], share: MicroBatch
    ) -> Tensor:
        return self.loss(rollout, epoch, minibatch, share) * share.counts

    def _training_rollout(self, scored: bool) -> Rollout:
        train = self.plan.data.train
        prompts = [train[index] for index in self.plan.order.stream(self.done, len(train))]
        with self._timed("sample"):
            rollout = self._sample(
                prompts, [(_TRAINING, self.done, i) for i in range(len(prompts))]
            )
        with self._timed("score"):
            if scored:
                self._score(rollout)
        with self._timed("measure"):
            self._measure(rollout)
        return rollout

    def _own(self, prompts: int) -> range:
        return range(self.global_rank, prompts, self.trainer.world_size)

    def _sample(self, prompts: Sequence[Example], keys: Sequence[tuple[int, ...]]) -> Rollout:
        own = self._own(len(prompts))
        lockstep = any(map(is_sharded, self.model.parameters()))
        sampled = self.sampler.sample(
            [prompts[index].prompt for index in own or [0]],
            [(self.plan.order.seed, *keys[index]) for index in own or [0]],
            self.options.samples,
            partial(any_rank, device=self.device) if lockstep else bool,
        )
        groups = {}
        for index, replies in zip(own, sampled, strict=False):
            record, texts = prompts[index].record, list(map(self.sampler.decode, replies))
            assert record is not None
            if self.model.chat_format.is_chat(record.prompt):
                texts = [text.strip() for text in texts]
            groups[index] = Group(record, texts, replies)
        everyone = {index: x for each in all_gather_object(groups) for index, x in each.items()}
        return Rollout.of(prompts, [everyone[index] for index in range(len(prompts))])

    def _score(self, rollout: Rollout) -> None:
        own = self._own(len(rollout.groups))
        result: dict[str, list[float]] | str
        try:
            with torch.autocast(self.device.type, enabled=False):
                result = self.reward([rollout.groups[index] for index in own]) if own else {}
        except RewardError as error:  # the other ranks must hear of it, or they would wait
            result = str(error)
        for rank, each in enumerate(all_gather_object(result)):
            if isinstance(each, str):
                raise RewardError(each)
            for name, values in each.items():
                table = rollout.scores.setdefault(name, torch.zeros(rollout.stopped.shape))
                rows = torch.tensor(values).view(-1, table.shape[1])
                table[rank :: self.trainer.world_size] = rows

    @torch.no_grad()
    def _measure(self, rollout: Rollout) -> None:
        """The sampler's log-probabilities round differently, so the ratio would not start at 1."""
        tokens = [each.num_tokens for each in rollout.examples]
        for share in self.split_microbatches(range(len(tokens)), tokens):
            batch = self.pack([rollout.examples[index] for index in share.indices])
            now = compute_log_probs(self.model, batch, self.temperature, entropy=True)
            with self.model.adapter.reference_mode() if self.model.adapter else nullcontext():
                reference = compute_log_probs(
                    self.reference or self.model, batch, self.temperature
                ).log_probs
            measured = {"log_probs": now.log_probs, "entropy": now.entropy, "reference": reference}
            for name, values in (measured | self.extras(batch, now)).items():
                rollout.put(name, share.indices, values * share.counts)
        for name in sorted(rollout.per_token.keys() - {"sampled"}):
            rollout.per_token[name] = all_reduce_sum(rollout.per_token[name].to(self.device)).cpu()

    def _check_kl(self, rollout: Rollout) -> None:
        kl, limit = float(rollout.log_ratio.sum(-1).mean()), self.options.max_kl or math.inf
        if not math.isfinite(kl):
            raise TrainingError("The policy's outputs are not finite. Lower optim.lr.")
        if kl > limit:
            raise TrainingError(
                f"A reply's KL from the starting model is {kl:.3g} nats, and max_kl is {limit:g}. "
                "Raise kl_coef or lower optim.lr; or, if the samples look sound, raise max_kl."
            )

    def _remember_weights(self) -> None:
        kept = self._within_limit = self._within_limit or {}
        for name, x in self.weights(frozen=False).items():
            kept[name] = kept[name].copy_(x) if name in kept else x.clone()

    def _describe(self, rollout: Rollout, stage: str, tally: MeanMetrics) -> None:
        tokens, mask = rollout.per_token, rollout.mask
        metrics = rollout.scores | {
            "kl": rollout.log_ratio.sum(-1),
            "entropy": tokens["entropy"][mask],
            "reply_length": mask.sum(-1),
            "stop_rate": rollout.stopped,
            "sampler_gap": (tokens["sampled"] - tokens["log_probs"])[mask].abs(),
        }
        for name, values in metrics.items():
            tally.add(f"{stage}/{name}", values)

    def _watch(self, rollout: Rollout) -> None:
        """Keeps some replies to show, and warns when they have collapsed."""
        kl = rollout.log_ratio.sum(-1)
        self.samples = [
            {"prompt": content(group.record.prompt), "reply": group.texts[0]}
            | {"score": float(rollout.scores["score"][i, 0]), "kl": float(kl[i, 0])}
            | {"stopped": group.replies[0].stopped}
            for i, group in enumerate(rollout.groups[:_SAMPLES_SHOWN])
        ]
        empty = np.mean([not text.strip() for group in rollout.groups for text in group.texts])
        entropy = float(rollout.per_token["entropy"][rollout.mask].mean())
        self.first_entropy = self.first_entropy or entropy
        collapsed = bool(empty > 0.5 or entropy < self.first_entropy / 20)
        if collapsed and not self._collapsed:
            console.info(
                f"Warning: the policy may have collapsed. At iteration {self.done + 1}, "
                f"{empty:.0%} of replies are empty, and entropy has gone from "
                f"{self.first_entropy:.3g} to {entropy:.3g}. "
                "Read samples.jsonl, and check the reward or raise kl_coef.",
                "yellow",
            )
        self._collapsed |= collapsed

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.tally.add(f"time/{phase}", time.perf_counter() - start)
