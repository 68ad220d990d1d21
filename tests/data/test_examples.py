import random
from collections import Counter
from itertools import chain

import pytest

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.tokenized.batches import BatchPlan
from rwkv_rlhf.data.tokenized.examples import Truncation, encode, truncate_and_count
from rwkv_rlhf.data.tokenized.split import split_keys, validation_mask
from rwkv_rlhf.text import ByteTokenizer, ChatFormat


def test_cutting_is_from_the_left_and_counted():
    records = [
        Record("0123456789", ("ab", "c")),
        Record("0123456789", ("abcdefghijkl", "")),
        Record("0", ("abcdefghijklX", "abcdefghijklY")),
        Record("0", ("a", "a")),
    ]
    chat_format, counts = ChatFormat(ByteTokenizer(), "plain"), Counter()
    examples = filter(
        None,
        [
            truncate_and_count(encode(record, chat_format, True), Truncation(12), counts)
            for record in records
        ],
    )
    shown = [[bytes(x[:, 0].tolist()) for x in example.sequences()] for example in examples]
    assert shown == [[b"\00023456789ab\0", b"\00023456789c\0"], [b"\00089abcdefgh\0", b"\00089\0"]]
    assert counts == {
        "with the prompt cut": 2,
        "with a response cut": 1,
        "with an empty response": 1,
        "dropped, responses identical once cut": 1,
        "dropped, responses identical": 1,
    }


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("prompted", [True, False])
def test_a_split_shares_no_text(seed, prompted):
    rng = random.Random(seed)

    def text(choices):
        return str(rng.randrange(choices))

    records = [Record(text(60) * prompted, (text(700), text(700))) for _ in range(200)]
    held = validation_mask(
        200, [(i, x) for i in range(200) for x in split_keys(records[i])], 0.1, seed
    )
    sides = [set(), set()]
    for record, side in zip(records, held, strict=True):
        sides[int(side)] |= {record.prompt} if prompted else set(record.responses)
    assert not sides[0] & sides[1]
    assert 18 <= sum(held) <= 20


def test_one_prompt_cannot_be_split():
    assert not any(validation_mask(5, [(i, 7) for i in range(5)], 0.1, 0))


@pytest.mark.parametrize("seed", range(20))
def test_an_epoch_counts_each_example_once_with_as_many_microbatches_on_all_ranks(seed):
    rng = random.Random(seed)
    schedule = BatchPlan(rng.randint(1, 4), rng.randint(1, 3), rng.randint(1, 4), seed)
    tokens = [rng.randint(1, 50) for _ in range(rng.randint(1, 60))]
    steps = schedule.steps_per_epoch(len(tokens))
    training = [schedule.step_indices(step, len(tokens)) for step in range(steps, 2 * steps)]
    for epoch in (training, schedule.sequential_batches(len(tokens))):
        seen = Counter()
        for indices in epoch:
            sizes = [tokens[index] for index in indices]
            by_rank = [
                schedule.split_microbatches(indices, sizes, rank)
                for rank in range(schedule.world_size)
            ]
            assert len(set(map(len, by_rank))) == 1
            for microbatch in chain(*by_rank):
                assert microbatch.indices
                seen.update([] if microbatch.is_padding else microbatch.indices)
        assert seen == dict.fromkeys(range(len(tokens)), 1)


def test_each_epoch_has_its_own_order():
    assert (
        BatchPlan(50).step_indices(0, 50)
        != BatchPlan(50).step_indices(1, 50)
        != BatchPlan(50, seed=1).step_indices(1, 50)
    )
