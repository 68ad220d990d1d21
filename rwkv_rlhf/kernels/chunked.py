"""The WKV operators in plain PyTorch, for any device.

Segments are cut into chunks. Each chunk's effect on the state is computed for all chunks in
parallel, so only passing the state from one chunk to the next needs a loop.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from rwkv_rlhf.kernels import single_token
from rwkv_rlhf.kernels.backend import Backend, Call

# RWKV-7's decay is at least 0.545, so a chunk's inverse decay stays under 3e8: safe in fp32.
CHUNK = 32
_NO_WEIGHT = -1e30


class _Chunks:
    """Lays segments out as [chunks, size]: all first chunks, then all second chunks, and so on.

    Longer segments come first, so the segments that have not ended are always a prefix.
    """

    def __init__(self, segments: Tensor) -> None:
        lengths, self.order = segments[:, 1].sort(descending=True, stable=True)
        starts, longest = segments[self.order, 0], int(lengths[0])
        self.size = min(CHUNK, longest)
        offsets = torch.arange(0, longest, self.size, device=segments.device)
        running = offsets[:, None] < lengths
        self.counts: list[int] = running.sum(1).tolist()
        turn, segment = running.nonzero(as_tuple=True)
        within = offsets[turn, None] + torch.arange(self.size, device=segments.device)
        self.real = within < lengths[segment, None]
        self.positions = torch.where(self.real, starts[segment, None] + within, 0)

    def gather(self, x: Tensor, fill: float = 0.0) -> Tensor:
        """Rearranges [tokens, ...] into [chunks, size, ...], padding short chunks with `fill`."""
        real = self.real.view(*self.real.shape, *[1] * (x.ndim - 1))
        return torch.where(real, x[self.positions], fill)

    def scatter(self, y: Tensor, chunks: Tensor) -> Tensor:
        return y.index_put((self.positions[self.real],), chunks[self.real])

    def scan(
        self, advance: Callable[..., Tensor], state: Tensor, *effects: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Carries the state through each segment's chunks, calling `advance` for each chunk.

        Returns the state at the start of each chunk, and at the end of each segment.
        """
        state, entries, ended = state[self.order], [], []
        for effect in zip(*(tensor.split(self.counts) for tensor in effects), strict=True):
            running = len(effect[0])
            ended.append(state[running:])
            entries.append(state[:running])
            state = advance(entries[-1], *effect)
        return torch.cat(entries), torch.cat([state, *reversed(ended)])[self.order.argsort()]


def _merge(old: Tensor, decay: Tensor, new: Tensor) -> Tensor:
    """Combines two weighted means, after adding `decay` to the old one's log-weight.

    Each is [..., 2, width], and holds the mean and the logarithm of its weight.
    """
    (old_mean, old_weight), (new_mean, new_weight) = old.unbind(-2), new.unbind(-2)
    old_weight = old_weight + decay
    mean = torch.lerp(old_mean, new_mean, torch.sigmoid(new_weight - old_weight))
    return torch.stack([mean, torch.logaddexp(old_weight, new_weight)], dim=-2)


def _wkv4(chunks: _Chunks, inputs: Sequence[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    w, u, k, v = inputs
    k, v, w = chunks.gather(k, _NO_WEIGHT), chunks.gather(v), w * chunks.real[..., None]
    first, *later = torch.stack([v, k], dim=-2).unbind(1)
    alone = [first]  # each chunk's states, as if it had started from an empty state
    for decay, token in zip(w.unbind(1)[1:], later, strict=True):
        alone.append(_merge(alone[-1], decay, token))

    decay = w.cumsum(1)
    entry, final = chunks.scan(_merge, state, decay[:, -1], alone[-1])
    after = _merge(entry[:, None], decay, torch.stack(alone, dim=1))
    mean, weight = torch.cat([entry[:, None], after[:, :-1]], dim=1).unbind(-2)
    return torch.lerp(mean, v, torch.sigmoid(u + k - weight)), final


def _wkv6(chunks: _Chunks, inputs: Sequence[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    """Computes WKV-6 in chunks.

    The decay may be zero, so nothing is divided by it, and no cumulative sums are subtracted.
    """
    r, w, k, v = (rearrange(chunks.gather(tensor), "c t h n -> c h t n") for tensor in inputs)
    within, decayed = torch.zeros_like(v), k
    for gap in range(1, chunks.size):  # each token reads the token `gap` positions earlier
        scores = (r[:, :, gap:] * decayed[:, :, :-1]).sum(-1, keepdim=True)
        within = within + F.pad(scores * v[:, :, :-gap], (0, 0, gap, 0))
        decayed = decayed[:, :, :-1] * w[:, :, gap:].exp()
    before = F.pad(w.cumsum(-2), (0, 0, 1, -1))
    after = F.pad(w.flip(-2).cumsum(-2).flip(-2), (0, 0, -1, 1))
    kept, gain = w.sum(-2)[..., None].exp(), (k * after.exp()).mT @ v
    entry, final = chunks.scan(lambda state, kept, gain: kept * state + gain, state, kept, gain)
    return rearrange(within + (r * before.exp()) @ entry, "c h t n -> c t h n"), final


def _wkv7(chunks: _Chunks, inputs: Sequence[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    r, w, k, v, a, b = (rearrange(chunks.gather(tensor), "c t h n -> c h t n") for tensor in inputs)
    # Measured against the chunk's start, the state no longer decays: it only gains outer products.
    decay = w.cumsum(-2)
    r, a, k, b = r * decay.exp(), a * (decay - w).exp(), k * (-decay).exp(), b * (-decay).exp()
    # Each token's a·S depends on earlier tokens' a·S. The solution is `read @ entry + own`.
    solve = partial(
        torch.linalg.solve_triangular, -(a @ b.mT).tril(-1), upper=False, unitriangular=True
    )
    read, own = solve(a), solve((a @ k.mT).tril(-1) @ v)

    def advance(state: Tensor, kept: Tensor, b: Tensor, read: Tensor, gain: Tensor) -> Tensor:
        return kept * (state + b.mT @ (read @ state) + gain)

    kept = decay[:, :, -1, :, None].exp()
    entry, final = chunks.scan(advance, state, kept, b, read, b.mT @ own + k.mT @ v)
    y = r @ entry + (r @ b.mT).tril() @ (read @ entry + own) + (r @ k.mT).tril() @ v
    return rearrange(y, "c h t n -> c t h n"), final


class Chunked(Backend):
    """The fallback WKV backend, written in plain PyTorch, which runs on any device."""

    description = "the PyTorch fallback"

    def supports(self, version: int, size: int, device: torch.device) -> bool:
        return True

    def prepare(self, version: int, size: int, dtype: torch.dtype, device: torch.device) -> None:
        """Does nothing, because this backend has nothing to compile."""

    def forward(self, call: Call) -> tuple[Tensor, Tensor]:
        operator = {4: _wkv4, 6: _wkv6, 7: _wkv7}[call.version]
        inputs, state = [tensor.float() for tensor in call.inputs], call.state

        def run(y: Tensor, state: Tensor, segments: Tensor) -> tuple[Tensor, Tensor]:
            if not segments[:, 1].any():
                return y, state
            chunks = _Chunks(segments)
            outputs, final = operator(chunks, inputs, state)
            return chunks.scatter(y, outputs), final

        y, finals, above = torch.zeros_like(inputs[-1]), list[Tensor](), 0
        with torch.autocast(state.device.type, enabled=False):
            for level in call.segments.level_slices():
                rows = call.segments.table[level]
                y, final = run(y, finals[-1][rows[:, 2] - above] if finals else state, rows)
                finals.append(final)
                above = level.start
        return y, torch.cat(finals)

    def step(self, call: Call) -> Tensor:
        return single_token.step(call)

    def backward(self, call: Call, final: Tensor, d_y: Tensor, d_final: Tensor) -> list[Tensor]:
        def again(*leaves: Tensor) -> tuple[Tensor, Tensor]:
            return self.forward(call._replace(inputs=leaves[:-1], state=leaves[-1]))

        with torch.autocast(final.device.type, enabled=False):
            pull_back = torch.func.vjp(again, *call.inputs, call.state)[1]
            return list(pull_back((d_y.float(), d_final)))
