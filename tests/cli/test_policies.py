"""`eval` with rewards that verify, `compare`, and tools in the commands that generate."""

import io
import json
import sys
from itertools import combinations

import pytest
from pytorch_lightning.callbacks import LambdaCallback

from rwkv_rlhf import Policy, train
from rwkv_rlhf.cli import main
from rwkv_rlhf.data.schemas.kinds import PREFERENCE, SUPERVISED
from rwkv_rlhf.data.schemas.reader import read_records
from rwkv_rlhf.evaluation.correctness import majority_vote, pass_at_k
from rwkv_rlhf.rewards.answers.math_values import vote_of
from rwkv_rlhf.runs import logger
from tests.generation.helpers import script
from tests.helpers import run, summary, tiny_rwkv, write_rows
from tests.rewards.test_sources import classifier
from tests.tools.helpers import END, NEXT, add, call

TOOL = "--tools.functions=tests.tools.helpers:add"
CALLING = call("add", '{"a":2,"b":3}') + NEXT
ONE_AT_A_TIME = ["--generation.slots=1", "--tools.concurrency=1"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_rwkv(layers=1).save_pretrained("policy")
    write_rows(tmp_path / "sum.jsonl", [{"prompt": "2+3", "answer": 5}])


def printed(capsys, *arguments):
    capsys.readouterr()
    main(list(map(str, arguments)))
    return capsys.readouterr().out


@pytest.mark.parametrize(("correct", "k"), [(0, 2), (2, 1), (2, 3), (4, 3)])
def test_pass_at_k_is_the_mean_over_all_subsets(correct, k):
    subsets = list(combinations([True] * correct + [False] * (6 - correct), k))
    assert pass_at_k(6, correct, k) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def test_the_majority_counts_answers_and_not_wordings():
    right = [("So 1,000.", True), ("<think>7</think>\\boxed{1000} in 3 steps", True)]
    assert majority_vote([*right, ("999", False), ("", False), ("", False), ("", False)]) == 1
    amounts = ["18", "It is 18.00", "\\boxed{\\$18}", "#### 18 dollars", "#### Step 1\nSo 18"]
    assert set(map(vote_of, amounts)) == {"18"} and vote_of("\\boxed{18x}") == "18x"
    assert majority_vote([*right, ("3-2 is 1", False), ("1", False)]) == 0.5


def test_eval_with_no_reward_model(tmp_path, monkeypatch, capsys):
    write_rows(tmp_path / "two.jsonl", [{"prompt": x, "answer": 5} for x in "ab"])
    # Four samples of each prompt, and then the greedy reply to each.
    script(monkeypatch, "".join(f"{x}\0" for x in "5556775857").encode())
    command = ["eval", "--policy=policy", "--data=two.jsonl", "--reward.function=exact_match"]
    found = json.loads(printed(capsys, *command, "--samples=4", *ONE_AT_A_TIME, "--json"))
    own = found["policy"]
    values = {
        name: own[name]["value"] for name in ("pass@1", "pass@2", "pass@4", "majority", "greedy")
    }
    assert values == {"pass@1": 0.5, "pass@2": 0.75, "pass@4": 1, "majority": 0.5, "greedy": 0.5}
    assert own["reward"] == 0.5 == pytest.approx(found["best_of"][0]["reward"])
    assert own["reward_interval"] == pytest.approx([0.01, 0.99], abs=1e-4)  # 1.96 times 0.25
    assert own["greedy"]["interval"] == pytest.approx([0.0945, 0.9055], abs=1e-4)
    assert "pass@4" in (tmp_path / "eval.html").read_text()


def test_correct_means_the_answer_and_not_the_sum_of_rewards(tmp_path, monkeypatch, capsys):
    (tmp_path / "f.py").write_text("def one(prompts): return [1] * len(prompts)")
    command = ["eval", "--policy=policy", "--data=sum.jsonl", "--json", "--report=null"]
    command += ["--reward.function=f.py:one", "--reward.function=exact_match"]
    for more, expected in (([], 0), (["--pass_source=one"], 1)):
        script(monkeypatch, b"6\0" * 2)
        own = json.loads(printed(capsys, *command, *more))["policy"]
        assert (own["reward"], own["pass@1"]["value"]) == (1, expected)


def test_a_classifier_can_be_the_judge(tmp_path, capsys, error_of):
    classifier(tmp_path / "judge", ["x"])
    command = ["eval", "--data=bundled:demo/prompts.jsonl", "--prompts=4", "--report=null"]
    sampled = ["--policy=policy", "--baseline=policy", "--sampling.max_new_tokens=4"]
    shown = printed(capsys, *command, *sampled, "--model=judge")
    assert "Win rate" in shown and "pass@" not in shown
    assert "Name a reward" in error_of(*command, *sampled)
    assert "--policy" in error_of(*command, "--reward.function=math")


def test_eval_refuses_thinking_outside_a_chat(error_of):
    command = ["eval", "--policy=policy", "--data=sum.jsonl", "--reward.function=exact_match"]
    assert "needs a chat" in error_of(*command, "--sampling.thinking=true")


def test_eval_runs_tools(monkeypatch, capsys):
    script(monkeypatch, f"{CALLING} 5{END} 6{END}".encode())
    command = ["eval", "--policy=policy", "--data=sum.jsonl", "--reward.function=exact_match"]
    own = json.loads(printed(capsys, *command, TOOL, "--json", "--report=null"))["policy"]
    assert (own["reward"], own["tool_calls"], own["greedy"]["value"]) == (1, 1, 0)


def test_generate_writes_episodes_that_train(tmp_path, monkeypatch):
    (tmp_path / "f.py").write_text(
        "def f(completions): return [{'5': 1, '6': 0}.get(x[-1]['content']) for x in completions]"
    )
    script(monkeypatch, f" 6{END} 7{END}{CALLING} 5{END}".encode())
    command = ["generate", "--model=policy", "--data=sum.jsonl", "--to=out.jsonl", "--samples=3"]
    main([*command, TOOL, *ONE_AT_A_TIME, "--reward.function=f.py:f"])
    assert json.loads((tmp_path / "out.jsonl").read_text())["scores"] == [0, None, 1]
    (best,), (ranking,) = (read_records("out.jsonl", kind) for kind in (SUPERVISED, PREFERENCE))
    assert "Adds two numbers" in best.prompt[0].tools and len(ranking.responses) == 2
    calling, result, answer = best.responses[0]
    assert (calling.tool_calls[0].name, result.content, answer.content) == ("add", "5", "5")


def test_chat_and_policy_run_tools_and_show_each_turn(monkeypatch, capsys):
    expected = f"{CALLING.removesuffix(NEXT).strip()}\n[tool] 5\nIt is 5."
    script(monkeypatch, f"{CALLING} It is 5.{END} Bye.{END}".encode())
    monkeypatch.setattr(sys, "stdin", io.StringIO("2+3\nThanks\n"))
    assert printed(capsys, "chat", "--model=policy", TOOL) == f"{expected}\nBye.\n"
    script(monkeypatch, f"{CALLING} It is 5.{END}".encode() * 2)
    policy = Policy.from_pretrained("policy")
    assert "".join(policy.stream("2+3", tools=[add])) == expected
    ((reply,),) = policy.generate(["2+3"], tools=[add])
    assert reply.text == "It is 5." and reply.messages[1]["content"] == "5"


@pytest.mark.plots
def test_curves_are_drawn_during_the_run(grpo, monkeypatch):
    monkeypatch.setattr(logger, "MIN_SECONDS_BETWEEN_PLOTS", 0)
    seen, curves = [], grpo["output_dir"] / "curves.png"
    look = LambdaCallback(on_train_batch_start=lambda *_: seen.append(curves.exists()))
    train("grpo", options=grpo | {"trainer.max_steps": 1}, callbacks=[look])
    assert seen == [True]


def test_compare(grpo, tmp_path, capsys, error_of):
    names = ["_a$^$", "b"]
    for name, rate in zip(names, (0.001, 0.002), strict=True):
        run("grpo", grpo | {"output_dir": name, "optim.lr": rate, "trainer.max_steps": 1})
    found = json.loads(printed(capsys, "compare", *names, "--json"))
    assert found["options"] == {"optim.lr": dict(zip(names, (0.001, 0.002), strict=True))}
    assert found["metrics"]["val/score"]["b"] == summary(tmp_path / "b")["val/score"]
    assert "optim.lr" in printed(capsys, "compare", *names, "--metrics=train/kl")
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")
    assert "not an earlier comparison" in error_of("compare", *names, "--to=sum.jsonl")
    assert "Did you mean val/score" in error_of("compare", *names, "--metrics=val/scor")
    assert "no config.yaml" in error_of("compare", "b", "policy")
    assert "at least two" in error_of("compare", "b", "./b")
