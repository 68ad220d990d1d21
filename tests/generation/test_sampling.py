import itertools
import math
from collections import Counter

import pytest
import torch

from rwkv_rlhf.generation.decoding.sampling import (
    ALL_FEATURES,
    Features,
    SlotSettings,
    count_tokens,
    keep_likeliest,
    sample_token,
    settings_table,
)
from rwkv_rlhf.options.generation import InferenceSamplingOptions as Options
from tests.generation.helpers import engine_of, generated
from tests.helpers import tiny_rwkv


def sample(logits, uniforms, options, counts=None):
    settings = SlotSettings.from_table(settings_table([options] * len(logits)))
    return sample_token(logits, uniforms, settings, Features.needed_by([options]), counts)


@pytest.mark.parametrize("seed", range(4))
def test_the_filters_keep_what_transformers_keeps_by_sorting(seed):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    torch.manual_seed(seed)
    cases = list(itertools.product([0, 1, 40, 3000], [1e-9, 0.3, 0.9, 0.99, 1]))
    logits = torch.randn(len(cases), 65536) * (1 + seed)
    kept = keep_likeliest(logits.softmax(1), *torch.tensor(cases).T) > 0
    for row, found, (top_k, top_p) in zip(logits.double(), kept, cases, strict=True):
        expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 65536)(None, row[None]))
        differing = row[found != expected[0].isfinite()]
        # Only tokens that tie with the last one kept, to within rounding, may differ.
        assert ((differing - row[expected[0].isfinite()].min()).abs() < 1e-4).all()


def test_a_row_is_sampled_alike_whatever_the_other_rows_need():
    torch.manual_seed(0)
    mix = [Options(temperature=x) for x in (0, 1e-40, 0.5, 2)]
    mix += [Options(top_p=0.5), Options(top_k=3), Options(presence_penalty=9, temperature=0)]
    logits, uniforms = 3 * torch.randn(len(mix) + 1, 1024), torch.rand(len(mix) + 1)
    logits[-1], counts = math.nan, (logits > 5).float()
    settings = SlotSettings.from_table(settings_table([*mix, Options(top_p=0.5)]))
    tokens, log_probs = sample_token(logits, uniforms, settings, ALL_FEATURES, counts.clone())
    for row, options in enumerate(mix):
        own = counts[[row]] if options.has_penalties else None
        assert sample(logits[[row]], uniforms[[row]], options, own) == (tokens[row], log_probs[row])
    assert tokens[:2].tolist() == logits[:2].argmax(1).tolist() and log_probs[-1].isnan()


@pytest.mark.parametrize("vocab_size", [5, 1024])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1}, [0, 0.1, 0.6, 0.3, 0]),
        ({"temperature": 0.5}, [0, 1 / 46, 36 / 46, 9 / 46, 0]),
        ({"temperature": 0}, [0, 0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 2}, [0, 0, 2 / 3, 1 / 3, 0]),
        ({"temperature": 1, "top_p": 0.61}, [0, 0, 2 / 3, 1 / 3, 0]),
        ({"temperature": 1, "top_p": 0.01, "top_k": 9999}, [0, 0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_by_their_probability(options, expected, vocab_size):
    places = torch.linspace(0, vocab_size - 1, 5).long()
    probs = torch.zeros(vocab_size).index_put_((places,), torch.tensor([0, 0.1, 0.6, 0.3, 0]))
    uniforms = torch.linspace(0, 1 - 2**-24, 4000)
    tokens, _ = sample(probs.log().expand(4000, -1), uniforms, Options(**options))
    shares = tokens.bincount(minlength=vocab_size) / 4000
    assert shares[places].tolist() == pytest.approx(expected, abs=6e-4)
    assert int(shares.count_nonzero()) == sum(map(bool, expected))


def test_penalties_on_paper():
    """Token 0 came twice and token 1 once, so they lose 1 + 0.75 and 1 + 1 of their logits."""
    options = Options(temperature=0, presence_penalty=1, frequency_penalty=1, penalty_decay=0.5)
    counts = count_tokens([0, 0, 1], 3, 0.5).repeat(2, 1)
    assert counts[0].tolist() == [0.75, 1, 0]
    logits = torch.tensor([[1.8, 2.0, 0], [1.7, 1.9, 0]])
    tokens, log_probs = sample(logits, torch.zeros(2), options, counts)
    assert tokens.tolist() == [0, 2]
    assert counts.tolist() == [[1.375, 0.5, 0], [0.375, 0.5, 1]]
    assert log_probs[1] == pytest.approx(-math.log(math.exp(1.7) + math.exp(1.9) + 1))


def test_whole_replies_come_as_often_as_their_exact_probability():
    model, samples, toy = tiny_rwkv(), 3000, [97, 98, 99]
    mask = torch.full([256], -math.inf).index_fill(0, torch.tensor(toy), 0)
    model.head.register_forward_hook(lambda _, __, logits: logits + mask)
    options = Options(max_new_tokens=3, temperature=1)
    (request,) = generated(engine_of(model, 500), [[0, 5]], options, samples)
    found = Counter(tuple(reply.token_ids) for reply in request.replies)

    replies = torch.tensor(list(itertools.product(toy, repeat=3)))
    logits = model(torch.cat([torch.tensor([[0, 5]] * 27), replies], 1))[:, 1:-1].detach()
    expected = samples * logits.softmax(-1).gather(2, replies[..., None]).prod(1)[:, 0]
    observed = torch.tensor([found[tuple(reply)] for reply in replies.tolist()])
    assert expected.max() > 3 * expected.min() and observed.sum() == samples
    assert ((observed - expected) ** 2 / expected).sum() < 54  # chi-squared, p = 0.001
