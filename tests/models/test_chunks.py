"""Cutting a forest anywhere changes neither its outputs nor its gradients."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rwkv_rlhf import RWKV, RewardConfig, RewardModel
from rwkv_rlhf.models.base import Chunking
from rwkv_rlhf.models.chunks import recording_chunks
from rwkv_rlhf.models.log_probs import compute_log_probs
from rwkv_rlhf.packing import cut, pack, pack_segments, span
from tests.allocations import AllocationCounter
from tests.helpers import VERSIONS, noised, random_sequences, tiny_rwkv, tiny_transformer


def forest(seed):
    """Several trees, whose sequences each begin with a token that is no response."""
    sequences = [x for tree in range(2) for x in random_sequences(2 * seed + tree)]
    return pack([np.concatenate([span([at // 9], 0), x]) for at, x in enumerate(sequences)])


def with_tuned_state(version):
    shape = replace(tiny_rwkv(version).architecture, tuned_state=version > 4)
    return noised(RWKV(shape))


def gradients(model, compute_loss, scale=1.0):
    """Backpropagates as a run does, with a loss scale on every pass."""
    model.zero_grad()
    with recording_chunks() as replays:
        loss = compute_loss()
    (scale * loss).backward()
    for replay in replays:
        (scale * replay()).backward()
    found = {name: x.grad / scale for name, x in model.named_parameters() if x.grad is not None}
    return loss.detach(), found


def assert_close(actual, expected):
    assert actual[0] == pytest.approx(float(expected[0]), abs=1e-5)
    assert actual[1].keys() == expected[1].keys()
    for name, gradient in expected[1].items():
        assert (actual[1][name] - gradient).abs().max() <= 1e-5 * max(gradient.abs().max(), 1), name


def test_a_cut_worked_out_on_paper():
    """A prompt of 3 tokens with replies of 4, 0 and 2, in chunks of 4."""
    spans = [span(tokens, 0) for tokens in ([1, 2, 3], [4, 5, 6, 7], [], [8, 9])]
    chunks = cut(pack_segments(spans, [-1, 0, 0, 0]), 4)
    assert [x.batch.tokens.tolist() for x in chunks] == [[1], [2, 3, 4, 5], [6, 7, 8, 9]]
    assert [list(x.segments) for x in chunks] == [[0], [0, 1], [1, 2, 3]]
    assert [x.sources for x in chunks] == [[0], [0], [1, 0, 0]]


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("seed", range(4))
def test_a_policys_gradient_in_chunks_equals_that_of_one_pass(version, seed):
    model, batch, sizes = with_tuned_state(version), forest(seed), []
    model.activation_checkpointing = seed == 1
    model.emb.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    weights = torch.randn(len(batch.loss_positions))

    def loss():  # which is no sum over tokens
        found = compute_log_probs(model, batch, 0.7, entropy=True)
        return (found.log_probs * weights).mean().tanh() + found.entropy.logsumexp(0)

    expected = gradients(model, loss)
    rng = np.random.default_rng([version, seed])
    for limit in (int(rng.integers(3, 20)), int(rng.integers(20, len(batch.tokens)))):
        sizes.clear()
        model.chunking = Chunking(limit)
        assert_close(gradients(model, loss, scale=1024), expected)
        # Only the last chunk runs once.
        assert max(sizes) == limit and sum(sizes) == 2 * len(batch.tokens) - limit


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("limit", [1, 7])
def test_a_reward_at_the_last_token_reaches_the_first_chunk(version, limit):
    model = noised(RewardModel(RewardConfig(), with_tuned_state(version)))
    prompt = span(range(1, 21), 0)
    batch = pack([np.concatenate([prompt, span(x, 1)]) for x in ([30] * 9, [31] * 4, [])])

    def loss():
        return model.head_outputs(batch, batch.ends)[:, 0].log_softmax(0)[0]

    expected = gradients(model, loss)
    model.rwkv.chunking = Chunking(limit)
    assert_close(found := gradients(model, loss), expected)
    assert found[1]["rwkv.emb.weight"][1].abs().max() > 1e-4


def test_two_models_with_different_numbers_of_chunks_share_each_backward_pass():
    models, batch = torch.nn.ModuleList([tiny_rwkv(), tiny_rwkv()]), forest(0)

    def loss():
        first, second = (compute_log_probs(x, batch).log_probs for x in models)
        return (first * second).mean()

    expected = gradients(models, loss)
    models[1].chunking = Chunking(50)
    assert_close(gradients(models, loss), expected)
    with recording_chunks() as replays:
        loss().backward()
    for replay in replays:
        models.zero_grad()
        replay().backward()
        assert all(x.grad is not None for x in models.parameters())
    assert len(replays) == (len(batch.tokens) - 1) // 50


def test_a_caller_who_owns_the_backward_pass_gets_one_pass():
    model, batch = tiny_rwkv(), forest(0)
    expected = gradients(model, lambda: compute_log_probs(model, batch).log_probs.mean())
    model.zero_grad()
    model.chunking = Chunking(9)
    compute_log_probs(model, batch).log_probs.mean().backward()
    assert torch.equal(model.emb.weight.grad, expected[1]["emb.weight"])


@torch.no_grad()
def test_a_transformer_is_read_in_chunks_without_gradients(tmp_path):
    from rwkv_rlhf.models import load_backbone_mmap

    tiny_transformer(tmp_path)
    model, batch = load_backbone_mmap(tmp_path), forest(1)
    expected = compute_log_probs(model, batch).log_probs
    model.chunking = Chunking(13)
    torch.testing.assert_close(compute_log_probs(model, batch).log_probs, expected)


def test_the_peak_hardly_grows_with_the_length_or_the_group():
    model = tiny_rwkv(layers=4, width=64, head_size=8)
    model.chunking = Chunking(256)

    def peak(replies, length):
        responses = [span([1 + at] * length, 1) for at in range(replies)]
        batch = pack([np.concatenate([span([1] * 32, 0), x]) for x in responses])
        model.zero_grad()
        with AllocationCounter() as counter:
            gradients(model, lambda: compute_log_probs(model, batch).log_probs.mean())
        return counter.peak

    assert max(peak(2, 2560), peak(20, 256)) < 1.1 * peak(2, 256)
