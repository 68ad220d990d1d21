"""All of `label` but the page."""

import math
import re
import sqlite3
import subprocess
import sys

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
from rwkv_rlhf.serve.labelling.routes import build_label_app
from rwkv_rlhf.serve.labelling.selection import choose_pairs
from rwkv_rlhf.storage.label_database import LabelDatabase
from tests.helpers import ROOT, run, summary, tiny_reward_model, tiny_rwkv, write_rows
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
    return "left" if is_first == queue.is_first_on_left(pair_id, labeller) else "right"


def test_sides_are_shuffled_and_training_reads_the_winner(queue_of, tmp_path):
    queue, sides = queue_of(43), []
    for choice in ("tie", "both bad", "skip"):
        queue.answer("a", queue.next_pair("a"), choice, "")
    while pair_id := queue.next_pair("a"):
        sides.append(side_of(queue, pair_id, "a", "good"))
        queue.answer("a", pair_id, sides[-1], "'); DROP TABLE labels; --")
    assert 10 < sides.count("left") < 30 and len(sides) == 40
    tie, both_bad, *records = read_records(f"{tmp_path}/labels.db", PREFERENCE)
    assert tie.ranks == both_bad.ranks == (0, 0)
    assert [record.responses for record in records] == [("good", "bad")] * 40
    assert read_records(f"{tmp_path}/labels.db", UNPAIRED)[0].labels == (False, False)


def test_people_get_pairs_of_their_own_but_for_the_repeated_share(queue_of):
    queue, seen = queue_of(100, repeat_fraction=0.2), {"a": set(), "b": set()}
    while any((shown := {name: queue.next_pair(name) for name in seen}).values()):
        for name, pair_id in shown.items():
            if pair_id:
                seen[name].add(pair_id)
                reply = "bad" if name == "b" and pair_id % 2 else "good"
                queue.answer(name, pair_id, side_of(queue, pair_id, name, reply), "")
    repeated = seen["a"] & seen["b"]
    assert len(seen["a"] | seen["b"]) == 100 and 10 < len(repeated) < 30
    assert queue.agreement() == (sum(pair_id % 2 == 0 for pair_id in repeated), len(repeated))


def test_a_skipped_pair_goes_on_and_an_undone_answer_is_kept_apart(queue_of, tmp_path):
    queue = queue_of()
    queue.answer("a", first := queue.next_pair("a"), "skip", "")
    assert queue.next_pair("b") == first != queue.next_pair("a")
    queue.answer("b", first, "tie", "hm")
    queue = queue_of(seed=1)
    assert len(queue.pairs_left("c")) == 3
    assert (queue.undo("b"), queue.next_pair("b"), list(queue.database.rows())) == ("hm", first, [])
    stored = sqlite3.connect(tmp_path / "labels.db").execute("SELECT winner, undone FROM labels")
    assert stored.fetchall() == [("skip", 0), ("tie", 1)]


def test_new_replies_do_not_reopen_a_prompt_and_no_answer_replaces_another(queue_of, tmp_path):
    queue = queue_of(8)
    while pair_id := queue.next_pair("a"):
        queue.answer("a", pair_id, "tie", "")
    with pytest.raises(UserError, match="another tab"):
        queue.answer("a", 1, "left", "")
    rows = [{"prompt": f"q{n}", "responses": ["new", "bad", "good", "x"]} for n in range(9)]
    more = str(write_rows(tmp_path / "more.jsonl", rows))
    queue = queue_of(data=[more])
    assert [queue.database.pair(x).prompt for x in queue.pairs_left("a")] == ["q8"]
    with running(build_label_app(queue, "")) as url:
        body = {"labeller": "b", "pair": 1, "digest": "of another database", "choice": "left"}
        assert httpx2.post(f"{url}/label/answer", json=body, timeout=60).status_code == 422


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
    sqlite3.connect(path).execute("PRAGMA user_version = 2")
    sqlite3.connect(other := tmp_path / "other.db").execute("CREATE TABLE mine (x)")
    (text := tmp_path / "text.db").write_text("mine " * 100)
    for file, message in ((path, "2"), (other, "is not from"), (text, "not a database")):
        before = file.read_bytes()
        with pytest.raises(UserError, match=message):
            LabelDatabase(file, create=True)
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
                body = {
                    "labeller": "a",
                    "pair": view["pair"],
                    "digest": view["digest"],
                    "choice": "left",
                }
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
