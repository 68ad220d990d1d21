"""`eval`, `data`, `score --explain` and `chat --best_of`."""

import io
import json
import sys
from html.parser import HTMLParser

import pytest
import torch

from rwkv_rlhf.cli import main
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.schemas.kinds import PREFERENCE
from rwkv_rlhf.data.schemas.reader import read_records
from rwkv_rlhf.evaluation.accuracy import accuracy_report
from rwkv_rlhf.evaluation.policies import best_of_n
from rwkv_rlhf.evaluation.report import Proportion
from tests.helpers import VERSIONS, noised, tiny_reward_model, tiny_rwkv, write_rows

MARKUP = "<script>alert(1)</script> [bold]x[/bold] $a_{$ \x1b[2J"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = tiny_reward_model()
    made.save_pretrained("rm")
    return made


def printed(capsys, *arguments):
    main(list(map(str, arguments)))
    return capsys.readouterr().out


def test_wilsons_interval():
    rate = Proportion.of([1] * 81 + [0] * 182)  # Newcombe (1998), his first example
    assert (rate.low, rate.high) == pytest.approx((0.2553, 0.3662), abs=1e-4)


def test_the_figures_worked_out_on_paper():
    sides = [("aaaa", "b"), ("a", "bbbb"), ("aa", "bb"), ("a", "b")]
    records = [Record("", side) for side in sides[:3]] + [Record("", sides[3], ranks=(0, 0))]
    odds = torch.tensor(3.0).log().item()
    found = accuracy_report(
        records, [[odds, 0], [0, odds], [odds, 0], [odds, 0]], list("xxyy")
    ).figures
    assert (found["accuracy"], found["longer_wins"], found["ties"]) == (2 / 3, 0.5, 1)
    assert {x: y["accuracy"] for x, y in found["by_category"].items()} == {"x": 0.5, "y": 1}
    by_length = {x: y["accuracy"] for x, y in found["by_length"].items()}
    assert by_length == {"much shorter": 0, "about as long": 1, "much longer": 1}
    assert found["calibration_error"] == pytest.approx(3 / 4 - 2.5 / 4)
    assert [x["rejected"] for x in found["mistakes"]] == ["bbbb"]
    assert best_of_n(
        torch.tensor([[3.0, 1, 2]]), torch.tensor([[30.0, 99, 0]]), 2
    ) == pytest.approx(20)


def test_eval_writes_one_page_in_which_text_stays_text(model, tmp_path, capsys, error_of):
    rows = [
        {"chosen": a, "rejected": b, "Topic": MARKUP} for a, b in ((MARKUP, "b"), ("b", MARKUP))
    ]
    command = ["eval", "--model=rm", "--data", write_rows(tmp_path / "x.jsonl", rows), "--by=topic"]
    assert json.loads(printed(capsys, *command, "--json"))["accuracy"] == 0.5
    assert "\x1b" not in printed(capsys, *command)

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((tmp_path / "eval.html").read_text())
    assert "script" not in dict(tags) and texts.count(MARKUP.replace("\x1b", "\\x1b")) == 2
    sources = [dict(attributes)["src"] for tag, attributes in tags if tag == "img"]
    assert len(sources) == 3 and all(source.startswith("data:image/png") for source in sources)
    assert "not an earlier report" in error_of(*command, "--report=x.jsonl")
    assert "There is no column kind" in error_of(*command, "--by=kind")


def test_two_policies_and_best_of_n(model, tmp_path, capsys):
    policy = tiny_rwkv()
    policy.save_pretrained("a")
    noised(policy, 0.05).save_pretrained("b")
    command = ["eval", "--model=rm", "--data=bundled:demo/prompts.jsonl", "--prompts=40", "--json"]
    command += ["--sampling.max_new_tokens=5", "--policy=a"]
    same = json.loads(printed(capsys, *command, "--baseline=a", "--best_of=6"))
    assert (
        same["kl"] == pytest.approx(0, abs=1e-4) and same["interval"][0] < 0.5 < same["interval"][1]
    )
    curve = {point["n"]: point["reward"] for point in same["best_of"]}
    assert list(curve) == [1, 2, 4, 6] and curve[1] < curve[2] < curve[4] < curve[6]
    assert json.loads(printed(capsys, *command, "--baseline=b"))["kl"] > 0.5


@pytest.mark.parametrize("version", VERSIONS)
def test_a_trace_holds_the_score_of_each_prefix(version):
    model = tiny_reward_model(version)
    trace, tokens = model.trace("q", "aé"), torch.tensor([[0, *"qaé".encode(), 0]])
    assert trace.tokens == ["a", "", "é", ""]
    prefixes = [model(tokens[:, :end], prompt_lengths=[2]).item() for end in range(2, 7)]
    assert [trace.start, *trace.scores.tolist()] == pytest.approx(prefixes, abs=1e-5)
    assert trace.scores[-1].item() == pytest.approx(model.score("q", "aé").item(), abs=1e-5)


def test_score_explains_and_gives_the_spread_of_several_models(model, capsys, error_of):
    command = ["score", "--model=rm", "--prompt=q", "--response=[bold]a"]
    found = json.loads(printed(capsys, *command, "--explain", "--json"))
    assert found["traces"][0]["scores"] == pytest.approx(
        model.trace("q", "[bold]a").scores.tolist()
    )
    assert "[bold]a¶" in printed(capsys, *command, "--explain")
    assert "needs an ensemble" in error_of(*command, "--spread")

    (other := tiny_reward_model()).save_pretrained("other")
    found = json.loads(printed(capsys, *command, "--model=other", "--spread", "--json"))
    a, b = (member.score("q", "[bold]a").item() for member in (model, other))
    assert [*found["scores"], *found["spreads"]] == pytest.approx(
        [(a + b) / 2, abs(a - b) / 2], abs=1e-5
    )


def test_chat_shows_the_best_of_n(model, tmp_path, capsys, monkeypatch):
    policy = tiny_rwkv()
    policy.head.weight.data[128:] = policy.head.weight.data[:33] = 0  # so that it says ASCII
    policy.save_pretrained("policy")
    code = "def f(completions):\n    said = [x[0]['content'] for x in completions]\n"
    (tmp_path / "f.py").write_text(
        code + "    print(*said, sep='\\n')\n    return [sum(x.encode()) for x in said]"
    )
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n"))
    command = [
        "chat",
        "--model=policy",
        "--sampling.max_new_tokens=4",
        "--sampling.top_k=9",
        "--seed=0",
    ]
    *sampled, shown = printed(
        capsys, *command, "--best_of=5", "--reward.function=f.py:f"
    ).splitlines()
    assert len(set(sampled)) == 5 and shown == max(sampled, key=lambda x: sum(x.encode()))


def test_data_shows_what_matters(tmp_path, capsys):
    pairs = [(MARKUP, "aaa", "b"), ("p", "aa", "b"), ("p", "aa", "b"), ("p", "b", "aa")]
    rows = [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in pairs]
    path, val = write_rows(tmp_path / "x.jsonl", rows), write_rows(tmp_path / "val.jsonl", rows[:1])
    lines = printed(capsys, "data", "--json", path).splitlines()
    assert json.loads(lines[1]) == {"prompt": "p", "responses": ["aa", "b"]} and len(lines) == 4

    options = [f"--data.val={val}", "--model.tokenizer=bytes", "--data.max_length=50"]
    shown = " ".join(printed(capsys, "data", path, *options).replace("│", "").split())
    facts = ["chosen and rejected", "[bold]x[/bold]", "\\x1b[2J", "aaa¶", "Duplicates 1"]
    facts += ["Contradictory pairs 1", "wins 0.750", "overlap 1 of 1", "prompt cut 1"]
    assert [fact for fact in facts if fact not in shown] == []


def test_data_takes_the_options_that_its_messages_name(tmp_path, capsys, error_of, model):
    (tmp_path / "x.csv").write_text("a,b,1\n")
    columns = ["--data.columns", "{first: 1, second: 2, label: 3}"]
    assert "--data.labels" in error_of("data", "x.csv", *columns)
    columns += ["--data.labels", "{0: first, 1: second}"]
    assert json.loads(printed(capsys, "data", "x.csv", *columns, "--json"))["responses"] == [
        "b",
        "a",
    ]
    assert "accuracy" in printed(capsys, "eval", "--model=rm", "--data=x.csv", *columns, "--json")


def test_one_reply_against_several_counts_once(tmp_path):
    rows = [{"prompt": x, "chosen": ["a"], "rejected": ["bb", "cc", "d"]} for x in "qr"]
    records = read_records(str(write_rows(tmp_path / "rows.jsonl", rows)), PREFERENCE, keep=True)
    found = accuracy_report(records, [[1, 0]] * 5 + [[0, 1]], None).figures
    rate = Proportion.of([1, 2 / 3])
    assert (found["records"], found["interval"]) == (2, [rate.low, rate.high])
    assert (found["accuracy"], found["best_of_n_accuracy"]) == (rate.value, 0.5)
    assert (found["longer_wins"], found["length_baseline"]) == pytest.approx((1 / 6, 5 / 6))
    ranking = accuracy_report([Record("q", (*"abc",))], [[3, 1, 2]], None).figures
    assert (ranking["accuracy"], ranking["best_of_n_accuracy"]) == (2 / 3, 1)


def test_eval_says_when_it_judges_a_sample(model, tmp_path, capsys):
    tiny_rwkv().save_pretrained("policy")
    write_rows(tmp_path / "prompts.jsonl", [{"prompt": x} for x in "abc"])
    command = ["eval", "--policy=policy", "--model=rm", "--data=prompts.jsonl", "--json"]
    for count, says_so in ((2, True), (3, False)):
        main([*command, f"--prompts={count}", "--sampling.max_new_tokens=2"])
        out, err = capsys.readouterr()
        assert ("2 of the 3 prompts" in err) == says_so and json.loads(out)["prompts"] == count
