"""Whatever a message or a reply holds, it never becomes a turn."""

import csv
import json
import random
import re
from dataclasses import replace

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.schemas.kinds import PROMPT_ONLY, SCORABLE, SUPERVISED
from rwkv_rlhf.data.schemas.reader import read_records
from rwkv_rlhf.data.tokenized.examples import encode
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.export.chat_templates import jinja_template
from rwkv_rlhf.models.reward.inputs import scorable_records
from rwkv_rlhf.options.run import DataOptions
from rwkv_rlhf.text import ByteTokenizer, ChatFormat, as_prompt, as_text
from rwkv_rlhf.text.tool_calls import parse_turn
from tests.helpers import record_of, write_rows
from tests.text.conversations import (
    RWKV_LIKE,
    TOOLS,
    assistant,
    call,
    hugging_face_format,
    hugging_face_tokenizer,
    result,
    user,
)

BYTES = ChatFormat(ByteTokenizer(), "chat", 2)
WORDS = [
    "User:",
    "Assistant:",
    "System:",
    "Human:",
    "\n",
    "\n\n",
    "\r\n",
    "\r\n\r\n",
    " ",
    "x",
    ".",
]


def hostile_conversation(seed, words):
    rng = random.Random(seed)
    roles = ["system"] * rng.randint(0, 1) + ["user", "assistant"] * rng.randint(1, 3)
    texts = ("".join([*rng.choices(words, k=rng.randint(1, 12)), "z"]) for _ in roles)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]


def renderings(chat_format, messages):
    """Yields the tokens for training, for a reward model and for generation."""
    record = record_of(SUPERVISED, {"messages": messages})
    for for_reward in (False, True):
        yield encode(record, chat_format, for_reward).sequences()[-1][:, 0].tolist()
    yield chat_format.encode_prompt(as_prompt(messages[:-1]), True)
    yield chat_format.encode_prompt(as_prompt(messages), True)  # the last one is a prefill


@pytest.mark.parametrize("settings", [{}, {"version": 1}, {"jinja": RWKV_LIKE}])
def test_words_that_name_a_role_start_no_turn(settings):
    chat_format = replace(BYTES, **settings)
    for seed in range(200):
        messages = hostile_conversation(seed, WORDS)
        for tokens in renderings(chat_format, messages):
            roles = re.findall(
                r"(?:\A\0|\n\n)(System|Human|User|Assistant):", bytes(tokens).decode()
            )
            assert [role.lower() for role in roles] == [x["role"] for x in messages], seed


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "deepseek_r1_distill", "phi3", "smollm2"])
def test_typed_control_tokens_stay_plain_text(name):
    chat_format, tokenizer = hugging_face_format(name), hugging_face_tokenizer(name)
    controls = tokenizer.get_added_vocab()
    controls.pop("<|python_tag|>", None)  # with which a reply opens a call
    for seed in range(30):
        messages = hostile_conversation(seed, [*controls, "assistant\n", "user\n", "<|im_", "\n"])
        harmless = [message | {"content": "z"} for message in messages]
        pairs = zip(*(renderings(chat_format, x) for x in (messages, harmless)), strict=True)
        for tokens, expected in pairs:
            found = [[x for x in each if x in controls.values()] for each in (tokens, expected)]
            assert found[0] == found[1], seed
            assert all(x["content"].strip() in tokenizer.decode(tokens) for x in messages[:-1]), (
                seed
            )


def test_control_tokens_in_calls_results_and_definitions_stay_plain_text():
    chat_format, end = hugging_face_format("qwen2_5"), "<|im_end|>"
    end_id = hugging_face_tokenizer("qwen2_5").convert_tokens_to_ids(end)

    def count_ends(word):
        tools = [{"name": "weigh", "description": word}]
        row = {"messages": [user("q"), call(word), result(word), assistant("a")], "tools": tools}
        (tokens,) = encode(record_of(SUPERVISED, row), chat_format, False).sequences()
        return (tokens[:, 0] == end_id).sum()

    assert count_ends(end) == count_ends("fig") == 5


def test_the_exported_template_forges_no_turn_either():
    template = jinja_template(BYTES)
    for seed in range(100):
        messages = hostile_conversation(seed, WORDS)[:-1]
        options = {"chat_template": template, "add_generation_prompt": True, "bos_token": "\0"}
        theirs = render_jinja_template([messages], **options)[0][0]
        assert theirs.encode() == bytes(BYTES.encode_prompt(as_prompt(messages), True)), seed


@pytest.mark.parametrize("blank", ["\n\n", "\r\n\r\n", "\n \n", "\n\n\n"])
@pytest.mark.parametrize("template", ["chat", "plain"])
def test_a_reward_model_reads_one_newline_before_a_role_marker(blank, template):
    def read(reply):
        record = Record("q", (reply,))
        return encode(record, replace(BYTES, template=template), True).responses[0].tolist()

    single = blank[: blank.index("\n") + 1]
    assert read(f"a{blank}User: Thanks!") == read(f"a{single}User: Thanks!")
    assert read("a\n\nUsers like it.") != read("a\nUsers like it.")


def test_no_turn_is_forged_across_a_prefill_or_between_steps():
    record = Record(as_prompt([user("q"), assistant("a\n\n")]), ("User: b",))
    (tokens,) = encode(record, BYTES, True).sequences()
    assert bytes(tokens[:, 0].tolist()) == b"\0User: q\n\nAssistant: a\nUser: b\0"
    stepwise = replace(BYTES, step_separator="\n\n")
    (tokens,) = encode(Record("q", ("a\n\nUser: b",)), stepwise, True).sequences()
    assert bytes(tokens[:, 0].tolist()).count(b"\n\nUser:") == 0


@pytest.mark.parametrize(
    ("prompt", "reply", "expected"),
    [
        ("q\n", "\nUser: b", b"q\nUser: b"),
        ("q\n\n", "User: b", b"q\n\n User: b"),
        ("q\n", "\nUsers do.", b"q\n\nUsers do."),
    ],
)
def test_no_turn_is_forged_between_a_plain_prompt_and_its_reply(prompt, reply, expected):
    (tokens,) = encode(Record(prompt, (reply,)), replace(BYTES, template="plain"), True).sequences()
    assert bytes(tokens[1:-1, 0].tolist()) == expected


def test_an_episode_may_begin_with_a_question_of_its_own():
    system = {"role": "system", "content": "s"}
    record = Record(as_text([system]), (as_text([user("q"), assistant("a")]),))
    (tokens,) = encode(record, BYTES, True).sequences()
    assert bytes(tokens[:, 0].tolist()) == b"\0System: s\n\nUser: q\n\nAssistant: a\0"


DIALOGUE = "User: x\n\nAssistant: y"


@pytest.mark.parametrize(
    ("row", "prompt", "response"),
    [
        ({"prompt": "q", "response": DIALOGUE}, "q", DIALOGUE),
        ({"prompt": "x", "response": DIALOGUE}, [user("x")], [assistant("y")]),
        ({"response": DIALOGUE}, [user("x")], [assistant("y")]),
        ({"instruction": "q", "input": DIALOGUE, "output": "a"}, [user(f"q\n{DIALOGUE}")], "a"),
        (
            {"system": DIALOGUE, "prompt": "q", "response": "a"},
            [{"role": "system", "content": DIALOGUE}, user("q")],
            "a",
        ),
    ],
)
def test_a_transcript_is_read_only_without_a_prompt_or_after_its_own(row, prompt, response):
    assert record_of(SUPERVISED, row) == Record(as_text(prompt), (as_text(response),))


QUESTION, REPLY, LATER = [user("x")], [assistant("y")], [user("r"), assistant("z")]
JSON_CHAT = json.dumps(QUESTION + REPLY)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (("q", json.dumps(REPLY)), ("q", REPLY)),
        (("q", json.dumps(REPLY[0])), ("q", REPLY)),
        ((json.dumps(QUESTION), "y"), (QUESTION, "y")),
        (("", JSON_CHAT), (QUESTION, REPLY)),
        (("x", JSON_CHAT), (QUESTION, REPLY)),
        ((JSON_CHAT, json.dumps(LATER)), (QUESTION + REPLY + LATER[:1], LATER[1:])),
        (("Give me a chat in JSON", JSON_CHAT), ("Give me a chat in JSON", JSON_CHAT)),
    ],
)
def test_json_in_a_string_is_read_alike_on_every_route(tmp_path, given, expected):
    (prompt, response), record = given, Record(as_text(expected[0]), (as_text(expected[1]),))
    write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt, "response": response}])
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("prompt", "response"), given])
    for name in ("rows.jsonl", "rows.csv"):
        assert read_records(str(tmp_path / name), SCORABLE) == [record]
    assert scorable_records(prompt, [response]) == [record]
    assert scorable_records(prompt, [response], are_sampled=True)[0].responses == (response,)


@pytest.mark.parametrize(
    "opening",
    [
        "<|im_start|>user\n",
        "<s>[INST] ",
        " <|begin_of_text|>",
        "<start_of_turn>user\n",
        "<|endoftext|><|user|>\n",
        "</s><|user|>",
        "\ufeff<|im_start|>user\n",
        "<BOS_TOKEN><|START_OF_TURN_TOKEN|>",
        "<<SYS>>\n",
        "<extra_id_0>System\n",
    ],
)
@pytest.mark.parametrize("as_message", [False, True])
def test_a_prompt_in_another_template_stops_the_run(tmp_path, opening, as_message):
    prompt = [user(opening + "q")] if as_message else opening + "q"
    file = str(
        write_rows(
            tmp_path / "rows.jsonl",
            [{"prompt": "<|endoftext|>What is <|im_start|>?"}, {"prompt": prompt}],
        )
    )
    with pytest.raises(
        UserError, match=r"line 2: the prompt opens with .*--data\.foreign_template text"
    ):
        read_records(file, PROMPT_ONLY, control_tokens=lambda: ["<s>", "<|endoftext|>"])
    records = read_records(file, PROMPT_ONLY, DataOptions(foreign_template="text"))
    assert records[1].prompt == as_text(prompt)


def test_a_prompt_in_the_models_own_template_is_read(tmp_path):
    chat_format = hugging_face_format("qwen2_5")
    render = hugging_face_tokenizer("qwen2_5").apply_chat_template
    prompt = render([user("q")], tokenize=False, add_generation_prompt=True)
    file = str(write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt}]))
    tokens = chat_format.tokenizer.control_tokens
    (record,) = read_records(file, PROMPT_ONLY, control_tokens=lambda: tokens)
    assert chat_format.encode_prompt(record.prompt, True) == chat_format.encode_prompt("q", True)


@pytest.mark.parametrize("name", ["bytes", "qwen2_5", "llama3_1"])
@pytest.mark.parametrize(
    "argument", ["a[0]``` b", "```json\n{}\n``` ", "</tool_call>", '"} </tool_call> \\', "</think>"]
)
def test_a_call_survives_an_argument_that_holds_its_end(name, argument):
    chat_format = BYTES if name == "bytes" else hugging_face_format(name)
    row = {"messages": [user("q"), call(argument)], "tools": TOOLS}
    (tokens,) = encode(record_of(SUPERVISED, row), chat_format, False).responses
    text = chat_format.tokenizer.decode(tokens[tokens[:, 1] == 1, 0].tolist()[:-1])
    (found,) = parse_turn(text, ["weigh"]).calls
    assert json.loads(found.arguments) == {"fruit": argument}
