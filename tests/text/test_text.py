import random
from pathlib import Path

import pytest
import rwkv
import tokenizers
from rwkv.rwkv_tokenizer import TRIE_TOKENIZER

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.tokenized.examples import encode
from rwkv_rlhf.storage.model_folder import load_tokenizer
from rwkv_rlhf.text import (
    ByteTokenizer,
    ChatFormat,
    ExtendedTokenizer,
    Message,
    WorldTokenizer,
    as_text,
)
from rwkv_rlhf.text.transcripts import as_conversation

SAMPLE = "Hello, 世界。\n\n  naïve 🙂\tx\0y 'quoted' \\"


def shown(ids):
    return bytes(ids).decode()


def test_world_matches_the_rwkv_package():
    theirs = TRIE_TOKENIZER(str(Path(rwkv.__path__[0]) / "rwkv_vocab_v20230424.txt"))
    assert WorldTokenizer().encode(SAMPLE) == theirs.encode(SAMPLE)
    ids = list(range(1, 65530, 7))
    assert WorldTokenizer().decode(ids) == theirs.decodeBytes(ids).decode(errors="replace")


@pytest.mark.parametrize("tokenizer", [WorldTokenizer(), ByteTokenizer()])
def test_decoding_survives_any_ids(tokenizer):
    assert tokenizer.decode(tokenizer.encode(SAMPLE)) == SAMPLE
    assert (
        tokenizer.decode([*tokenizer.encode("a"), 65535, 200 + (tokenizer.size > 256)]) == "a\ufffd"
    )
    rng = random.Random(0)
    assert tokenizer.decode([rng.randrange(65536) for _ in range(2000)]).encode()


def test_a_tokenizer_json_neither_cuts_nor_pads(tmp_path):
    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train_from_iterator([SAMPLE], vocab_size=280, special_tokens=["<pad>", "<|endoftext|>"])
    inner.enable_truncation(3)
    inner.enable_padding(length=200)
    inner.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(str(tmp_path))
    assert tokenizer.eos_token_id == 1
    assert tokenizer.decode([*tokenizer.encode(SAMPLE), 99999]) == SAMPLE


def said(chat_format, response):
    return encode(Record("q", (response,)), chat_format, False).responses[0][:, 0].tolist()


def test_the_chat_template():
    chat_format = ChatFormat(ByteTokenizer(), "chat")
    turns = [
        ("system", "Be\n\n\nbrief."),
        ("user", " Hi\r\n\r\nyou "),
        ("assistant", "A\n\nB"),
        ("user", "More"),
    ]
    prompt = as_text([{"role": role, "content": words} for role, words in turns])
    expected = (
        "\0System: Be\nbrief.\n\nUser: Hi\nyou\n\nAssistant: A\n\nB\n\nUser: More\n\nAssistant:"
    )
    assert shown(chat_format.encode_prompt(prompt, True)) == expected
    assert shown(chat_format.encode_prompt("Hi", True)) == "\0User: Hi\n\nAssistant:"
    assert shown(said(chat_format, "Yes.")) == " Yes.\0"
    assert shown(said(chat_format, "")) == "\0"


def test_the_plain_template_changes_nothing():
    chat_format = ChatFormat(ByteTokenizer(), "plain")
    assert not chat_format.shows_roles("a", "b")
    assert (
        shown(chat_format.encode_prompt("The sky\n\n", False) + said(chat_format, " is"))
        == "\0The sky\n\n is\0"
    )


def test_transcripts_become_messages():
    text = as_conversation("\n\nHuman: Hi\n\nthere\n\nAssistant:")
    assert text == (Message("user", "Hi\n\nthere"), Message("assistant", ""))
    assert (
        shown(ChatFormat(ByteTokenizer()).encode_prompt(text, True))
        == "\0User: Hi\nthere\n\nAssistant:"
    )
    for plain in ("User: is a label", "He wrote:\n\nHuman: a\n\nAssistant: b", "Assistant: yes"):
        assert as_conversation(plain) == plain


def test_special_tokens_follow_the_vocabulary_and_the_longest_wins():
    tokenizer = ExtendedTokenizer(ExtendedTokenizer(ByteTokenizer(), ["<a>"]), ["<a>.", "<a>"])
    assert tokenizer.encode("é<a><a>.<") == [195, 169, 256, 257, 60]
    assert tokenizer.decode([195, 169, 256, 257, 999, 60]) == "é<a><a>.<"
