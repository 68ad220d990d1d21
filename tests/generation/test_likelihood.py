"""`Policy.log_likelihood`, and the backend for lm-evaluation-harness."""

import json
import os
import subprocess
import sys

import huggingface_hub
import pytest
import torch
import yaml
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model

from rwkv_rlhf import Policy, UserError
from rwkv_rlhf.lm_eval import HarnessModel
from rwkv_rlhf.models.reward import scoring
from tests.helpers import tiny_rwkv, tiny_transformer, write_rows

PAIRS = [
    ("The capital of France is", " Paris"),
    ("Question: 2 + 2?\nAnswer: ", "four"),
    ("The capital of France is", " a city in the north of Germany"),
    ("", "Hello there"),
    ("One, two, thr", "ee, four"),
]


def by_hand(model, context, continuation):
    tokens = torch.tensor([[0, *(context + continuation).encode()]])
    log_probs = model(tokens)[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])
    return log_probs[len(context.encode()) :].sum().item()


def requests(kind, arguments):
    return [Instance(kind, {}, own, index) for index, own in enumerate(arguments)]


@pytest.fixture
def model(tmp_path):
    (made := tiny_rwkv()).save_pretrained(tmp_path / "model")
    return made


@pytest.mark.parametrize("tokens_in_a_pass", [4096, 9])
@pytest.mark.parametrize("template", ["plain", "chat"])
def test_log_likelihood_uses_the_chat_format(
    model, template, tokens_in_a_pass, tmp_path, monkeypatch
):
    monkeypatch.setattr(scoring, "TOKENS", tokens_in_a_pass)
    policy = Policy.from_pretrained(tmp_path / "model", template=template)
    prompt, choices = "Which of the two is it?", ["Yes", "Yes, the first", "No"]
    context, gap = (f"User: {prompt}\n\nAssistant:", " ") if template == "chat" else (prompt, "")
    expected = [by_hand(model, context, gap + choice) for choice in choices]
    assert policy.log_likelihood(prompt, choices).tolist() == pytest.approx(expected, abs=1e-4)
    assert policy.log_likelihood(prompt, [""]).tolist() == [0]
    with pytest.raises(UserError, match=r"write \[text\]"):
        policy.log_likelihood(prompt, "Yes")


def assert_equals_the_hf_backend(source):
    ours = HarnessModel(source, device="cpu")
    theirs = get_model("hf")(pretrained=source, device="cpu", dtype="float32")
    found, expected = (x.loglikelihood(requests("loglikelihood", PAIRS)) for x in (ours, theirs))
    assert [x for x, _ in found] == pytest.approx([x for x, _ in expected], abs=2e-3)
    assert [x for _, x in found] == [x for _, x in expected]
    texts = requests("loglikelihood_rolling", [("The sea is salty, and rivers are not.",)])
    assert ours.loglikelihood_rolling(texts) == pytest.approx(
        theirs.loglikelihood_rolling(texts), abs=2e-3
    )
    asked = requests("generate_until", [("One, two,", {"until": ["six"], "max_gen_toks": 8})])
    assert ours.generate_until(asked) == theirs.generate_until(asked)
    chat = [{"role": "user", "content": "Hi"}]
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)
    return found


def test_the_backend_equals_the_hf_backend_with_windows(tmp_path):
    tiny_transformer(tmp_path, max_position_embeddings=32)
    assert_equals_the_hf_backend(str(tmp_path))


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("RWKV_RLHF_DOWNLOAD"), reason="needs the hub")
def test_the_backend_equals_the_hf_backend_on_smollm2(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    found = assert_equals_the_hf_backend("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert found[0][1] and not found[2][1]


def test_rwkv_in_the_harness(model, tmp_path):
    backend = get_model("rwkv_rlhf").create_from_arg_string(f"pretrained={tmp_path}/model")
    found = backend.loglikelihood(requests("loglikelihood", PAIRS))
    moved = [(x.rstrip(), x[len(x.rstrip()) :] + y) for x, y in PAIRS]
    assert [x for x, _ in found] == pytest.approx([by_hand(model, *x) for x in moved], abs=1e-3)

    context = backend.apply_chat_template([{"role": "user", "content": "Hi"}])
    ((found, _),) = backend.loglikelihood(requests("loglikelihood", [(context, "Hello")]))
    policy = Policy.from_pretrained(tmp_path / "model", template="chat")
    assert found == pytest.approx(policy.log_likelihood("Hi", ["Hello"]).item(), abs=1e-4)
    (text,) = backend.generate_until(requests("generate_until", [(context, {"max_gen_toks": 6})]))
    assert text.strip() == policy.generate(["Hi"], max_new_tokens=6, temperature=0)[0][0].text
    with pytest.raises(UserError, match="no option num_beams"):
        backend.generate_until(requests("generate_until", [("a", {"num_beams": 4})]))


@pytest.mark.slow
def test_the_harnesss_command_line(model, tmp_path):
    rows = [{"question": f"{n} + 1 =", "choices": ["a", "b"], "gold": n % 2} for n in range(6)]
    task = {"task": "sums", "dataset_path": "json", "test_split": "train"}
    task["dataset_kwargs"] = {"data_files": str(write_rows(tmp_path / "sums.jsonl", rows))}
    task |= {"output_type": "multiple_choice", "doc_to_text": "question", "doc_to_target": "gold"}
    task |= {"doc_to_choice": "choices", "metric_list": [{"metric": "acc"}]}
    (tmp_path / "sums.yaml").write_text(yaml.safe_dump(task))
    arguments = "--model rwkv_rlhf --model_args pretrained=model --tasks sums.yaml --device cpu"
    subprocess.run(
        [sys.executable, "-m", "rwkv_rlhf.lm_eval", *arguments.split(), "--output_path", "out"],
        cwd=tmp_path,
        env=os.environ | {"HF_DATASETS_CACHE": str(tmp_path / "cache")},
        check=True,
    )
    (results,) = (tmp_path / "out").rglob("results*.json")
    picks = [
        by_hand(model, x["question"], " b") > by_hand(model, x["question"], " a") for x in rows
    ]
    accuracy = sum(pick == x["gold"] for pick, x in zip(picks, rows, strict=True)) / 6
    assert json.loads(results.read_text())["results"]["sums"]["acc,none"] == accuracy
