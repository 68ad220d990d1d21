import torch

from rwkv_rlhf.packing import Fork, fork, pack, pack_rows, span


def test_layout_worked_out_on_paper():
    batch = pack(
        [
            Fork(span([1, 2], 0), [span([3], 1), span([], 1), span([4, 5], 1)]),
            Fork(span([], 0), [span([6], 1)]),
        ]
    )
    assert batch.tokens.tolist() == [1, 2, 3, 4, 5, 6]
    assert batch.kinds.tolist() == [0, 0, 1, 1, 1, 1]
    assert batch.previous.tolist() == [6, 0, 1, 1, 3, 7]
    assert batch.last.tolist() == [1, 7, 2, 1, 4, 5]
    assert batch.segments.tolist() == [
        [0, 2, -1],
        [2, 0, -1],
        [2, 1, 0],
        [3, 0, 0],
        [3, 2, 0],
        [5, 1, 1],
    ]


def test_a_stem_is_shared_in_tokens_and_kinds():
    stem, branches = fork([span([1, 2, 3, 4], [0, 0, 0, 1]), span([1, 2, 3], [0, 0, 1])])
    assert stem[:, 0].tolist() == [1, 2]
    assert [branch[:, 0].tolist() for branch in branches] == [[3, 4], [3]]


def test_rows_pack_as_stems():
    tokens = torch.randint(9, (3, 4))
    torch.testing.assert_close(
        pack_rows(tokens), pack([Fork(span(row, 1)) for row in tokens.numpy()])
    )
