"""What training sees before a reply is what generation is given, in every chat format."""

import re
from dataclasses import replace

import numpy as np
import pytest

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.schemas.kinds import SUPERVISED
from rwkv_rlhf.data.tokenized.examples import Truncation, encode, truncate
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.packing import pack
from rwkv_rlhf.text import ByteTokenizer, ChatFormat, WorldTokenizer, as_prompt, as_text
from rwkv_rlhf.text.message_formats import with_tools
from tests.helpers import record_of
from tests.text.conversations import (
    RWKV_LIKE,
    TOOLS,
    assistant,
    call,
    hugging_face_format,
    hugging_face_tokenizer,
    random_conversation,
    result,
    user,
)

WORLD = ChatFormat(WorldTokenizer(), "chat", 2)
BYTES = ChatFormat(ByteTokenizer(), "chat", 2)
# Qwen3 deletes earlier reasoning, and R1 all. R1 and Qwen3-Thinking prefill <think>, and Qwen3.5
# closes it. Llama writes its own BOS, GLM ends a turn with the next, and gpt-oss reads `thinking`.
WITH_TOOLS = ["qwen3", "qwen3_thinking_2507", "qwen3_5_nothink", "qwen2_5", "llama3_1", "glm4moe"]
WITHOUT_TOOLS = ["deepseek_r1_distill", "gptoss", "phi3", "smollm2"]
OURS = {
    "world": WORLD,
    "bytes": BYTES,
    "world, dropping": replace(WORLD, drop_earlier_reasoning=True),
    "bot": replace(WORLD, template="bot"),
    "bot in bytes, dropping": replace(BYTES, template="bot", drop_earlier_reasoning=True),
    "the user's": replace(WORLD, jinja=RWKV_LIKE),
}


def format_named(name):
    return OURS.get(name) or hugging_face_format(name)


def shown(chat_format, tokens):
    return chat_format.tokenizer.decode([int(token) for token in tokens]).replace("\0", "¶")


def trained_runs(example):
    """The context and the tokens of each run that carries loss."""
    for sequence in example.sequences():
        edges = np.flatnonzero(np.diff(sequence[:, 1], prepend=0, append=0))
        for start, end in edges.reshape(-1, 2):
            yield sequence[:start, 0].tolist(), sequence[start:end, 0].tolist()


def trained_texts(chat_format, row):
    example = encode(record_of(SUPERVISED, row), chat_format, for_reward=False)
    return [tuple(shown(chat_format, part) for part in run) for run in trained_runs(example)]


@pytest.mark.parametrize("name", [*OURS, *WITH_TOOLS, *WITHOUT_TOOLS])
def test_each_turn_is_trained_once_after_the_tokens_that_generation_is_given(name):
    chat_format = format_named(name)
    for seed in range(25):
        row = random_conversation(seed, tools=name not in [*WITHOUT_TOOLS, "the user's"])
        runs = list(trained_runs(encode(record_of(SUPERVISED, row), chat_format, False)))
        messages = row["messages"]
        own = [i for i, m in enumerate(messages) if m["role"] == "assistant" and "loss" not in m]
        assert len(runs) == len(own), seed
        for index, (context, reply) in zip(own, runs, strict=True):
            prompt = with_tools(as_prompt(messages[:index]), row["tools"])
            needs_switch = name == "qwen3_5_nothink" and re.search(r"T\d", str(messages[index]))
            generating = replace(chat_format, thinking=True) if needs_switch else chat_format
            assert context == generating.encode_prompt(prompt, True), (seed, index)
            text = shown(chat_format, reply)
            marks = [sorted(re.findall(r"[QTAFR]\d", str(x))) for x in (text, messages[index])]
            assert marks[0] == marks[1], (seed, text)
            whole = shown(chat_format, context + reply)
            assert whole.count("<think>") == whole.count("</think>"), (seed, whole)
            stops = reply[-1] in chat_format.stop_tokens
            assert stops or text.endswith(tuple(chat_format.stop_strings)), (seed, text)


@pytest.mark.parametrize("name", [*WITH_TOOLS, *WITHOUT_TOOLS])
def test_rendering_equals_apply_chat_template(name):
    chat_format, theirs = hugging_face_format(name), hugging_face_tokenizer(name)
    tools = TOOLS if name in WITH_TOOLS else None
    messages = [{"role": "system", "content": "S"}, user("Q"), assistant("A"), user("R")]
    messages += [call("fig"), result("50 g")] if tools else []

    def expected(messages, **options):
        return theirs.apply_chat_template(messages, tools=tools, return_dict=False, **options)

    def ours(messages, **settings):
        prompt = with_tools(as_prompt(messages), tools)
        return replace(chat_format, **settings).encode_prompt(prompt, True)

    assert ours(messages) == expected(messages, add_generation_prompt=True)
    begun = [*messages, assistant("It is")]
    assert ours(begun) == expected(begun, continue_final_message=True)
    if "enable_thinking" in theirs.chat_template:
        for thinking in (True, False):
            switched = expected(messages, add_generation_prompt=True, enable_thinking=thinking)
            assert ours(messages, thinking=thinking) == switched
    if name not in ("deepseek_r1_distill", "glm4moe"):  # these delete reasoning, or write no stop
        key = "thinking" if name == "gptoss" else "reasoning_content"
        whole = [*messages, assistant("B", **{key: "T"} if key in theirs.chat_template else {})]
        record = record_of(SUPERVISED, {"messages": whole, "tools": tools})
        tokens = encode(record, chat_format, False).sequences()[-1][:, 0]
        assert shown(chat_format, tokens) == expected(whole, tokenize=False)


def test_the_g1_format_of_reasoning_and_tools():
    messages = [user("Fig?"), call("fig", thinking="Ask."), result("50 g"), assistant("Light.")]
    (_, first), (context, second) = trained_texts(BYTES, {"messages": messages, "tools": TOOLS})
    assert context == (
        "¶System: Tools:\n[\n"
        '{"name":"weigh","description":"The mass of a fruit.","arguments":'
        '{"fruit":{"type":"string","description":"Its name."}}}\n]\n'
        "Return only a JSON function call.\n\nUser: Fig?\n\nAssistant:"
        f"{first} Function output:\n50 g\n\nAssistant:"
    )
    assert first == (
        ' <think>\nAsk.\n</think>\n```json\n{"name":"weigh","arguments":{"fruit":"fig"}}\n```'
        "\n\nUser:"
    )
    assert second == " Light.\n\n¶"


def test_dropped_reasoning_forks_from_the_shared_history():
    question = "Which of all these fruits is the heaviest?"
    messages = [user(question), assistant("<think>T1</think>A1"), user("Q2"), assistant("A2")]
    chat_format = replace(BYTES, drop_earlier_reasoning=True)
    asked = f"¶User: {question}\n\nAssistant:"
    assert trained_texts(chat_format, {"messages": messages}) == [
        (asked, " <think>T1</think>A1\n\nUser:"),
        (f"{asked} A1\n\nUser: Q2\n\nAssistant:", " A2\n\n¶"),
    ]
    record = record_of(SUPERVISED, {"messages": messages})
    example = encode(record, chat_format, False)
    batch = pack(example.sequences())
    assert batch.roots == 1 and len(batch.tokens) == example.num_tokens
    assert example.response_lengths == [len(batch.loss_positions)]
    cut = truncate(example, Truncation(16, keep_eos=False))
    assert [len(sequence) for sequence in cut.sequences()] == [16, 16]
    (for_reward,) = encode(record, chat_format, True).sequences()
    assert shown(BYTES, for_reward[:, 0]) == f"{asked} A1\n\nUser: Q2\n\nAssistant: A2¶"


@pytest.mark.parametrize(
    ("name", "thinking", "end", "opening"),
    [
        ("bytes", None, "Assistant:", ""),
        ("bytes", True, "Assistant: <think", "<think"),
        ("bytes", False, "Assistant: <think></think>\n", ""),
        ("bot", None, "User✿Q✿\nBot✿", ""),
        ("bot", True, "Bot✿<think", "<think"),
        ("bot", False, "Bot✿<think></think>\n", ""),
        ("the user's", True, "Assistant: <think", "<think"),
        ("deepseek_r1_distill", None, "><think>\n", "<think>\n"),
        ("deepseek_r1_distill", False, "><think>\n\n</think>\n\n", ""),
        ("qwen3", False, "assistant\n<think>\n\n</think>\n\n", ""),
        ("qwen2_5", True, "assistant\n<think>\n", "<think>\n"),
    ],
)
def test_one_switch_for_thinking(name, thinking, end, opening):
    chat_format = replace(format_named(name), thinking=thinking)
    assert shown(chat_format, chat_format.encode_prompt("Q", True)).endswith(end)
    assert chat_format.reply_opening("Q") == opening


@pytest.mark.parametrize(
    "name", ["world", "bot", "the user's", "qwen3", "deepseek_r1_distill", "llama3_1"]
)
@pytest.mark.parametrize(
    ("prefill", "completion", "joined"),
    [
        ("<think", ">T</think>A", "<think>T</think>A"),
        ("<think", "<think>T</think>A", "<think>T</think>A"),
        ("<think", "A", "<think></think>A"),
        ("It is ", "ripe.", "It is ripe."),
    ],
)
def test_a_prefill_is_continued_and_not_trained(name, prefill, completion, joined):
    chat_format, prompt = format_named(name), [user("Q"), assistant(prefill)]
    ((context, reply),) = trained_texts(chat_format, {"prompt": prompt, "completion": completion})
    assert context == shown(chat_format, chat_format.encode_prompt(as_prompt(prompt), True))
    assert context.endswith(prefill.rstrip()) and joined in (context + reply).replace("\n", "")


@pytest.mark.parametrize(
    "prompt",
    [
        "User: Q\nAssistant: ",
        "User: Q",
        "\n\nHuman: Q\n\nAssistant:",
        "User: Q\r\n\r\nAssistant:",
        "User✿Q✿\nBot✿",
        "User✿Q✿\n",
    ],
)
@pytest.mark.parametrize("name", ["bytes", "bot"])
def test_a_templated_prompt_is_not_templated_again(prompt, name):
    encode_prompt = format_named(name).encode_prompt
    assert encode_prompt(as_prompt(prompt), True) == encode_prompt("Q", True)


def test_a_preamble_is_the_system_message_and_a_quoted_dialogue_stays_text():
    def rendered(text):
        return shown(BYTES, BYTES.encode_prompt(as_prompt(text), True))

    assert rendered("S\n\nUser: Q\n\nAssistant:") == "¶System: S\n\nUser: Q\n\nAssistant:"
    quoted = "Sum up:\nUser: Q\nAssistant: A"
    assert rendered(quoted) == f"¶User: {quoted}\n\nAssistant:"


@pytest.mark.parametrize("name", ["llama3_1", "qwen3", "deepseek_r1_distill"])
def test_nor_is_a_hugging_face_one_and_bos_is_never_doubled(name):
    chat_format, messages = hugging_face_format(name), [user("Q"), assistant("A"), user("R")]
    text = hugging_face_tokenizer(name).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    expected = trained_texts(chat_format, {"prompt": messages, "completion": "B"})
    for prompt in (text, text.removeprefix("<s>")):
        assert trained_texts(chat_format, {"prompt": prompt, "completion": "B"}) == expected
    assert chat_format.encode_prompt("<s>Q", True) == chat_format.encode_prompt("Q", True)
    assert replace(BYTES, template="plain").encode_prompt("\0Q", False) == [0, *b"Q"]


def test_a_trailing_space_goes_to_the_first_token_of_the_reply():
    def tokens(prompt, response, version=2):
        plain = ChatFormat(WorldTokenizer(), "plain", version)
        example = encode(Record(prompt, (response,)), plain, False)
        return example.prompt.tolist(), example.responses[0].tolist()

    natural = tokens("The sky is", " blue")
    assert tokens("The sky is ", "blue") == tokens("The sky is ", " blue") == natural
    assert tokens("The sky is ", "blue", version=1) != natural


def test_reasoning_is_the_same_in_each_field():
    parts = [{"type": "thinking", "thinking": "T"}, {"type": "text", "text": "A"}]
    forms = [assistant("A", thinking="T"), assistant("A", reasoning="T"), assistant(parts)]
    assert {as_text(form) for form in forms} == {as_text(assistant("A", reasoning_content="T"))}


def test_nothing_is_lost_of_a_prompt_in_a_hugging_face_template():
    chat_format, messages = hugging_face_format("qwen2_5"), [user("Q"), assistant("A"), user("R")]
    render = hugging_face_tokenizer("qwen2_5").apply_chat_template
    for turns, options in [
        (messages, {}),
        (messages[:1], {}),
        ([*messages, assistant("It is")], {"continue_final_message": True}),
    ]:
        row = {"prompt": render(turns, tokenize=False, **options), "completion": " B<|im_end|>\n"}
        expected = trained_texts(chat_format, {"prompt": turns, "completion": " B"})
        assert trained_texts(chat_format, row) == expected
    with pytest.raises(UserError, match="does not end with a question"):
        chat_format.encode_prompt(render(messages[:2], tokenize=False), True)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("Q"), call("fig")]},
        {"messages": [user("Q"), assistant("A")], "tools": TOOLS},
    ],
)
def test_a_template_that_passes_over_tools_is_refused(row):
    with pytest.raises(UserError, match="does not show the tool weigh"):
        trained_texts(hugging_face_format("smollm2"), row)
