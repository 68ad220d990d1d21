"""Generates a training run's replies from a copy of the policy's weights.

A decoding step reads every weight to produce only a few tokens, so gathering shards or casting
dtypes at each step would cost far more than the step itself. A copy pays that cost once per
rollout.
"""

from collections.abc import Iterator, Sequence

import torch

from rwkv_rlhf.distributed.collectives import any_rank
from rwkv_rlhf.distributed.sharding import full_shape, full_tensor, is_sharded
from rwkv_rlhf.generation import Engine, Request
from rwkv_rlhf.generation.decoding.engine import count_slots, state_bytes
from rwkv_rlhf.generation.episodes import run_requests
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.parameters import clone_without_weights
from rwkv_rlhf.options.online import OnlineRunOptions
from rwkv_rlhf.tools import Toolset
from rwkv_rlhf.training.setup.trainer import TrainerSetup
from rwkv_rlhf.training.throughput import ThroughputMeter

_COPY_FRACTION = 0.25  # of a GPU's memory


class RolloutEngine:
    """Generates replies during training, from a gathered and cast copy of the policy if it fits.

    Build it before the policy is sharded, compiled or given hooks. All ranks must call it together.
    """

    def __init__(
        self,
        policy: Backbone,
        options: OnlineRunOptions,
        toolset: Toolset | None,
        setup: TrainerSetup,
        max_replies: int,
    ) -> None:
        self.policy, self.options, self.sampling = policy, options.generation, options.sampling
        self.toolset, self.setup, self.max_replies = toolset, setup, max_replies
        self._max_prompt_tokens = options.data.max_length - options.sampling.max_new_tokens
        self.device = setup.trainer.strategy.root_device
        self._copy = clone_without_weights(policy)
        self._cast_names = policy.autocast_weight_names()
        self._copies_weights = False
        self._engine: Engine | None = None

    def generate(self, requests: Sequence[Request], meter: ThroughputMeter) -> Iterator[Request]:
        """Generates replies with the current weights, and yields each request as it finishes.

        The caller must exhaust the iterator.
        """
        if self._engine is None:
            self._engine = self._build_engine()
        elif self._engine.model is self._copy:
            self._refresh(include_frozen=False)
        engine, read_before = self._engine, self._engine.prefiller.tokens_read
        chat_format, limit = self.policy.chat_format, self._max_prompt_tokens
        for done in run_requests(engine, requests, self.sampling, chat_format, self.toolset, limit):
            yield from done
        engine.clear_cache()  # the weights will change
        if engine.model is not self.policy:  # the policy's own hooks count its tokens
            decoded = sum(len(reply.log_probs) for request in requests for reply in request.replies)
            meter.count_generation(engine.prefiller.tokens_read - read_before, decoded)

    def count_bytes(self) -> int:
        """Returns the device memory that the decoding states and any copy of the weights take."""
        shape = self.policy.architecture
        slots = count_slots(self.options, shape, self.device, self.max_replies)
        return slots * state_bytes(shape) + (self._copy_bytes() if self._wants_copy() else 0)

    def _build_engine(self) -> Engine:
        setup = self.setup
        self._copies_weights = not any_rank(not self._wants_copy(), self.device)
        model = self.policy
        if self._copies_weights or setup.zero_stage < 3:
            model = self._copy
            self._refresh(include_frozen=True)
            for buffer in model.buffers():
                buffer.data = buffer.data.to(self.device)
        autocast = None if setup.compute_dtype == setup.weight_dtype else setup.compute_dtype
        return Engine(model, self.options, autocast, self.max_replies)

    def _refresh(self, include_frozen: bool) -> None:
        """Updates the decoding copy from the policy's current weights.

        After the first call the tensors are updated in place, because CUDA graphs hold their
        addresses.
        """
        for name, own in self._copy.named_parameters():
            source = self.policy.get_parameter(name)
            dtype = self._dtype(name) if self._copies_weights else source.dtype
            if not is_sharded(source) and dtype == source.dtype:
                own.data = source.data
            elif include_frozen:
                own.data = full_tensor(source).to(self.device, dtype, copy=True)
            elif source.requires_grad:
                own.data.copy_(full_tensor(source))

    def _dtype(self, name: str) -> torch.dtype:
        return self.setup.compute_dtype if name in self._cast_names else self.setup.weight_dtype

    def _copy_bytes(self) -> int:
        return sum(
            full_shape(weight).numel() * self._dtype(name).itemsize
            for name, weight in self.policy.named_parameters()
            if self.setup.zero_stage == 3 or self._dtype(name) != self.setup.weight_dtype
        )

    def _wants_copy(self) -> bool:
        if self.options.copy_weights is not None or self.device.type != "cuda":
            return self.options.copy_weights is not False
        memory: int = torch.cuda.get_device_properties(self.device).total_memory
        return self._copy_bytes() <= _COPY_FRACTION * memory
