"""A training step and decoding, prepared for timing, on a model with random weights."""

import torch
from torch import Tensor

from rwkv_rlhf.generation import Engine, Request
from rwkv_rlhf.kernels.timing import Work, Workload
from rwkv_rlhf.models import RWKV, Architecture
from rwkv_rlhf.models.compilation import BlockCompiler
from rwkv_rlhf.models.log_probs import compute_log_probs
from rwkv_rlhf.options.generation import EngineOptions, SamplingOptions
from rwkv_rlhf.packing import TokenKind, pack, span
from rwkv_rlhf.text import WorldTokenizer
from rwkv_rlhf.training.throughput import ThroughputMeter

# The mean error of a step's log-probabilities, relative to their spread. Rounding to bf16 causes
# about 0.01, and a wrong block about 1.
_TOLERANCE = 0.1


def random_model(shape: Architecture, dtype: torch.dtype, device: torch.device) -> RWKV:
    """Returns a model with normally distributed weights, which are quick to draw at any size."""
    with torch.device("meta"):
        model = RWKV(shape).to(dtype)
    rng = torch.Generator(device).manual_seed(0)
    for weight in model.to_empty(device=device).parameters():
        torch.nn.init.normal_(weight, std=0.02, generator=rng)
    for module in model.modules():  # or all logits would be nearly equal, whatever a block did
        if isinstance(module, torch.nn.LayerNorm):
            module.reset_parameters()
    return model


def training_step(
    model: RWKV, rows: int, length: int, dtype: torch.dtype, compiled: bool
) -> Workload:
    """Prepares an SFT step with AdamW, for an fp32 model that computes in `dtype`.

    A step raises RuntimeError if it was to be compiled and is not, or if its log-probabilities
    differ from those of an eager forward pass.
    """
    kinds = [TokenKind.PROMPT] + [TokenKind.RESPONSE] * (length - 1)
    tokens = torch.randint(model.architecture.vocab_size, (rows, length))
    batch = pack([span(row, kinds) for row in tokens]).to(model.device)

    def forward() -> Tensor:
        with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
            return compute_log_probs(model, batch).log_probs

    with torch.no_grad():
        expected = forward()
    compiler, meter = BlockCompiler(), ThroughputMeter()
    if compiled:
        compiler.compile(model.blocks)
    meter.watch(model, [model])
    # A learning rate of zero does the same work, and keeps the outputs the same in every step.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def run() -> Work:
        meter.flops = 0
        with meter.measure():
            log_probs = forward()
            (-log_probs.mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
        if compiler.has_failed:
            raise RuntimeError("torch.compile failed")
        error = ((log_probs.detach() - expected).abs().mean() / expected.std()).item()
        if not error <= _TOLERANCE:
            raise RuntimeError(f"it differs from an eager forward pass by {error:.1e}")
        return Work(len(batch.tokens), meter.flops, bytes_moved=0)

    return run


def decoding(model: RWKV, rows: int, length: int, cuda_graphs: bool) -> Workload:
    """Prepares the sampling of `rows` replies of up to `length` tokens to a prompt of one token."""
    model.use_tokenizer(WorldTokenizer())
    engine = Engine(model, EngineOptions(slots=rows, cuda_graphs=cuda_graphs))
    weights = [*model.blocks.parameters(), model.head.weight]  # a token reads one row of the rest

    def run() -> Work:
        request = Request([1], [[seed] for seed in range(rows)])
        engine.generate([request], SamplingOptions(max_new_tokens=length))
        lengths = [len(reply.token_ids) for reply in request.replies]  # a reply may stop early
        steps, tokens = max(lengths), sum(lengths)
        states = 2 * tokens * model.architecture.state_bytes  # each is read and written
        return Work(
            tokens,
            flops=2 * tokens * sum(weight.numel() for weight in weights),
            bytes_moved=steps * sum(weight.nbytes for weight in weights) + states,
        )

    return run
