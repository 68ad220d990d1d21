import sys

import numpy as np
import pytest
import torch

from benchmarks.forks import measure_forks
from rwkv_rlhf import packing
from rwkv_rlhf.packing import pack, pack_rows, pack_segments, span
from tests.helpers import random_sequences


def test_layout_worked_out_on_paper():
    spans = [span([1, 2], 0), span([], 0), span([3], 1), span([], 1), span([4], 1), span([5, 6], 1)]
    batch = pack_segments(spans, [-1, -1, 0, 0, 1, 2], leaves=[5, 3, 4, 2])
    assert batch.tokens.tolist() == [1, 2, 3, 4, 5, 6]
    assert batch.kinds.tolist() == [0, 0, 1, 1, 1, 1]
    assert batch.previous.tolist() == [6, 0, 1, 7, 2, 4]
    assert batch.last.tolist() == [1, 7, 2, 1, 3, 5]
    assert batch.ends.tolist() == [5, 1, 3, 2]
    assert batch.loss_positions.tolist() == [2, 4, 5, 3, 2]
    assert batch.segments.table.tolist() == [
        [0, 2, -1],
        [2, 0, -1],
        [2, 1, 0],
        [3, 0, 0],
        [3, 1, 1],
        [4, 2, 2],
    ]
    assert batch.segments.levels.tolist() == [0, 2, 5, 6] and batch.roots == 2


def test_a_system_prompt_a_question_and_its_replies_are_each_computed_once():
    system, questions = [1] * 100, ([2] * 20, [3] * 20)
    batch = pack(
        [span([*system, *question, *[reply] * 5], 0) for reply in (4, 5) for question in questions]
    )
    assert batch.segments.table[:, 1:].tolist() == [
        [100, -1],
        [20, 0],
        [20, 0],
        *[[5, 1]] * 2,
        *[[5, 2]] * 2,
    ]
    assert batch.leaves.tolist() == [3, 5, 4, 6]


@pytest.mark.parametrize(
    ("shared", "sequences", "segments"), [(15, 2, 2), (16, 2, 3), (4, 4, 4), (4, 5, 6)]
)
def test_a_prefix_that_saves_too_little_is_repeated(shared, sequences, segments):
    batch = pack([span([0] * shared + [n + 1], 0) for n in range(sequences)])
    assert len(batch.segments.table) == segments


def test_a_prefix_is_shared_in_tokens_and_kinds():
    batch = pack([span([7] * 30, [0] * 25 + [1] * 5), span([7] * 30, [0] * 20 + [1] * 10)])
    assert batch.segments.table[:, 1].tolist() == [20, 10, 10]


@pytest.mark.parametrize("least", [1, 16])
@pytest.mark.parametrize("seed", range(20))
def test_each_sequence_can_be_read_back_and_no_prefix_is_repeated(monkeypatch, seed, least):
    monkeypatch.setattr(packing, "MIN_TOKENS_SAVED", least)
    batch, loss_positions = pack(sequences := random_sequences(seed)), []
    for sequence, position in zip(sequences, batch.ends.tolist(), strict=True):
        path = []
        while position < len(batch.tokens):
            path.insert(0, position)
            position = int(batch.previous[position])
        assert np.array_equal(span(batch.tokens[path], batch.kinds[path]), sequence)
        loss_positions += [position for position in path if batch.kinds[position] == 1]
    assert batch.loss_positions.tolist() == loss_positions

    parents = batch.segments.table[:, 2]
    assert parents.equal(parents.sort().values)
    levels = batch.segments.level_slices()
    for above, level in zip([slice(-1, 0), *levels], levels, strict=False):
        assert above.start <= parents[level].min() <= parents[level].max() < above.stop
    if least == 1:
        prefixes = {row[:end].tobytes() for row in sequences for end in range(1, len(row) + 1)}
        assert sum(map(len, packing.prefix_forest(sequences)[0])) == len(prefixes)


def test_replies_wait_behind_an_empty_segment_to_run_side_by_side():
    prompts = [[1] * 30 + [2] * 20, [1] * 30 + [3] * 20, [4] * 20]
    batch = pack([span(prompt + [reply] * 100, 0) for prompt in prompts for reply in (5, 6)])
    lengths = batch.segments.table[:, 1].tolist()
    assert [lengths[level] for level in batch.segments.level_slices()] == [
        [30, 20],
        [20, 20, 0],
        [100] * 6,
    ]


@pytest.mark.parametrize("system", [0, 200])
@pytest.mark.parametrize("median", [256, 2048])
def test_grpo_groups_keep_their_saving_and_wait_little_longer_than_unshared_rows(system, median):
    path, path_before, saving = measure_forks(system, median, seed=1)
    assert path <= 1.15 < path_before and saving >= 0.8


def test_the_work_on_a_chain_grows_with_its_depth_and_not_its_square():
    def calls(depth):
        trunk = span(np.arange(16 * depth), 0)
        sequences = [np.concatenate([trunk[: 16 * (n + 1)], span([0], 1)]) for n in range(depth)]
        count = [0]
        sys.setprofile(lambda *_: count.append(0))
        try:
            batch = pack(sequences)
        finally:
            sys.setprofile(None)
        assert len(batch.tokens) == 17 * depth and len(batch.segments.levels) == depth + 1
        return len(count)

    assert calls(1000) < 11 * calls(100)


def test_rows_pack_as_roots():
    tokens = torch.randint(9, (3, 4))
    expected = pack_segments([span(row, 1) for row in tokens.numpy()], [-1] * 3)
    torch.testing.assert_close(pack_rows(tokens), expected)
