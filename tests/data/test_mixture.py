"""A mixture's order, and how its sources are given and read."""

import json
import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

from rwkv_rlhf.cli import main
from rwkv_rlhf.data.dataset import load_dataset
from rwkv_rlhf.data.schemas.kinds import PREFERENCE, SUPERVISED
from rwkv_rlhf.data.tokenized.examples import Truncation
from rwkv_rlhf.data.tokenized.mixture import Mixture, describe_sources
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.methods.launch import parse_run_options
from rwkv_rlhf.options.data_sources import parse_sources
from rwkv_rlhf.options.run import DataOptions
from rwkv_rlhf.text import ByteTokenizer, ChatFormat
from tests.helpers import write_rows

OWN_COLUMNS = {"prompt": "Ask", "chosen": "Good", "rejected": "Bad"}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """Six pairs in a.jsonl, and two in b.csv under names of its own."""
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": f"a{n}", "chosen": "yes", "rejected": "no"} for n in range(6)]
    write_rows(tmp_path / "a.jsonl", rows)
    (tmp_path / "b.csv").write_text("Ask,Good,Bad\nb0,up,down\nb1,up,down\n")


def load(train, kind=PREFERENCE, **options):
    options = DataOptions(train=train, cache_dir="cache", **{"val_fraction": 0} | options)
    return load_dataset(options, kind, ChatFormat(ByteTokenizer()), Truncation(None))


def text(tokens):
    return bytes(tokens[:, 0].tolist()).decode().strip("\0")


def test_the_counts_on_paper():
    """Of 7 draws, half is 3.5, so 4. Then 3/5 of the other 3 is 1.8, so 2. That leaves 1."""
    assert Mixture([9, 9, 9], [5, 3, 2]).counts(7) == [4, 2, 1]
    assert Mixture([9, 9, 9], [0.5, 0.3, 0.2]).counts(10**18) == [x * 10**17 for x in (5, 3, 2)]
    mixture = Mixture([2, 6], [3, 1])
    assert [mixture.counts(draws)[1] for draws in range(9)] == [0, 0, 0, 1, 1, 1, 1, 2, 2]
    assert mixture.draws_per_example() == pytest.approx([3] * 2 + [1 / 3] * 6)


@pytest.mark.parametrize("seed", range(25))
def test_shares_hold_at_every_step_and_no_record_repeats_early(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 30) for _ in range(rng.randint(2, 6))]
    weights = [rng.choice([1, 2, 7, 0.01, rng.random() + 0.1]) for _ in sizes]
    mixture, batch_size = Mixture(sizes, weights), rng.randint(1, 12)
    seen, steps = np.zeros(sum(sizes), int), []
    for step in range(40):
        steps.append(mixture.step_indices(step, batch_size, seed))
        assert len(steps[-1]) == batch_size
        np.add.at(seen, steps[-1], 1)
        for own, weight in zip(np.split(seen, np.cumsum(sizes)[:-1]), weights, strict=True):
            assert abs(own.sum() - seen.sum() * weight / sum(weights)) <= (len(sizes) - 1) / 2
            assert own.max() - own.min() <= 1
    for step in rng.sample(range(40), 5):  # a resumed run has computed no earlier step
        assert Mixture(sizes, weights).step_indices(step, batch_size, seed) == steps[step]


def test_the_order_changes_with_the_seed_and_the_pass_but_not_with_the_weights_scale():
    mixture = Mixture([30, 10], [3, 1])
    first, second = (mixture.step_indices(step, 4, seed=0) for step in (0, 10))
    assert set(first) != set(second) and set(first) != set(mixture.step_indices(0, 4, seed=1))
    assert Mixture([30, 10], [0.3, 0.1]).step_indices(0, 4, seed=0) == first
    places = {np.argmax(mixture.step_indices(step, 4, seed=0)) for step in range(40)}
    assert places == {0, 1, 2, 3}


def test_further_draws_follow_the_shares():
    drawn = Counter(Mixture([1, 2], [3, 1]).sample(4000, np.random.default_rng(0)))
    assert [drawn[index] for index in range(3)] == pytest.approx([3000, 500, 500], abs=90)


def test_the_report_on_paper():
    weighted = parse_sources([{"path": "a", "weight": 3}, "b"])
    assert describe_sources(weighted, [1000, 3000], 4000, "an epoch").splitlines()[1:] == [
        "  a: 1,000 records, a share of 75.0%, 3.00 passes in an epoch.",
        "  b: 3,000 records, a share of 25.0%, 0.33 passes in an epoch, which leaves 2,000 of them "
        "unseen.",
    ]
    assert describe_sources(parse_sources(["a", "b", "c"]), [1, 3, 0], 8, "it").splitlines() == [
        "The sources are joined:",
        "  a: 1 records, a share of 25.0%, 2.00 passes in it.",
        "  b: 3 records, a share of 75.0%, 2.00 passes in it.",
        "  c: 0 records.",
    ]


def test_flags_and_configs_give_the_same_list(tmp_path):
    expected = [{"path": "a.jsonl", "weight": 0.001, "columns": {"first": "x[0].y"}}, "[bc].csv"]
    source = "{path: a.jsonl, weight: 1e-3, columns: {first: x[0].y}}"
    (tmp_path / "run.yaml").write_text(f"data: {{train: {json.dumps(expected)}, val: {{path: v}}}}")
    for arguments in (
        ["--data.train", source, "--data.train=[bc].csv"],
        ["--data.train", f"[{source}, '[bc].csv']"],
        ["--data.train", json.dumps(expected)],
        ["--config", "run.yaml"],
    ):
        data = parse_run_options("rm", arguments).data
        assert data.train == expected
    assert data.val == [{"path": "v"}]


@pytest.mark.parametrize(
    ("source", "fix"),
    [
        ("{path: b, weight: 0}", "remove it from the list"),
        ("{path: b, weight: -1}", "must be greater than 0"),
        ("{path: b, weight: .nan}", "must be a finite number"),
        ("{path: b, weight: .inf}", "must be a finite number"),
        ("{path: b, weight: true}", "must be a valid number"),
        ("{path: b, weight: much}", "must be a valid number"),
        ("{path: b, wieght: 2}", "Did you mean weight?"),
        ("{path: b, columns: [chosen]}", "must be a valid dictionary"),
        ("{weight: 2}", "It has no path"),
        ("3", "It has no path"),
    ],
)
def test_a_bad_source_is_refused_as_the_options_are_parsed(tmp_path, source, fix):
    (tmp_path / "run.yaml").write_text(f"data: {{val: [a, {source}]}}")
    for arguments in (["--data.val", f"[a, {source}]"], ["--config", "run.yaml"]):
        with pytest.raises(UserError, match=f"Source 2 of data.val is invalid.*{fix}"):
            parse_run_options("sft", arguments)


def test_own_columns_replace_the_common_ones_and_key_the_cache():
    flipped = OWN_COLUMNS | {"chosen": "Bad", "rejected": "Good"}
    for columns, best in ((OWN_COLUMNS, "up"), (flipped, "down")):
        data = load(["a.jsonl", {"path": "b.csv", "columns": columns}])
        assert [text(example.responses[0]) for example in data.train] == ["yes"] * 6 + [best] * 2
        assert data.train_sizes == [6, 2] and data.mixture is None
    assert (
        load([{"path": "a.jsonl", "columns": {}}, "b.csv"], columns=flipped).digest == data.digest
    )
    with pytest.raises(UserError, match=r"(?s)b.csv, line 2.*write it as \{path: FILE, columns"):
        load(["a.jsonl", "b.csv"])
    with pytest.raises(UserError, match="chose is not a role"):
        load(["a.jsonl", {"path": "b.csv", "columns": {"chose": "Good"}}])


def test_a_glob_is_one_source_and_the_split_spans_all_sources(tmp_path):
    for name in ("part1", "part2"):
        rows = [{"prompt": f"a{n}", "chosen": name, "rejected": "no"} for n in range(6)]
        write_rows(tmp_path / f"{name}.jsonl", rows)
    data = load([{"path": "a.jsonl", "weight": 3}, "part*.jsonl"], val_fraction=1 / 3)
    assert data.mixture.sizes == [4, 8] and data.mixture.shares == [Fraction(3, 4), Fraction(1, 4)]
    assert {text(x.prompt) for x in data.train}.isdisjoint(text(x.prompt) for x in data.val)


def test_scored_rows_are_compared_across_sources_only_if_those_are_joined(tmp_path):
    for name, scores in (("low", (2, 3)), ("high", (20, 30))):
        rows = [{"prompt": "q", "response": f"{score}", "score": score} for score in scores]
        write_rows(tmp_path / f"{name}.jsonl", rows)

    def responses(sources, kind):
        return [list(map(text, example.responses)) for example in load(sources, kind).train]

    joined, weighted = (
        ["low.jsonl", "high.jsonl"],
        [{"path": "low.jsonl", "weight": 1}, "high.jsonl"],
    )
    assert responses(joined, PREFERENCE) == [["30", "20", "3", "2"]]
    assert responses(weighted, PREFERENCE) == [["3", "2"], ["30", "20"]]
    assert responses(weighted, SUPERVISED) == [["3"], ["30"]]


def test_a_weighted_source_with_no_records_is_refused(tmp_path):
    write_rows(tmp_path / "same.jsonl", [{"prompt": "q", "chosen": "x", "rejected": "x"}])
    assert load(["a.jsonl", "same.jsonl"]).train_sizes == [6, 0]
    with pytest.raises(UserError, match=r"No record of same\.jsonl is left to train on"):
        load([{"path": "a.jsonl", "weight": 2}, "same.jsonl"])


def test_a_warning_about_a_later_source_names_it(tmp_path, capsys):
    write_rows(tmp_path / "plain.jsonl", [{"prompt": "p", "response": "r"}])
    write_rows(tmp_path / "flagged.jsonl", [{"prompt": "q", "response": "r", "toxic": True}])
    load(["plain.jsonl", "flagged.jsonl"], SUPERVISED)
    said = capsys.readouterr().err
    assert "flagged.jsonl: Warning: every reply is learned, whatever its toxic" in said


def test_the_data_and_plan_commands_take_a_mixture(capsys):
    own = json.dumps({"path": "b.csv", "weight": 3, "columns": OWN_COLUMNS})
    main(["data", own, "a.jsonl", f"--data.val={own}", "--model.tokenizer=bytes"])
    shown = capsys.readouterr().out
    assert "b.csv: 2 records, a share of 75.0%, 3.00 passes in an epoch." in shown
    assert (
        "leaves 4 of them unseen" in shown and "read as preferences" in shown and "2 of 2" in shown
    )
    main(["plan", "rm", "--size=0.1B", "--json", f"--data.train={own}", "--data.train=a.jsonl"])
    assert json.loads(capsys.readouterr().out)["fits"]
