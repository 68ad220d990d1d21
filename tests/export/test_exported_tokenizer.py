import json
import random
from dataclasses import replace

import pytest
import tokenizers
import transformers

from rwkv_rlhf import RWKV
from rwkv_rlhf.cli import main
from rwkv_rlhf.text import ByteTokenizer, JsonTokenizer, WorldTokenizer, as_prompt
from rwkv_rlhf.text.message_formats import with_tools
from tests.helpers import tiny_rwkv

TEXT = "It's  a <s>test</s>\\n\t\r\n\n   for 猫と犬, ½ é 🙂 (x+y)*[z]^$ \"'\x7f ... n't 1234567 "
SCHEMA = {"type": "object", "properties": {"x": {"type": "string"}, "y": {"type": "number"}}}
TOOL = {"name": "f", "description": "Für ✿.", "parameters": SCHEMA | {"required": ["x"]}}
TOOLS = [{"type": "function", "function": TOOL | {"name": name}} for name in "fg"]
CALL = {"type": "function", "id": "1", "function": {"name": "f", "arguments": {"x": "é✿"}}}


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


CHATS = [
    ([turn("user", "Hello there")], None),
    (
        [
            turn("system", " Be\r\n\r\nbrief. "),
            turn("user", "a\n\n\nb\n"),
            turn("assistant", "c\n\nd "),
            turn("user", "e"),
        ],
        None,
    ),
    ([turn("user", "a"), turn("assistant", "<think>hm</think>\nb"), turn("user", "c")], None),
    ([turn("user", "a"), turn("assistant", "b", reasoning_content="hm"), turn("user", "c")], None),
    (
        [
            turn("system", "✿"),
            turn("user", "a✿\nBot✿"),
            turn("assistant", "b✿\n\nUser: c", reasoning_content="✿"),
            turn("user", ""),
        ],
        None,
    ),
    ([turn("system", "Be brief."), turn("user", "a")], TOOLS),
    (
        [
            turn("user", "a"),
            turn("assistant", "", tool_calls=[CALL]),
            turn("tool", "4", tool_call_id="1"),
        ],
        TOOLS,
    ),
]


def trained_tokenizer(folder):
    (inner := tokenizers.ByteLevelBPETokenizer()).train_from_iterator(
        [TEXT] * 3, 300, special_tokens=["<|endoftext|>"], show_progress=False
    )
    inner.save(str(folder / "tokenizer.json"))
    return JsonTokenizer(folder / "tokenizer.json")


@pytest.mark.parametrize(
    ("layout", "kind", "settings"),
    [
        ("fla", "world", {}),
        ("fla", "bytes", {"template": "bot", "thinking": True}),
        ("fla", "bytes", {"thinking": False, "drop_earlier_reasoning": True}),
        ("transformers", "bytes", {"thinking": True}),
        ("transformers", "json", {}),
    ],
)
def test_auto_tokenizer_encodes_and_renders_as_we_do(tmp_path, layout, kind, settings):
    ours = (
        trained_tokenizer(tmp_path)
        if kind == "json"
        else {"world": WorldTokenizer, "bytes": ByteTokenizer}[kind]()
    )
    model = tiny_rwkv(7 if layout == "fla" else 4, ours.size, 1, 64, 64)
    model.use_tokenizer(ours)
    model.add_tokens(["<tool>"])
    model.chat_format = chat_format = replace(
        model.chat_format, version=2, **{"template": "chat"} | settings
    )
    model.save_pretrained(tmp_path / "model")
    main(["export", f"--model={tmp_path}/model", f"--to={tmp_path}/out", f"--layout={layout}"])

    theirs, ours = (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out"),
        chat_format.tokenizer,
    )
    tokens = random.Random(0).choices(range(1, ours.size), k=5000)
    for text in (TEXT + "<tool>", ours.decode(tokens)):
        assert theirs.encode(text) == ours.encode(text)
        assert theirs.decode(theirs.encode(text)) == text
    assert theirs.eos_token_id == ours.eos_token_id
    for messages, tools in CHATS:
        expected = chat_format.encode_prompt(with_tools(as_prompt(messages), tools), True)
        text = theirs.apply_chat_template(
            messages, tools, tokenize=False, add_generation_prompt=True
        )
        assert text == theirs.bos_token + ours.decode(expected[1:])
        assert theirs.encode(text) == expected

    back = RWKV.from_pretrained(tmp_path / "out").chat_format
    assert back.encode_prompt(TEXT + "<tool>", True) == chat_format.encode_prompt(
        TEXT + "<tool>", True
    )
    assert (
        layout != "fla"
        or json.loads((tmp_path / "out/config.json").read_text())["norm_eps"] == 1e-5
    )
