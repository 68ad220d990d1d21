"""Generates a training run's replies from a copy of the policy's weights.

A decoding step reads every weight to produce only a few tokens, so gathering shards or casting
dtypes at each step would cost far more than the step itself. A copy pays that cost once per
rollout.
"""

from collections.abc import Iterator, Sequence

import torch

from rwkv_rlhf.data.tokenized.examples import MAX_UNTRUNCATED_TOKENS
from rwkv_rlhf.distributed.collectives import any_rank
from rwkv_rlhf.distributed.sharding import full_shape, full_tensor
from rwkv_rlhf.generation import Engine, Request
from rwkv_rlhf.generation.decoding.engine import REQUESTS_IN_A_PREFILL, count_slots
from rwkv_rlhf.generation.episodes import run_requests
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.device import total_gpu_bytes
from rwkv_rlhf.models.frozen import frozen_dtypes
from rwkv_rlhf.models.parameters import clone_without_weights
from rwkv_rlhf.options.online import OnlineRunOptions
from rwkv_rlhf.tools import Toolset
from rwkv_rlhf.training.setup.memory import GenerationBytes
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
    ) -> None:
        self.policy, self.options, self.toolset, self.setup = policy, options, toolset, setup
        self.device = setup.trainer.strategy.root_device
        self._copy = clone_without_weights(policy)
        self._wants_copy = _copies_weights(policy, options, setup, total_gpu_bytes(self.device))
        self._dtypes = _copy_dtypes(policy, setup)  # of the weights that are copied, by name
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
        chat_format, sampling = self.policy.chat_format, self.options.sampling
        limit = self.options.max_prompt_tokens or MAX_UNTRUNCATED_TOKENS
        for done in run_requests(engine, requests, sampling, chat_format, self.toolset, limit):
            yield from done
        engine.clear_cache()  # the weights will change
        if engine.model is not self.policy:  # the policy's own hooks count its tokens
            decoded = sum(len(reply.log_probs) for request in requests for reply in request.replies)
            meter.count_generation(engine.prefiller.tokens_read - read_before, decoded)

    def _build_engine(self) -> Engine:
        setup = self.setup
        copies, model = not any_rank(not self._wants_copy, self.device), self.policy
        if copies or setup.zero_stage < 3:
            model, self._dtypes = self._copy, self._dtypes if copies else {}
            model.chunking = self.policy.chunking
            self._refresh(include_frozen=True)
            for buffer in model.buffers():
                buffer.data = buffer.data.to(self.device)
        autocast = None if setup.compute_dtype == setup.weight_dtype else setup.compute_dtype
        return Engine(model, self.options.generation, autocast, self.options.replies_per_rank)

    def _refresh(self, include_frozen: bool) -> None:
        """Updates the decoding copy from the policy's current weights.

        After the first call the tensors are updated in place, because CUDA graphs hold their
        addresses.
        """
        for name, own in self._copy.named_parameters():
            source = self.policy.get_parameter(name)
            if name not in self._dtypes:
                own.data = source.data
            elif include_frozen:
                own.data = full_tensor(source).to(self.device, self._dtypes[name], copy=True)
            elif source.requires_grad:
                own.data.copy_(full_tensor(source))


def generation_bytes(
    policy: Backbone, options: OnlineRunOptions, setup: TrainerSetup, gpu_bytes: int | None
) -> GenerationBytes:
    """Returns the device memory that generation takes for states and for any copy of the weights.

    `gpu_bytes` is the GPU's total memory, or None on a CPU.
    """
    shape, replies = policy.architecture, options.replies_per_rank
    slots = count_slots(options.generation, shape, gpu_bytes, replies)
    copies = _copies_weights(policy, options, setup, gpu_bytes)
    prompts = min(replies // options.algorithm_options.samples, REQUESTS_IN_A_PREFILL)
    # A prefill holds the state of each segment of its tree twice: in the batch, and on its own.
    segments = 2 * prompts - 1
    return GenerationBytes(
        slots * shape.state_bytes + (_copy_bytes(policy, setup) if copies else 0),
        2 * segments * shape.state_bytes,
    )


def _copy_dtypes(policy: Backbone, setup: TrainerSetup) -> dict[str, torch.dtype]:
    """Returns the dtype of each weight that decoding cannot share with training, by name."""
    cast, is_sharded_run = policy.autocast_weight_names(), setup.zero_stage == 3
    narrowed = frozen_dtypes(policy, setup.compute_dtype)
    dtypes = {
        name: setup.compute_dtype if name in cast or weight in narrowed else setup.weight_dtype
        for name, weight in policy.named_parameters()
        if is_sharded_run or weight.requires_grad
    }
    return {name: x for name, x in dtypes.items() if is_sharded_run or x != setup.weight_dtype}


def _copy_bytes(policy: Backbone, setup: TrainerSetup) -> int:
    return sum(
        full_shape(policy.get_parameter(name)).numel() * dtype.itemsize
        for name, dtype in _copy_dtypes(policy, setup).items()
    )


def _copies_weights(
    policy: Backbone, options: OnlineRunOptions, setup: TrainerSetup, gpu_bytes: int | None
) -> bool:
    if options.generation.copy_weights is not None or not gpu_bytes:
        return options.generation.copy_weights is not False
    return _copy_bytes(policy, setup) <= _COPY_FRACTION * gpu_bytes
