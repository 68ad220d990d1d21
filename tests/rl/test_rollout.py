import numpy as np
import torch

from rwkv_rlhf.data.tokenized.examples import Example
from rwkv_rlhf.models.log_probs import compute_log_probs, pack_examples
from rwkv_rlhf.packing import TokenKind, span
from rwkv_rlhf.rl.rollout import Rollout, build_loss_mask, scatter_tokens
from tests.helpers import tiny_rwkv, trained


def sampled(*tokens):
    return span(tokens, TokenKind.RESPONSE)


def put_in(*tokens):
    return span(tokens, TokenKind.PROMPT)


EXAMPLES = [
    Example(put_in(0, 1), (np.concatenate([sampled(2), put_in(3, 4), sampled(5)]), sampled(6))),
    Example(put_in(0), (sampled(7, 8), sampled(9))),
]


def test_text_that_was_put_in_is_a_hole_and_tokens_keep_their_places():
    mask, model = build_loss_mask(EXAMPLES), tiny_rwkv()
    assert mask.int().tolist() == [[[1, 0, 0, 1], [1, 0, 0, 0]], [[1, 1, 0, 0], [1, 0, 0, 0]]]
    flat = compute_log_probs(model, pack_examples(EXAMPLES, model.device)).log_probs.detach()
    table = scatter_tokens(flat, mask)
    after_the_hole = model(torch.tensor([[0, 1, 2, 3, 4]]))[0, -1].log_softmax(0)[5]
    torch.testing.assert_close(table[0, 0, 3], after_the_hole)

    stopped = mask[..., 0]
    rollout = Rollout(
        EXAMPLES, stopped, mask.sum(-1), stopped.float(), mask, table, table, table, 0 * table
    )
    assert rollout.select_tokens(table, [1, 0]).tolist() == flat.roll(3).tolist()
    torch.testing.assert_close(rollout.kl[0, 0], flat[:2].sum())


def test_a_microbatch_of_padding_changes_no_log_probability(ppo, monkeypatch):
    module = trained("ppo", ppo | {"trainer.max_steps": 0})
    groups = module.sample_for_training([0, 1])
    expected = module.collector.collect(groups)
    schedule = type(module.context.batch_plan)
    split = schedule.split_microbatches

    def with_padding(*arguments):
        microbatches = split(*arguments)
        return [*microbatches, microbatches[0]._replace(is_padding=True)]

    monkeypatch.setattr(schedule, "split_microbatches", with_padding)
    assert torch.equal(module.collector.collect(groups).log_probs, expected.log_probs)
    assert expected.log_probs[expected.loss_mask].max() < 0
