"""Times a reward model's training step on HH pairs at width 768, against other RWKV libraries.

A step is the forward pass, the backward pass and AdamW. Each other library (a "peer") gets the same
weights and the same pairs, padded to the longest, in one batch and without its language head. Its
loss must equal ours. Token ids are renumbered to those in use, so that the embedding table does not
outweigh the few layers.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from benchmarks.common import fixtures, interleaved, large_product, peak_megabytes, report
from rwkv_rlhf import RWKV, RewardConfig, RewardModel, loss_function
from rwkv_rlhf.data.schemas.kinds import PREFERENCE
from rwkv_rlhf.data.schemas.reader import read_records
from rwkv_rlhf.data.tokenized.examples import Truncation, encode, truncate
from rwkv_rlhf.models import Architecture
from rwkv_rlhf.models.reward.network import RewardBatch
from rwkv_rlhf.packing import Span, TokenKind, pack_segments, span
from rwkv_rlhf.text import ByteTokenizer, ChatFormat, WorldTokenizer
from tests import oracles
from tests.helpers import noised

WIDTH, LAYERS, PAIRS = 768, 2, 8
PEERS = {7: ("rwkvtune",), 4: ("transformers",)}  # the fastest; rwkv7-hf takes minutes
Pairs = list[list[Span]]
Step = Callable[[], float]


def hh_pairs(count: int) -> tuple[Pairs, int]:
    """Returns `count` random tokenised HH pairs, and the size of their renumbered vocabulary."""
    records = read_records(str(fixtures() / "data/hh/train.jsonl.gz"), PREFERENCE)
    chosen = [records[i] for i in np.random.default_rng(0).permutation(len(records))[:count]]
    examples = [
        truncate(
            encode(record, ChatFormat(WorldTokenizer(), "chat"), for_reward=True), Truncation(1024)
        )
        for record in chosen
    ]
    pairs = [example.sequences() for example in examples]
    used = np.unique(np.concatenate([side[:, 0] for pair in pairs for side in pair]))
    for pair in pairs:
        for side in pair:
            side[:, 0] = np.searchsorted(used, side[:, 0]) + 1  # 0 is the peers' padding
    return pairs, len(used) + 1


def build(version: int, vocab_size: int) -> RewardModel:
    torch.manual_seed(0)
    rwkv = noised(RWKV(Architecture.new(vocab_size, version, LAYERS, WIDTH)), 0.01)
    return RewardModel(RewardConfig(), rwkv)


def stepper(model: nn.Module, rewards: Callable[[], Tensor]) -> Step:
    # A learning rate of zero does the same work, and keeps the losses comparable.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def step() -> float:
        loss = loss_function(*rewards().view(-1, 2).T)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def ours(model: RewardModel, groups: Sequence[Sequence[Span]], share_prefixes: bool = True) -> Step:
    def rewards() -> Tensor:
        if share_prefixes:
            return model(model.pack(groups))
        sequences = [sequence for group in groups for sequence in group]
        batch = pack_segments(sequences, [-1] * len(sequences))
        return model(RewardBatch(batch, batch.ends))

    return stepper(model, rewards)


def peer(name: str, model: RewardModel, pairs: Pairs) -> Step:
    rows = [torch.from_numpy(side[:, 0]) for pair in pairs for side in pair]
    tokens, last = pad_sequence(rows, batch_first=True), [len(row) - 1 for row in rows]
    if name == "rwkvtune":
        body = oracles.rwkvtune(model.rwkv)
        body.head = nn.Identity()
    else:
        oracle = {"transformers": oracles.transformers_v4, "rwkv7-hf": oracles.rwkv7_hf}[name]
        body = oracle(model.rwkv)[0].base_model

    def rewards() -> Tensor:
        hidden = body(tokens) if name == "rwkvtune" else body(tokens, use_cache=False)[0]
        return hidden[range(len(rows)), last] @ model.pred_reward.weight[0].detach()

    return stepper(body.train(), rewards)


def contender(name: str, version: int) -> Step:
    pairs, vocab_size = hh_pairs(PAIRS)
    model = build(version, vocab_size)
    alone = [[side] for pair in pairs for side in pair]
    if name == "ours, compiled":
        model.rwkv.compile_blocks()
    elif name == "ours, not forked":
        return ours(model, pairs, share_prefixes=False)
    elif name == "ours, not forked, padded":
        longest = max(len(side) for (side,) in alone)
        padded = [[np.resize(side, (longest, 2))] for (side,) in alone]
        return ours(model, padded, share_prefixes=False)
    return ours(model, pairs) if name.startswith("ours") else peer(name, model, pairs)


def matrix_operations(rwkv: RWKV) -> int:
    """Returns the FLOPs of the blocks' matrix products in one token's forward pass."""
    named = rwkv.blocks.named_parameters()
    return 2 * sum(
        parameter.numel()
        for name, parameter in named
        if parameter.ndim == 2 and not name.endswith("r_k")
    )


def against_peers() -> None:
    for version, peers in PEERS.items():
        same = ("ours", "ours, compiled", "ours, not forked", *peers)
        steps = {name: contender(name, version) for name in (*same, "ours, not forked, padded")}
        losses = {name: step() for name, step in steps.items()}  # also the warm-up
        assert np.ptp([losses[name] for name in same]) < 1e-3, f"The losses differ: {losses}"
        product, operations = large_product()
        # Timings close to the matmul bound need many rounds to be told apart.
        quick = {name: steps.pop(name) for name in ("ours", "ours, compiled")}
        seconds = interleaved(quick | {"matmul bound": product}, 45, steps)

        pairs, vocab_size = hh_pairs(PAIRS)
        model = build(version, vocab_size)
        tokens, rate = len(model.pack(pairs).batch.tokens), operations / seconds["matmul bound"]
        seconds["matmul bound"] = 3 * tokens * matrix_operations(model.rwkv) / rate
        rows = [
            (name, taken, taken / seconds["ours"], taken / seconds["matmul bound"])
            for name, taken in seconds.items()
        ]
        title = f"Reward step, {model.rwkv.architecture}, {PAIRS} HH pairs, {tokens:,} tokens"
        report(
            f"{title}, {rate / 1e9:.0f} GFLOPS",
            ("", "Seconds", "Times ours", "Times the bound"),
            rows,
        )


def memory() -> None:
    rows = []
    for version, (fastest, *_) in PEERS.items():
        own, theirs = (peak_megabytes(contender, name, version) for name in ("ours", fastest))
        rows.append((f"RWKV-{version}", round(own), f"{fastest}: {theirs:.0f}", own / theirs))
    report(
        "Peak memory of a reward step, beyond the weights", ("", "Ours, MiB", "Peer", "Ratio"), rows
    )


def random_group(prompt: int, replies: int, length: int) -> list[Span]:
    rng = np.random.default_rng(0)
    stem = span(rng.integers(256, size=prompt), TokenKind.PROMPT)
    tails = [span(rng.integers(256, size=length), TokenKind.RESPONSE) for _ in range(replies)]
    return [np.concatenate([stem, tail]) for tail in tails]


def length() -> None:
    rows = []
    for version in PEERS:
        model = build(version, 256)
        steps = {str(n): ours(model, [random_group(n // 2, 2, n // 4)]) for n in (1024, 10240)}
        short, long = interleaved(steps, 5).values()
        rows.append((f"RWKV-{version}", short, long, long / short))
    report(
        "A reward step on one pair, seconds", ("", "1,024 tokens", "10,240 tokens", "Ratio"), rows
    )


def scorer(tokens: int) -> Callable[[], object]:
    model = build(7, 256)
    model.rwkv.use_tokenizer(ByteTokenizer())
    return lambda: model.score("", "x" * tokens)


def long_text() -> None:
    rows = [(f"{n:,}", round(peak_megabytes(scorer, n))) for n in (10_000, 100_000)]
    report("Scoring one text, RWKV-7", ("Tokens", "Peak MiB beyond the weights"), rows)


def ranking() -> None:
    model, group = build(7, 256), random_group(512, 8, 64)
    steps = {
        "forked": ours(model, [group]),
        "separate": ours(model, [group], share_prefixes=False),
    }
    assert np.ptp([step() for step in steps.values()]) < 1e-4
    forked, separate = interleaved(steps, 5).values()
    title = "A step on 8 replies of 64 tokens behind a prompt of 512, seconds"
    report(title, ("Forked", "Separate", "Ratio"), [(forked, separate, separate / forked)])


def system_prompt() -> None:
    """Times a step on pairs that share one long system prompt, and on pairs that do not."""
    model, rng = build(7, 256), np.random.default_rng(0)

    def random(length: int, kind: TokenKind) -> Span:
        return span(rng.integers(256, size=length), kind)

    def pair(system: Span) -> list[Span]:
        prompt = np.concatenate([system, random(64, TokenKind.PROMPT)])
        return [np.concatenate([prompt, random(64, TokenKind.RESPONSE)]) for _ in range(2)]

    shared = random(1024, TokenKind.PROMPT)
    batches = {
        "one system prompt": [pair(shared) for _ in range(PAIRS)],
        "one for each pair": [pair(random(1024, TokenKind.PROMPT)) for _ in range(PAIRS)],
    }
    seconds = interleaved({name: ours(model, pairs) for name, pairs in batches.items()}, 3)
    rows = [
        (name, len(model.pack(batches[name]).batch.tokens), taken, taken / min(seconds.values()))
        for name, taken in seconds.items()
    ]
    title = f"A step on {PAIRS} pairs behind a system prompt of 1,024 tokens"
    report(title, ("", "Tokens", "Seconds", "Ratio"), rows)


def even_lengths() -> None:
    """Times a step in the other libraries' best case: no padding, and no shared prefix."""
    rows, rng = [], np.random.default_rng(0)
    for version, (fastest, *_) in PEERS.items():
        pairs = [[span(rng.integers(1, 256, size=128), 1) for _ in range(2)] for _ in range(4)]
        model = build(version, 256)
        steps = {"ours": ours(model, pairs), fastest: peer(fastest, model, pairs)}
        assert np.ptp([step() for step in steps.values()]) < 1e-3
        own, theirs = interleaved(steps, 3).values()
        rows.append((f"RWKV-{version}", own, f"{fastest}: {theirs:.2f}", theirs / own))
    report("A step on 8 rows of 128 tokens, seconds", ("", "Ours", "Peer", "Ratio"), rows)
