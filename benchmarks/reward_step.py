"""One reward step (forward, backward, AdamW) on HH pairs at width 768, beside its peers.

A peer gets the same weights and the same pairs, padded to the longest, in one batch and without
its language head. Its loss must equal ours. Token ids are renumbered to those in use, so that the
embedding table does not outweigh the few layers.
"""

import argparse
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from benchmarks.common import fixtures, interleaved, report
from rwkv_rlhf import RWKV, RewardConfig, RewardModel, loss_function
from rwkv_rlhf.backbone import Architecture
from rwkv_rlhf.data.examples import Limit, prepare
from rwkv_rlhf.data.records import read_records
from rwkv_rlhf.data.schemas import comparison
from rwkv_rlhf.packing import Span
from rwkv_rlhf.text import Codec, WorldTokenizer
from tests import oracles
from tests.helpers import noised

WIDTH = 768
Pairs = list[list[Span]]
Step = Callable[[], float]


def hh_pairs(count: int) -> tuple[Pairs, int]:
    """A random batch, and the size of its vocabulary."""
    records = read_records(str(fixtures() / "data/hh/train.jsonl.gz"), comparison)
    chosen = [records[i] for i in np.random.default_rng(0).permutation(len(records))[:count]]
    examples, _ = prepare(chosen, Codec(WorldTokenizer(), "chat"), Limit(1024))
    pairs = [example.sequences() for example in examples]
    used = np.unique(np.concatenate([side[:, 0] for pair in pairs for side in pair]))
    for pair in pairs:
        for side in pair:
            side[:, 0] = np.searchsorted(used, side[:, 0]) + 1  # 0 is the peers' padding
    return pairs, len(used) + 1


def build(version: int, layers: int, vocab_size: int) -> RewardModel:
    torch.manual_seed(0)
    rwkv = noised(RWKV(Architecture.new(vocab_size, version, layers, WIDTH)), 0.01)
    return RewardModel(RewardConfig(), rwkv)


def stepper(model: nn.Module, rewards: Callable[[], Tensor]) -> Step:
    # A rate of zero does the same work, and keeps the losses comparable.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def step() -> float:
        loss = loss_function(*rewards().view(-1, 2).T)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def ours(model: RewardModel, groups: Sequence[Sequence[Span]]) -> Step:
    return stepper(model, lambda: model(model.pack(groups)))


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


def compare(version: int, peers: Sequence[str], options: argparse.Namespace) -> None:
    pairs, vocab_size = hh_pairs(options.pairs)
    model = build(version, options.layers, vocab_size)
    steps = {"rwkv_rlhf": ours(model, pairs), **{name: peer(name, model, pairs) for name in peers}}
    losses = [step() for step in steps.values()]  # also the warm-up
    assert np.allclose(losses, losses[0], atol=1e-3), f"The losses differ: {losses}"
    seconds = interleaved(steps, options.rounds)
    rows = [(name, each, each / seconds["rwkv_rlhf"]) for name, each in seconds.items()]
    title = f"Reward step, {model.rwkv.architecture}, {len(pairs)} HH pairs"
    report(title, ("", "Seconds", "Times ours"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--pairs", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    compare(7, ["rwkvtune"], options)
    compare(4, ["transformers"], options)


if __name__ == "__main__":
    main()
