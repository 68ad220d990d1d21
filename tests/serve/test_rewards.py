import asyncio
import http.client
import json
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import aiohttp
import httpx2
import pytest
import torch

from rwkv_rlhf import RewardModel
from rwkv_rlhf.serve.reward import queue as scoring_queue
from tests.helpers import ROOT, assert_same_weights, run, tiny_reward_model, write_rows
from tests.serve.helpers import served, wait_until

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "q"}]
BODY = {"prompt": "q", "responses": ["a"]}


@pytest.fixture
def model(tmp_path):
    model = tiny_reward_model()
    model.offset, model.scale = 1.0, 2.0
    model.rwkv.chat_format = replace(model.rwkv.chat_format, template="chat", version=2)
    model.save_pretrained(tmp_path / "rm")
    return model


@pytest.fixture
def url(model, tmp_path):
    with served(tmp_path / "rm", max_body_bytes=2000, max_tokens=300, max_queue=8) as url:
        yield url


def post(url, body, **options):
    return httpx2.post(url, json=body, timeout=60, **options)


def close_to(scores):
    return pytest.approx(scores.tolist(), abs=1e-5)


def test_each_route_gives_the_models_scores(url, model):
    replies = [*"abcde", [{"role": "assistant", "content": "é"}]]
    found = post(f"{url}/score", {"prompt": CHAT, "responses": replies}).json()
    assert found["scores"] == close_to(model.score(CHAT, replies))

    prompt = "\0System: Be brief.\n\nUser: q\n\nAssistant:"
    queries = [f"{prompt} a\n\n\0", f"{prompt} b\n\nUser:"]
    found = post(f"{url}/get_reward", {"query": queries, "prompts": [prompt] * 2}).json()
    assert found["rewards"] == close_to(model.score(CHAT, ["a", "b"], normalize=True))
    alone = post(f"{url}/get_reward", {"query": queries}).json()
    assert alone["rewards"] == pytest.approx(found["rewards"], abs=1e-5)

    found = post(f"{url}/v1/rerank", {"query": "q", "documents": [*"abc"], "top_n": 2}).json()
    best = model.score("q", [*"abc"]).sigmoid().topk(2)
    assert [each["index"] for each in found["results"]] == best.indices.tolist()
    assert [each["relevance_score"] for each in found["results"]] == close_to(best.values)
    truncating = {"query": "q", "documents": ["a"], "truncate_prompt_tokens": 1}
    assert post(f"{url}/v1/rerank", truncating).json()["error"]["param"] == "truncate_prompt_tokens"
    assert httpx2.get(f"{url}/health").json() == {"status": "ok"}


@pytest.mark.parametrize(
    ("body", "options", "status", "message"),
    [
        ({"responses": ["x" * 3000]}, {}, 413, "--max_body_bytes"),
        (None, {"content": iter([b"x" * 1500] * 2)}, 413, "--max_body_bytes"),
        ({"prompt": "x" * 100, "responses": ["a"] * 9}, {}, 422, "--max_tokens"),
        ({"responses": []}, {}, 422, "responses"),
        (BODY | {"normalise": True}, {}, 422, "normalise"),
        ({"responses": [[{"role": "cat", "content": ""}]]}, {}, 422, "the role 'cat'"),
        ({"responses": [[]]}, {}, 422, "is empty"),
        (None, {"content": b"{"}, 422, "Content-Type"),
        (BODY, {"headers": {"Origin": "http://other.example"}}, 403, "other site"),
        (BODY, {"headers": {"Host": "other.example"}}, 403, "only at localhost"),
    ],
)
def test_a_bad_request_is_told_the_cause(model, tmp_path, body, options, status, message):
    with served(tmp_path / "rm", max_body_bytes=2000, max_tokens=300) as url:
        response = post(f"{url}/score", body, **options)
        assert response.status_code == status and message in response.json()["error"]["message"]
        assert post(f"{url}/score", BODY).status_code == 200


def test_waiting_requests_share_a_batch_and_a_full_queue_answers_429(url, model, monkeypatch):
    batches, may_go_on, score = [], threading.Event(), RewardModel.predict_sequences
    queued = []

    def held(self, groups, images):
        batches.append(groups := list(groups))
        assert may_go_on.wait(60)
        return score(self, groups, images)

    bodies = [{"prompt": "q", "responses": [f"{number}"]} for number in range(8)]
    expected = model.score("q", [body["responses"][0] for body in bodies])
    job = scoring_queue._Job
    monkeypatch.setattr(scoring_queue, "_Job", lambda *fields: queued.append(0) or job(*fields))
    monkeypatch.setattr(RewardModel, "predict_sequences", held)
    with ThreadPoolExecutor(8) as pool:
        answers = [pool.submit(post, f"{url}/score", body) for body in bodies]
        wait_until(lambda: len(queued) == 8)
        refused = post(f"{url}/score", BODY)
        assert httpx2.get(f"{url}/health").status_code == 200
        may_go_on.set()
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    assert [each.result().json()["scores"][0] for each in answers] == close_to(expected)
    assert len(batches) <= 2


def test_text_beside_messages_scores_as_in_python(tmp_path):
    (model := tiny_reward_model()).save_pretrained(tmp_path / "plain")
    replies = [*"abcda", [{"role": "assistant", "content": "b"}]]
    with served(tmp_path / "plain") as url:
        found = post(f"{url}/score", {"prompt": "q", "responses": replies}).json()
        half = {"content": json.dumps({"query": ["a\ud83d"], "prompts": ["a"]})}
        half["headers"] = {"Content-Type": "application/json"}
        assert post(f"{url}/get_reward", None, **half).status_code == 422
    assert found["scores"] == close_to(model.score("q", replies))


def test_a_key(model, tmp_path):
    with served(tmp_path / "rm", key="sesame") as url:
        for key, status in (("", 401), ("Bearer other", 401), ("Bearer sesame", 200)):
            assert post(f"{url}/score", BODY, headers={"Authorization": key}).status_code == status


async def as_openrlhf(url, prompt, query):
    """Posts one reply in a session of its own, with no header. It does not try again."""
    body = {"query": [query], "prompts": [prompt], "labels": [None]}
    async with aiohttp.ClientSession() as session, session.post(url, json=body) as response:
        response.raise_for_status()
        return (await response.json())["rewards"][0]


def test_a_whole_rollout_of_openrlhf_gets_its_rewards(model, tmp_path, monkeypatch):
    questions, replies = [f"q{n}" for n in range(128)], [f"r{n}" for n in range(8)]
    expected = torch.cat([model.score(x, replies, normalize=True) for x in questions])
    prompts = [f"User: {question}\n\nAssistant:" for question in questions]
    queued, batches, job, predict = [], [], scoring_queue._Job, RewardModel.predict_sequences

    def slow(self, groups, images):  # no request is answered until all have arrived
        wait_until(lambda: len(queued) == 1024)
        batches.append(len(groups))
        return predict(self, groups, images)

    async def rollout(url):
        asked = (as_openrlhf(url, x, f"{x} {reply}\0") for x in prompts for reply in replies)
        return await asyncio.gather(*asked)

    with served(tmp_path / "rm", key="sesame") as url:
        monkeypatch.setattr(scoring_queue, "_Job", lambda *x: queued.append(0) or job(*x))
        monkeypatch.setattr(scoring_queue, "TOKENS_IN_A_BATCH", 8000)
        monkeypatch.setattr(RewardModel, "predict_sequences", slow)
        for address in (url, url.replace("//", "//user:other@")):
            with pytest.raises(aiohttp.ClientResponseError, match="401"):
                asyncio.run(as_openrlhf(f"{address}/get_reward", "q", "qa"))
        address = url.replace("//", "//user:sesame@")
        assert asyncio.run(rollout(f"{address}/get_reward")) == close_to(expected)
    assert 3 <= len(batches) < 10


def test_a_prompt_that_openrlhf_has_cut_or_respelled_is_scored_whole(url, model):
    question = "Is the cafe\u0301 at the corner open, or is the cafe\u0301 at the corner shut ?"
    prompt = f"User: {question}\n\nAssistant:"
    expected = close_to(model.score(question, ["Open."], normalize=True))
    respelled = prompt.replace("e\u0301", "é").replace(" ?", "?")
    for start in (prompt[20:], f"\ufffd{prompt[19:]}", respelled, respelled[12:]):
        body = {"query": [f"{start} Open.\0"], "prompts": [prompt]}
        assert post(f"{url}/get_reward", body).json()["rewards"] == expected
    other = {"query": ["Assistant: Open."], "prompts": [prompt]}
    assert "must start with its prompt" in post(f"{url}/get_reward", other).text


def test_mistakes_are_named_before_the_model_is_loaded(error_of, monkeypatch):
    monkeypatch.delenv("RWKV_RLHF_API_KEY", raising=False)
    assert "needs a key" in error_of("serve", "--model=absent", "--host=0.0.0.0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "Cannot listen" in error_of("serve", "--model=absent", f"--port={port}")


def test_ppo_through_the_server_equals_ppo_with_the_model(ppo, model, tmp_path):
    ppo |= {"reward.function": None, "ppo.critic": "head", "trainer.max_steps": 2}
    run("ppo", ppo | {"reward.model": tmp_path / "rm", "output_dir": tmp_path / "in process"})
    with served(tmp_path / "rm") as url:
        run("ppo", ppo | {"reward.url": f"{url}/get_reward"})
    assert_same_weights(ppo["output_dir"], tmp_path / "in process", atol=1e-5)


@pytest.mark.slow
def test_the_command_finishes_a_request_after_sigterm(model, tmp_path):
    command = [sys.executable, "-m", "rwkv_rlhf", "serve", f"--model={tmp_path}/rm", "--port=0"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(int(x[1]) for line in process.stderr if (x := re.search(r"1:(\d+)$", line)))
            connection, body = (
                http.client.HTTPConnection("127.0.0.1", port),
                json.dumps(BODY).encode(),
            )
            headers = {"Content-Type": "application/json", "Content-Length": len(body)}
            connection.request("POST", "/score", body[:5], headers)
            assert httpx2.get(f"http://127.0.0.1:{port}/health", timeout=60).status_code == 200
            process.send_signal(signal.SIGTERM)

            def refuses_new_connections():
                with socket.socket() as probe:
                    return probe.connect_ex(("127.0.0.1", port))

            wait_until(refuses_new_connections)
            connection.send(body[5:])
            assert json.load(connection.getresponse())["scores"] == close_to(model.score("q", "a"))
            assert process.wait(30) == -signal.SIGTERM
        finally:
            process.kill()


QUESTION = {"role": "user", "content": "q"}
OTHER = [{"role": "user", "content": "x"}, {"role": "assistant", "content": "y"}]
DIALOGUE = "User: x\n\nAssistant: y"


@pytest.mark.parametrize(
    ("row", "reply"),
    [
        ({"responses": [[QUESTION, {"role": "assistant", "content": "a"}]]}, "a"),
        ({"responses": ["\n\nHuman: q\n\nAssistant: a"]}, "a"),
        ({"prompt": "q", "responses": ["User: q\r\n\r\nAssistant: a"]}, "a"),
        ({"prompt": "User: q\n\nAssistant:", "responses": ["User: q\n\nAssistant: a"]}, "a"),
        ({"prompt": "q", "responses": [DIALOGUE]}, DIALOGUE),
        ({"prompt": [QUESTION], "responses": [json.dumps(OTHER)]}, json.dumps(OTHER)),
    ],
)
def test_a_conversation_gets_one_score_by_every_route(url, model, tmp_path, capsys, row, reply):
    expected = close_to(model.score([QUESTION], [[{"role": "assistant", "content": reply}]]))
    assert model.score(row.get("prompt", ""), row["responses"]).tolist() == expected
    assert post(f"{url}/score", row).json()["scores"] == expected
    file = write_rows(tmp_path / "rows.jsonl", [row])
    run("score", {"model": tmp_path / "rm", "data": file, "json": True})
    assert json.loads(capsys.readouterr().out)["scores"] == expected


def test_conversations_that_share_no_prompt_are_scored_in_their_order(url, model):
    chats = [f"User: {x}\n\nAssistant: {y}" for x, y in ("qa", "rb", "qc")]
    expected = [float(model.score(x, [y])) for x, y in ("qa", "rb", "qc")]
    assert model.score("", chats).tolist() == pytest.approx(expected, abs=1e-5)
    assert post(f"{url}/score", {"responses": chats}).json()["scores"] == close_to(
        model.score("", chats)
    )


def test_a_sampled_reply_that_repeats_its_prompt_is_no_transcript(url, model, tmp_path, capsys):
    echo = "User: q\n\nAssistant: a"
    as_a_reply = model.score("q", [[{"role": "assistant", "content": echo}]])
    assert as_a_reply != model.score("q", [echo])
    assert model.as_reward_function()(prompts=["q"], completions=[echo]) == close_to(as_a_reply)
    row = {"prompt": "q", "responses": [echo]}
    found = post(f"{url}/get_reward", {"query": ["q"], "records": [row]}).json()
    assert found["rewards"] == close_to((as_a_reply - 1) / 2)
    file = write_rows(tmp_path / "rows.jsonl", [row | {"finish_reasons": ["stop"]}])
    run("score", {"model": tmp_path / "rm", "data": file, "json": True})
    assert json.loads(capsys.readouterr().out)["scores"] == close_to(as_a_reply)
