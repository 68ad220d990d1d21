"""All of `label` but the page."""

import json
import math
import random
import re
import shutil
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from itertools import combinations

import httpx2
import pytest
import torch

from rwkv_rlhf.cli import main
from rwkv_rlhf.cli.label import build_queue
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.schemas.kinds import PREFERENCE, UNPAIRED
from rwkv_rlhf.data.schemas.reader import read_records
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.objectives.preference import disagreement
from rwkv_rlhf.options.commands import LabelOptions
from rwkv_rlhf.options.generation import InferenceSamplingOptions
from rwkv_rlhf.serve.labelling import selection
from rwkv_rlhf.serve.labelling.rendering import render_turn
from rwkv_rlhf.serve.labelling.routes import build_label_app
from rwkv_rlhf.serve.labelling.selection import choose_pairs, join_by_prompt
from rwkv_rlhf.storage.label_database import LabelDatabase, Pair
from rwkv_rlhf.text import Message
from rwkv_rlhf.text.image_marks import images_in
from tests.helpers import ROOT, run, summary, tiny_reward_model, tiny_rwkv, write_rows
from tests.images.helpers import encoded, picture
from tests.serve.helpers import running


@pytest.fixture
def queue_of(tmp_path):
    def build(count=4, **options):
        rows = [{"prompt": f"q{n}", "responses": ["good", "bad"]} for n in range(count)]
        data = str(write_rows(tmp_path / "candidates.jsonl", rows))
        options = {"data": [data], "to": f"{tmp_path}/labels.db", "repeat_fraction": 0} | options
        return build_queue(LabelOptions(**options))

    return build


def side_of(queue, pair_id, labeller, reply):
    is_first = queue.database.pair(pair_id).first == reply
    return "left" if is_first == labeller.sees_first_on_left(pair_id) else "right"


def test_sides_are_shuffled_and_training_reads_the_winner(queue_of, tmp_path):
    queue, sides = queue_of(43), []
    ann = queue.labeller("Ann")
    for choice in ("tie", "both bad", "skip"):
        queue.answer(ann, queue.next_pair(ann), choice, f"It is a {choice}.")
    while pair_id := queue.next_pair(ann):
        sides.append(side_of(queue, pair_id, ann, "good"))
        queue.answer(ann, pair_id, sides[-1], "'); DROP TABLE labels; --")
    assert 10 < sides.count("left") < 30 and len(sides) == 40
    exported = write_rows(tmp_path / "exported.jsonl", list(queue.database.rows()))
    assert "It is a skip." in exported.read_text()
    for file in (f"{tmp_path}/labels.db", str(exported)):
        tie, both_bad, *records = read_records(file, PREFERENCE)
        assert tie.ranks == both_bad.ranks == (0, 0)
        assert [record.responses for record in records] == [("good", "bad")] * 40
        assert read_records(file, UNPAIRED)[0].labels == (False, False)


def test_people_get_pairs_of_their_own_but_for_the_repeated_share(queue_of):
    queue = queue_of(100, repeat_fraction=0.2)
    seen = {(ann := queue.labeller("Ann")): set(), (bo := queue.labeller("Bo")): set()}
    while any((shown := {person: queue.next_pair(person) for person in seen}).values()):
        for person, pair_id in shown.items():
            if pair_id:
                seen[person].add(pair_id)
                reply = "bad" if person is bo and pair_id % 2 else "good"
                queue.answer(person, pair_id, side_of(queue, pair_id, person, reply), "")
    repeated = seen[ann] & seen[bo]
    assert len(seen[ann] | seen[bo]) == 100 and 10 < len(repeated) < 30
    assert queue.agreement() == (sum(pair_id % 2 == 0 for pair_id in repeated), len(repeated))


def test_a_pair_goes_on_when_it_is_skipped_or_left_open(queue_of, monkeypatch):
    queue = queue_of()
    ann, bo, cy = map(queue.labeller, ("Ann", "Bo", "Cy"))
    queue.answer(ann, first := queue.next_pair(ann), "skip", "")
    assert queue.next_pair(bo) == first != queue.next_pair(ann)
    later = time.time() + 601
    monkeypatch.setattr(time, "time", lambda: later)
    assert queue.next_pair(cy) == first != queue.next_pair(bo)


def test_new_replies_do_not_reopen_a_prompt_and_no_answer_replaces_another(queue_of, tmp_path):
    queue = queue_of(8)
    while pair_id := queue.next_pair(ann := queue.labeller("Ann")):
        queue.answer(ann, pair_id, "tie", "")
    with pytest.raises(UserError, match="already"):
        queue.answer(ann, 1, "left", "")
    rows = [{"prompt": f"q{n}", "responses": ["new", "bad", "good", "x"]} for n in range(9)]
    more = str(write_rows(tmp_path / "more.jsonl", rows))
    queue = queue_of(data=[more])
    left = queue.pairs_left(queue.labeller("Ann"))
    assert [queue.database.pair(pair_id).prompt for pair_id in left] == ["q8"]
    with running(build_label_app(queue, "")) as url:
        body = {"labeller": "b", "pair": 1, "digest": "other", "choice": "left", "actions": 0}
        assert "not in the server" in httpx2.post(f"{url}/label/answer", json=body).text


@pytest.mark.parametrize("seed", range(3))
def test_the_database_equals_a_model_of_what_people_did(queue_of, tmp_path, seed):
    """Each person has a stack of answers, and a stack of the answers that they have undone."""
    rng, views = random.Random(seed), {}
    spellings = {"ann": ["Ann", "ann", " ANN"], "bo li": ["Bo Li", "bo  li"], "é": ["É", "e\u0301"]}
    done, undone = ({name: [] for name in spellings} for _ in range(2))
    sent = []

    def post(name, route, body):
        body = body | {"labeller": rng.choice(spellings[name])}
        return client.post(f"/label/{route}", json=body).raise_for_status().json()

    def act(name):
        view = views[name]
        if done[name] and (view["pair"] is None or rng.random() < 0.4):
            undone[name].append(done[name].pop())
            return "undo", {"actions": view["actions"]}
        if view["pair"] is None:
            return None
        choice = rng.choice(["left", "right", "tie", "both bad", "skip"])
        won = view[choice][0]["parts"][0]["text"] if choice in view else choice
        prompt, comment = view["prompt"][0]["parts"][0]["text"], f"note {len(sent)}"
        done[name].append((prompt, won, comment, choice))
        del undone[name][-1:]
        about = {key: view[key] for key in ("pair", "digest", "actions")}
        return "answer", about | {"choice": choice, "comment": comment}

    for restart in range(6):
        queue = queue_of(12, seed=restart)
        with running(build_label_app(queue, "")) as url, httpx2.Client(base_url=url) as client:
            for name in rng.choices(list(spellings), k=25):
                if name not in views or rng.random() < 0.1:
                    views[name] = post(name, "next", {})
                elif sent and rng.random() < 0.3:
                    name, *request = rng.choice([sent[-1], rng.choice(sent)])
                    views[name] = post(name, *request)
                    assert not views[name]["applied"]
                elif request := act(name):
                    sent.append((name, *request))
                    views[name] = post(name, *request)
                    assert views[name]["applied"]
                view = views[name]
                assert view["done"] == len(done[name])
                for prompt, _, comment, choice in undone[name][-1:]:
                    assert view["prompt"][0]["parts"][0]["text"] == prompt
                    assert (view["comment"], view["choice"]) == (comment, choice)
                fresh = [x["pair"] for x in views.values() if x["pair"] and "choice" not in x]
                assert len(fresh) == len(set(fresh))
                with closing(LabelDatabase(tmp_path / "labels.db")) as database:
                    rows = list(database.rows())
                sides = {"first": "response_a", "second": "response_b"}
                stored = [
                    (x["prompt"], x[sides.get(x["winner"], "winner")], x["comment"]) for x in rows
                ]
                assert sorted(stored) == sorted(x[:3] for own in done.values() for x in own)
                assert len({row["labeller"] for row in rows}) == sum(map(bool, done.values()))


def test_replies_that_differ_only_in_line_breaks_are_not_compared():
    same = ["a\nb", "a\r\nb", "a\n\nb\n", "\na\n \nb", (Message("assistant", "a\nb\n"),)]
    (joined,) = join_by_prompt([Record("q", (*same, "a b", "a\n  b"))])
    assert joined.responses == ("a\nb", "a b", "a\n  b")


def test_pairs_are_drawn_evenly_and_without_listing_them_all(monkeypatch):
    every = choose_pairs([Record("q", (*"abcde",))], None, 99, 0)
    assert sorted("".join(sorted(x[1:])) for x in every) == [
        *map("".join, combinations("abcde", 2))
    ]
    drawn = [choose_pairs([Record("q", (*"abc",))], None, 1, seed)[0][1:] for seed in range(600)]
    assert len(Counter(drawn)) == 6 and min(Counter(drawn).values()) > 70
    compared = []
    monkeypatch.setattr(
        selection, "disagreement", lambda *x: compared.append(len(x[0])) or disagreement(*x)
    )
    many = [Record("q", tuple(map(str, range(1000))))]
    assert len(choose_pairs(many, [torch.randn(1000, 2)], 3, 0)) == 3 and compared[0] < 20_000


def pictured(folder):
    """Writes two rows with an image each, and returns their file."""
    folder.mkdir()
    for number in range(2):
        picture(number).save(folder / f"{number}.png")
    rows = [{"prompt": "q", "images": [f"{n}.png"], "responses": ["a", "b"]} for n in range(2)]
    return str(write_rows(folder / "rows.jsonl", rows))


def image_bytes(file):
    return [
        x.read() for record in read_records(str(file), PREFERENCE) for x in images_in(record.prompt)
    ]


def test_the_database_holds_its_images(queue_of, tmp_path):
    queue = queue_of(data=[pictured(tmp_path / "first")])
    queue.answer(ann := queue.labeller("Ann"), queue.next_pair(ann), "left", "")
    (tmp_path / "first").rename(tmp_path / "second")
    queue = queue_of(data=[f"{tmp_path}/second/rows.jsonl"])
    (other,) = queue.pairs_left(ann := queue.labeller("Ann"))
    queue.answer(ann, other, "left", "")
    shutil.rmtree(tmp_path / "second")
    moved = shutil.move(tmp_path / "labels.db", tmp_path / "moved.db")
    assert sorted(image_bytes(moved)) == sorted(encoded(picture(n)) for n in range(2))


VERSION_1 = """
CREATE TABLE pairs (id INTEGER PRIMARY KEY, digest TEXT NOT NULL UNIQUE, prompt, first, second);
CREATE TABLE labels (id INTEGER PRIMARY KEY, pair_id, labeller, winner, comment, first_on_left,
    created DEFAULT '2026-01-01T00:00:00Z', undone DEFAULT 0);
CREATE UNIQUE INDEX one_answer ON labels (pair_id, labeller) WHERE NOT undone;
PRAGMA application_id = 1381452630; PRAGMA user_version = 1;
INSERT INTO labels (pair_id, labeller, winner, comment, first_on_left)
    VALUES (1, 'Ann', 'first', 'one', 1), (2, 'Ann', 'second', 'two', 0), (2, 'ann', 'tie', '', 1);
"""


def test_version_1_is_read_unchanged_and_migrated_by_label(queue_of, tmp_path, capsys):
    data, path = pictured(folder := tmp_path / "data"), tmp_path / "labels.db"
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.executescript(VERSION_1)
        for number in range(2):
            turn = {"role": "user", "content": "<image>q", "images": [f"{folder}/{number}.png"]}
            row = [Pair([turn], "a", "b").digest, json.dumps([turn]), '"a"', '"b"']
            connection.execute("INSERT INTO pairs VALUES (NULL, ?, ?, ?, ?)", row)
    before, images = path.read_bytes(), [encoded(picture(number)) for number in (0, 1, 1)]
    assert image_bytes(path) == images and path.read_bytes() == before

    (folder / "1.png").rename(folder / "away.png")
    LabelDatabase(path, for_writing=True).close()
    assert "1 answered pairs" in capsys.readouterr().err
    (folder / "away.png").rename(folder / "1.png")
    queue = queue_of(data=[data])
    ann = queue.labeller("ANN")
    assert queue.pairs_left(ann) == []
    queue.undo(ann)
    queue.answer(ann, queue.next_pair(ann), "both bad", "again")
    shutil.rmtree(folder)
    assert image_bytes(path) == images
    found = [(row["winner"], row["comment"]) for row in queue.database.rows()]
    assert found == [("first", "one"), ("second", "two"), ("both bad", "again")]


@pytest.mark.parametrize(
    ("text", "reasoning"),
    [
        ("<think>Hm.</think>Yes.", "Hm."),
        ("Close it with </think>, like so.", None),
        ("<think> opens a block.", None),
        ("<thinking> and </think> differ.", None),
        ("Write <think>this</think> first.", None),
    ],
)
def test_only_real_reasoning_is_folded(text, reasoning):
    shown = render_turn(Message("assistant", text))
    assert shown["reasoning"].get("text") == reasoning
    assert shown["parts"][0]["text"] == ("Yes." if reasoning else text)
    assert not render_turn(Message("user", text))["reasoning"]


def test_disagreement_on_paper():
    first = torch.tensor([[30.0, -30], [0, 0], [3, 3], [math.log(3), -math.log(3)]])
    three_to_one = math.log(4) - 0.75 * math.log(3)
    expected = [math.log(2), 0, 0, math.log(2) - three_to_one]
    offsets = torch.tensor([5.0, -7])
    found = disagreement(first + offsets, offsets.expand(4, 2))
    assert found.tolist() == pytest.approx(expected, abs=1e-5)


def test_the_most_disputed_come_first_and_each_prompt_before_any_again():
    records = [Record("p", ("a", "b", "c")), Record("q", ("d", "e"))]
    rewards = [torch.tensor([[0.0, 0], [2, -2], [9, -9]]), torch.tensor([[0.0, 0], [1, -1]])]
    pairs = choose_pairs(records, rewards, 2, 0)
    assert ["".join(sorted(pair[1:])) for pair in pairs] == ["ac", "de", "bc"]


def test_replies_from_a_policy_ordered_by_a_reward_model(queue_of, tmp_path):
    tiny_rwkv().save_pretrained(tmp_path / "policy")
    options = {"policy": f"{tmp_path}/policy", "samples": 3, "prompts": 3}
    options |= {"sampling": InferenceSamplingOptions(max_new_tokens=6)}
    (model := tiny_reward_model(heads=4)).save_pretrained(tmp_path / "rm")
    queue = queue_of(**options, reward_model=[f"{tmp_path}/rm"])
    pairs = list(map(queue.database.pair, queue.order))
    rewards = [model.score_heads([Record(pair.prompt, pair[1:])]) for pair in pairs]
    disputes = [float(disagreement(own[:1], own[1:])) for own in rewards]
    assert len(pairs) == 3 and disputes == sorted(disputes, reverse=True)
    tiny_reward_model().save_pretrained(tmp_path / "one")
    with pytest.raises(UserError, match="several heads"):
        queue_of(reward_model=[f"{tmp_path}/one"])


def test_a_file_that_is_not_ours_or_is_newer_is_left_alone(queue_of, tmp_path, error_of):
    path = tmp_path / "labels.db"
    queue_of().database.close()
    sqlite3.connect(path).execute("PRAGMA user_version = 3")
    sqlite3.connect(other := tmp_path / "other.db").execute("CREATE TABLE mine (x)")
    (text := tmp_path / "text.db").write_text("mine " * 100)
    for file, message in ((path, "3"), (other, "is not from"), (text, "not a database")):
        before = file.read_bytes()
        with pytest.raises(UserError, match=message):
            LabelDatabase(file, for_writing=True)
        assert file.read_bytes() == before
    assert "must end in .db" in error_of("label", "--data=x", "--to=x.jsonl")


@pytest.mark.slow
def test_generate_label_kill_rm_ppo(common, tmp_path):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"q{n}"} for n in range(12)])
    files = {name: tmp_path / name for name in ("replies.jsonl", "labels.db")}
    options = {"model": common["model.base"], "data": prompts, "to": files["replies.jsonl"]}
    run("generate", options | {"samples": 3, "sampling.max_new_tokens": 6})
    arguments = ["label", f"--data={files['replies.jsonl']}", f"--to={files['labels.db']}"]
    command = [sys.executable, "-m", "rwkv_rlhf", *arguments, "--port=0"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(x[0] for line in process.stderr if (x := re.search(r"http\S+", line)))
            view = httpx2.post(f"{url}/label/next", json={"labeller": "a"}, timeout=60).json()
            for _ in range(8):
                body = {key: view[key] for key in ("labeller", "pair", "digest", "actions")}
                body["choice"] = "left"
                view = httpx2.post(f"{url}/label/answer", json=body, timeout=60).json()
            with pytest.raises(SystemExit):  # a second command on the same file
                main(arguments)
        finally:
            process.kill()
    assert len(read_records(str(files["labels.db"]), PREFERENCE)) == 8
    short = common | {"trainer.max_steps": 2}
    run("rm", short | {"data.train": files["labels.db"], "output_dir": tmp_path / "rm"})
    ppo = {"reward.model": tmp_path / "rm/final", "sampling.max_new_tokens": 4}
    run("ppo", short | ppo | {"data.train": prompts})
    assert summary(common["output_dir"])["train/grad_norm"] > 0
