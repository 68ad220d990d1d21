"""With the official client."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from rwkv_rlhf import Policy
from rwkv_rlhf.generation import Engine
from rwkv_rlhf.generation.decoding import decoder
from rwkv_rlhf.options.generation import EngineOptions
from rwkv_rlhf.tools.function_tool import Tool
from tests.generation.helpers import script
from tests.helpers import tiny_rwkv
from tests.serve.helpers import served, wait_until
from tests.tools.helpers import END, NEXT, add, call

CHAT = [{"role": "user", "content": "2+3?"}]


@pytest.fixture
def client(tmp_path):
    tiny_rwkv().save_pretrained(tmp_path / "policy")
    options = {"name": "tiny", "max_tokens": 10**6, "generation": EngineOptions(slots=3)}
    with served(tmp_path / "policy", "sesame", **options) as url:
        yield openai.OpenAI(base_url=f"{url}/v1", api_key="sesame", max_retries=0, timeout=60)


def ask(client, messages=CHAT, **options):
    return client.chat.completions.create(model="tiny", messages=messages, **options)


def test_clients_with_other_settings_each_get_the_policys_replies(client, tmp_path):
    policy = Policy.from_pretrained(tmp_path / "policy")
    settings = [{"temperature": seed % 3 / 2, "seed": seed} for seed in range(9)]
    with ThreadPoolExecutor(9) as pool:
        answers = list(pool.map(lambda own: ask(client, n=2, max_tokens=12, **own), settings))
    for own, answer in zip(settings, answers, strict=True):
        (expected,) = policy.generate([CHAT], 2, max_new_tokens=12, **own)
        found = [(choice.message.content, choice.finish_reason) for choice in answer.choices]
        assert found == [(reply.text, reply.finish_reason) for reply in expected]
        assert answer.usage.completion_tokens == sum(len(reply.token_ids) for reply in expected)
    assert [model.id for model in client.models.list()] == ["tiny"]


def test_a_stream_is_the_same_reply(client):
    options = {"n": 2, "seed": 1, "max_completion_tokens": 30, "stop": "ab"}
    whole = ask(client, **options)
    *chunks, last = ask(client, **options, stream=True, stream_options={"include_usage": True})
    assert last.usage == whole.usage and len(chunks) > 10
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert own[-1].finish_reason == choice.finish_reason


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call_and_its_result(client, monkeypatch, stream):
    script(monkeypatch, f"{call('add', json.dumps({'a': 2}))}{NEXT} It is 3.{END}".encode())
    request = {"model": "tiny", "tools": [{"type": "function", "function": Tool(add).definition}]}

    def next_choice(messages):
        if not stream:
            return client.chat.completions.create(**request, messages=messages).choices[0]
        with client.chat.completions.stream(**request, messages=messages) as events:
            return events.get_final_completion().choices[0]

    choice = next_choice(CHAT)
    (called,) = choice.message.tool_calls
    assert (choice.finish_reason, called.function.name) == ("tool_calls", "add")
    assert json.loads(called.function.arguments) == {"a": 2}
    result = {"role": "tool", "tool_call_id": called.id, "content": "3"}
    assert next_choice([*CHAT, choice.message, result]).message.content == "It is 3."


@pytest.mark.parametrize("more", [{}, {"stream": True}, {"stream": True, "tools": [{"name": "f"}]}])
def test_a_client_that_leaves_frees_its_slots(client, monkeypatch, more):
    script(monkeypatch, [])  # a reply that never ends
    engines, submit = [], Engine.submit
    monkeypatch.setattr(Engine, "submit", lambda *given: (submit(*given), engines.append(given[0])))
    body = json.dumps({"messages": CHAT, "max_tokens": 900_000} | more)
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer sesame\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
        connection.sendall(f"{head}{body}".encode())
        wait_until(lambda: engines and not engines[0].is_idle)
    wait_until(lambda: engines[0].is_idle)
    assert ask(client, max_tokens=2).choices[0].message.content == "xx"


def test_a_request_does_not_wait_for_one_with_other_settings(client, monkeypatch):
    monkeypatch.setattr(
        decoder, "sample_token", lambda _, rows, *__: ((rows * 0).long() + 120, rows * 0)
    )
    with ask(client, max_tokens=900_000, temperature=0, stream=True) as endless:
        next(chunk for chunk in endless if chunk.choices[0].delta.content)
        other = ask(client, max_tokens=9, temperature=1, top_p=0.5, stop=["xxx"], timeout=30)
        assert (other.choices[0].finish_reason, other.usage.completion_tokens) == ("stop", 3)


def test_what_is_not_supported_is_refused(client):
    for options, message in [
        ({"max_tokens": 10**6}, "--max_tokens"),
        ({"temperature": -1}, "greater than or equal to 0"),
        ({"stop": [""]}, "empty text"),
        ({"logprobs": True}, "logprobs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
    ]:
        with pytest.raises(openai.UnprocessableEntityError, match=message):
            ask(client, **options)
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        client.embeddings.create(model="tiny", input="a")


def test_a_failure_of_the_model_is_answered_and_the_server_goes_on(client, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(Engine, "_take_steps", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="ZeroDivisionError") as failure:
            ask(client)
        assert failure.value.response.headers["Connection"] == "close"
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(ask(client, stream=True))
    assert ask(client, max_tokens=1, temperature=1e-40).usage.completion_tokens == 1
