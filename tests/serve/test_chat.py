"""With the official client."""

import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import httpx2
import openai
import pytest
from openai.types import ErrorObject, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from rwkv_rlhf import Policy
from rwkv_rlhf.generation import Engine, Reply
from rwkv_rlhf.generation.decoding import decoder
from rwkv_rlhf.options.generation import EngineOptions
from rwkv_rlhf.serve.chat.reply_reader import ReplyReader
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


def checked(client, body):
    """Validates a response, or each of its chunks, against openai's types, and joins its parts."""
    body = body | ({"stream_options": {"include_usage": True}} if body.get("stream") else {})
    url, headers = f"{client.base_url}chat/completions", {"Authorization": "Bearer sesame"}
    text = httpx2.post(url, json=body, headers=headers, timeout=60).raise_for_status().text
    if body.get("stream"):
        *events, done = (line.removeprefix("data: ") for line in text.split("\n\n") if line)
        assert done == "[DONE]"
        parts = [ChatCompletionChunk.model_validate_json(x, strict=True) for x in events]
        messages = [choice.delta for part in parts for choice in part.choices]
    else:
        parts = [ChatCompletion.model_validate_json(text, strict=True)]
        messages = [parts[0].choices[0].message]
    calls = [each for message in messages for each in message.tool_calls or ()]
    return {
        "content": "".join(x.content or "" for x in messages),
        "reasoning_content": "".join(getattr(x, "reasoning_content", "") for x in messages),
        "arguments": [json.loads(each.function.arguments) for each in calls],
        "finish_reason": [x.finish_reason for part in parts for x in part.choices][-1],
        "usage": parts[-1].usage.model_dump(),
    }


def test_clients_with_other_settings_each_get_the_policys_replies(client, tmp_path):
    policy = Policy.from_pretrained(tmp_path / "policy")
    settings = [
        {
            "temperature": n % 3 / 2,
            "top_p": 1 - n % 2 / 2,
            "presence_penalty": n % 4 - 1.0,
            "seed": n,
        }
        for n in range(9)
    ]
    with ThreadPoolExecutor(9) as pool:
        answers = list(pool.map(lambda own: ask(client, n=2, max_tokens=12, **own), settings))
    for own, answer in zip(settings, answers, strict=True):
        (expected,) = policy.generate([CHAT], 2, max_new_tokens=12, **own)
        found = [(choice.message.content, choice.finish_reason) for choice in answer.choices]
        assert found == [(reply.text, reply.finish_reason) for reply in expected]
        assert answer.usage.completion_tokens == sum(len(reply.token_ids) for reply in expected)
    assert [Model.model_validate(vars(x)).id for x in client.models.list()] == ["tiny"]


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


@pytest.mark.parametrize("stream", [False, True])
def test_what_is_not_supported_is_refused_as_openai_does(client, stream):
    strict = {"type": "function", "function": Tool(add).definition | {"strict": True}}
    for field, value in {
        "temperature": -1,
        "presence_penalty": -2.5,
        "stop": [""],
        "stop_token_ids": [10**6],
        "logprobs": True,
        "tool_choice": "required",
        "tools": [strict],
        "response_format": {"type": "json_object"},
        "chat_template_kwargs": {"documents": ["a"]},
        "reasoning_effort": "high",
        "repetition_penalty": 1.1,
        "guided_regex": "a+",
    }.items():
        with pytest.raises(openai.BadRequestError) as refusal:
            ask(client, stream=stream, extra_body={field: value})
        assert ErrorObject.model_validate(refusal.value.body, strict=True).param == field
    with pytest.raises(openai.BadRequestError, match="--max_tokens") as refusal:
        ask(client, max_tokens=10**6)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="both on and off"):
        ask(client, reasoning_effort="none", extra_body={"thinking": True})
    with pytest.raises(openai.AuthenticationError) as refusal:
        ask(client.with_options(api_key="other"))
    assert ErrorObject.model_validate(refusal.value.body, strict=True).code == "invalid_api_key"
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        client.embeddings.create(model="tiny", input="a")


def test_each_field_is_obeyed_or_cannot_matter(client, tmp_path):
    def reply(**fields):
        return checked(client, {"messages": CHAT, "temperature": 0, "max_tokens": 16} | fields)

    plain, direct = reply(), reply(thinking=False)
    assert direct["usage"]["prompt_tokens"] > plain["usage"]["prompt_tokens"]
    assert reply(chat_template_kwargs={"enable_thinking": False}) == direct
    assert reply(reasoning_effort="none") == direct
    harmless = {"model": "any", "user": "u", "metadata": {"a": "b"}, "audio": None, "top_k": -1}
    assert reply(**harmless, logprobs=False, repetition_penalty=1.0) == plain
    assert reply(temperature=2, top_p=0) == plain
    assert reply(max_completion_tokens=3)["usage"]["completion_tokens"] == 3
    stopped = reply(stop_token_ids=[*range(256)])
    assert (stopped["finish_reason"], stopped["usage"]["completion_tokens"]) == ("stop", 1)
    ((repetitive,),) = Policy.from_pretrained(tmp_path / "policy").generate(
        [CHAT], temperature=0, max_new_tokens=16, frequency_penalty=-2
    )
    assert len(set(repetitive.token_ids)) < 4
    assert reply(frequency_penalty=-2)["content"] == repetitive.text != plain["content"]


TOOLS = {"tools": [{"type": "function", "function": Tool(add).definition}]}
ONE, TWO = (call("add", json.dumps({"a": number})) for number in (1, 2))


@pytest.mark.parametrize(
    ("fields", "said", "reasoning", "content", "calls"),
    [
        ({}, " <think>\nSo 5 < 6.\n</think>\nFive.", "So 5 < 6.", "Five.", []),
        ({"thinking": True}, ">Hm.</think> Five.", "Hm.", "Five.", []),
        ({"thinking": True, "max_tokens": 8}, ">Hm, well...", "Hm, wel", "", []),
        ({}, " End it with </think>, then.", "", "End it with </think>, then.", []),
        ({}, " <thinking> is a tag.", "", "<thinking> is a tag.", []),
        (TOOLS, f" <think>{TWO}</think>Adding.\n{ONE}", TWO.strip(), "Adding.", [1]),
        (TOOLS, f"{ONE}\n{TWO}", "", "", [1, 2]),
        (TOOLS | {"parallel_tool_calls": False}, f"{ONE}\n{TWO}", "", "", [1]),
        (TOOLS | {"tool_choice": "none"}, ONE, "", ONE.strip(), []),
    ],
)
def test_reasoning_text_and_calls_are_told_apart(
    client, monkeypatch, fields, said, reasoning, content, calls
):
    for stream in (False, True):
        script(monkeypatch, f"{said}{END}".encode())
        found = checked(client, {"messages": CHAT, "stream": stream} | fields)
        assert (found["reasoning_content"], found["content"]) == (reasoning, content)
        assert found["arguments"] == [{"a": number} for number in calls]


def test_with_tools_the_text_is_streamed_as_it_comes(client, monkeypatch):
    script(monkeypatch, b" Let me see")  # and then x, without end
    with ask(client, max_tokens=900_000, stream=True, **TOOLS) as endless:
        texts = accumulate(chunk.choices[0].delta.content or "" for chunk in endless)
        assert next(text for text in texts if len(text) > 10).startswith("Let me seex")


def test_a_stream_never_takes_back_what_it_has_sent():
    pieces = ["<think>", "</think>", "</", "Hi.", " ", "\n", "{", '"name"', "```", "```json\n", ONE]
    pieces += [
        '```json\n{"t": "x] ``` y", "name": "add"}\n```',
        "```json\n[1]\n```\n",
        "<tool_call>",
    ]
    pieces += ['<tool_call>{"name": "add"}</tool_call>', '{"name": "add"}', "<|python_tag|>"]
    rng = random.Random(0)
    for _ in range(600):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 6))).strip()
        reader = ReplyReader(
            text.startswith("<think") and rng.random() < 0.5, ["add"], rng.choice([None, 1])
        )
        message, _ = reader.message(Reply(text, finish_reason=rng.choice(["stop", "length"])))
        for end in range(len(text) + 1):
            for field, sent in reader.settled_fields(text[:end].rstrip()).items():
                assert (message.get(field) or "").startswith(sent), (text, end)
    other_json = "See:\n```json\n[1]\n```\nThat is all"
    assert ReplyReader(False, ["add"]).settled_fields(other_json)["content"] == other_json


def test_the_model_has_run_before_the_server_answers(tmp_path, monkeypatch):
    tiny_rwkv().save_pretrained(tmp_path / "policy")
    used, take_steps = [], Engine._take_steps
    monkeypatch.setattr(Engine, "_take_steps", lambda *x: used.append(x[-1]) or take_steps(*x))
    with served(tmp_path / "policy"):
        assert used and all(features.filters and features.penalties for features in used)


def test_a_failure_of_the_model_is_answered_and_the_server_goes_on(client, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(Engine, "_take_steps", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="ZeroDivisionError") as failure:
            ask(client)
        assert failure.value.response.headers["Connection"] == "close"
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(ask(client, stream=True))
    assert ask(client, max_tokens=1, temperature=1e-40).usage.completion_tokens == 1
