import json
from dataclasses import replace

import pytest
import torch

from rwkv_rlhf import RewardConfig, RewardModel
from rwkv_rlhf.generation.beam_search import BeamSearch
from rwkv_rlhf.generation.step_scorer import StepScorer
from rwkv_rlhf.generation.text_generation import build_request
from rwkv_rlhf.models import load_backbone_mmap
from rwkv_rlhf.models.reward.readouts import StepReadout
from rwkv_rlhf.options.generation import SamplingOptions, SearchOptions
from tests.generation.helpers import engine_of, script
from tests.helpers import (
    flags,
    noised,
    run,
    tiny_reward_model,
    tiny_rwkv,
    tiny_transformer,
    write_rows,
)

SAMPLING = SamplingOptions(max_new_tokens=24, temperature=1.0, stop=["c\nc"])
PROMPTS = ["Why?", "How come?", ""]


def step_model(backbone=None, aggregation="mean"):
    backbone = backbone or tiny_rwkv()
    backbone.chat_format = replace(backbone.chat_format, step_separator="\n")
    model = RewardModel(RewardConfig(), backbone, _readout=StepReadout(aggregation))
    return noised(model).eval()


def policy_of_short_steps(template="plain"):
    def restrict(head, hidden, logits):
        logits -= 30
        logits[:, list(b"abc \n")] += 30
        logits[:, 0] += 28

    policy = tiny_rwkv()
    policy.head.register_forward_hook(restrict)
    policy.chat_format = replace(policy.chat_format, template=template)
    return policy


def search(policy, model, prompts=PROMPTS, sampling=SAMPLING, samples=2, engine=None, **options):
    requests = [
        build_request(policy.chat_format, prompt, [index], samples)
        for index, prompt in enumerate(prompts)
    ]
    searcher = BeamSearch(
        engine or engine_of(policy), StepScorer(model), sampling, SearchOptions(**options)
    )
    assert len(list(searcher.run(requests))) == len(prompts)
    return requests, searcher


@pytest.mark.parametrize("kind", ["plain", "chat", "transformer"])
def test_what_it_finds_is_what_both_models_give_from_the_start(kind, tmp_path):
    policy = policy_of_short_steps("chat" if kind == "chat" else "plain")
    if kind == "transformer":
        tiny_transformer(tmp_path)
    model = step_model(load_backbone_mmap(tmp_path) if kind == "transformer" else None)
    requests, _ = search(policy, model)
    for request in requests:
        scores = model.score(request.prompt, [reply.text for reply in request.replies]).tolist()
        assert [reply.score.total for reply in request.replies] == pytest.approx(scores, abs=1e-5)
        assert scores[0] > scores[1] - 1e-5
        for reply in request.replies:
            tokens = torch.tensor([[*request.tokens, *reply.token_ids]])
            log_probs = policy(tokens)[0, :-1].log_softmax(-1).gather(1, tokens.T[1:])[:, 0]
            assert reply.log_probs == pytest.approx(
                log_probs[len(request.tokens) - 1 :].tolist(), abs=1e-4
            )
            assert "c\nc" not in reply.text
    assert any(reply.text.count("\n") > 1 for x in requests for reply in x.replies)


def test_a_wider_search_scores_higher_and_slots_change_nothing():
    policy, model = policy_of_short_steps(), step_model()

    def found(**options):
        return [x.replies[0] for x in search(policy, model, PROMPTS * 2, samples=1, **options)[0]]

    wide, narrow = found(beams=3, candidates=4), found(beams=1, candidates=1)
    assert sum(reply.score.total for reply in wide) > sum(reply.score.total for reply in narrow)
    few = found(beams=3, candidates=4, engine=engine_of(policy, slots=3, steps=4))
    assert [x.token_ids for x in few] == [x.token_ids for x in wide]


def test_neither_model_reads_a_token_twice(monkeypatch):
    policy, model, read = policy_of_short_steps("chat"), step_model(), {}
    script(monkeypatch, b"one\n\n\ntwo\nthree\n\nUser: more\n")
    for name, backbone in (("policy", policy), ("model", model.rwkv)):
        read[name] = own = []
        backbone.emb.register_forward_pre_hook(lambda _, x, own=own: own.extend(x[0].tolist()))
    sampling = SamplingOptions(max_new_tokens=99)
    (request,), _ = search(policy, model, ["Why?"], sampling, samples=1, beams=1, candidates=1)
    assert (request.replies[0].text, request.replies[0].stopped) == ("one\n\n\ntwo\nthree", True)
    assert bytes(read["policy"]) == bytes(request.tokens) + b"one\n\n\ntwo\nthree\n\nUser: more\n"
    assert bytes(read["model"]) == b"\0Why?\none\ntwo\nthree\n"


def test_generate_writes_the_best_with_their_scores(tmp_path, error_of):
    tiny_rwkv().save_pretrained(tmp_path / "policy")
    step_model().save_pretrained(tmp_path / "prm")
    tiny_reward_model().save_pretrained(tmp_path / "rm")
    options = {"model": tmp_path / "policy", "search.model": tmp_path / "prm", "samples": 2}
    options |= {"data": write_rows(tmp_path / "in.jsonl", [{"prompt": "Why?"}])}
    run(
        "generate",
        options := options | {"to": tmp_path / "out.jsonl", "sampling.max_new_tokens": 6},
    )
    row = json.loads(options["to"].read_text())
    expected = RewardModel.from_pretrained(tmp_path / "prm").score("Why?", row["responses"])
    assert row["scores"] == pytest.approx(expected.tolist(), abs=1e-5)
    for change, message in [
        ({"search.model": tmp_path / "rm"}, "must be a process reward model"),
        ({"samples": 5}, "--search.beams"),
        ({"search.beams": 3}, "other settings: search.beams"),
        ({"search.model": None, "search.beams": 3}, "--search.model"),
    ]:
        assert message in error_of("generate", *flags(options | change))
