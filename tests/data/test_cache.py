from dataclasses import replace

import numpy as np
import pytest

from rwkv_rlhf.data.dataset import load_dataset
from rwkv_rlhf.data.schemas.kinds import PREFERENCE
from rwkv_rlhf.data.schemas.reader import read_records
from rwkv_rlhf.data.tokenized import cache
from rwkv_rlhf.data.tokenized.examples import Truncation, encode, truncate
from rwkv_rlhf.options.run import DataOptions
from rwkv_rlhf.text import ByteTokenizer, ChatFormat, WorldTokenizer
from tests.helpers import demo_rows, write_rows
from tests.ranks import on_ranks

BYTES, LIMIT = ChatFormat(ByteTokenizer()), Truncation(60)


@pytest.fixture
def options(tmp_path):
    rows = [
        *demo_rows("pairs", 50),
        {"responses": ["a", "b", "c"], "scores": [1, 1, 0], "margin": 2},
    ]
    path = write_rows(tmp_path / "x.jsonl", rows)
    return DataOptions(train=[str(path)], val_fraction=0, cache_dir=str(tmp_path / "cache"))


def load(options, chat_format=BYTES, limit=LIMIT):
    return load_dataset(options, PREFERENCE, chat_format, limit)


def digest(options):
    return load(options).digest


def entries(options):
    return [path for path in cache.cache_folder(options).iterdir() if path.is_dir()]


def test_workers_store_what_one_process_would_make(options, monkeypatch):
    monkeypatch.setattr(cache, "_CHUNK", 4)
    data = load(options, ChatFormat(WorldTokenizer()), Truncation(12))
    expected = [
        truncate(encode(x, data.chat_format, True), Truncation(12))
        for x in read_records(options.train, PREFERENCE)
    ]
    expected = [x for x in expected if not np.array_equal(*x.responses[:2])]
    np.testing.assert_equal(list(data.train), expected)


def test_it_is_keyed_by_content_tokenizer_template_and_length(options, tmp_path, monkeypatch):
    first = load(options).digest
    moved = (tmp_path / "x.jsonl").rename(tmp_path / "y.jsonl")
    options = replace(options, train=[str(moved)])
    with monkeypatch.context() as patch:
        patch.delattr(cache, "_build")
        assert load(options).digest == first
    others = [load(options, ChatFormat(WorldTokenizer())), load(replace(options, template="chat"))]
    others.append(load(options, limit=Truncation(50)))
    moved.write_text(moved.read_text().replace("lamp", "lamb"))
    assert (
        len({first, load(options).digest, *(x.digest for x in others)})
        == len(entries(options))
        == 5
    )


@pytest.mark.slow
def test_ranks_share_it_and_damage_is_mended(options):
    first, second = on_ranks(digest, options)
    (entry,) = entries(options)
    (entry / "tokens.bin").write_bytes(b"cut")
    assert first == second == digest(options) and len(load(options).train[-1].responses) == 3


def test_a_change_to_code_in_a_subfolder_invalidates_the_cache(options, tmp_path, monkeypatch):
    package = tmp_path / "package"
    (source := package / "text/templates/renderer.py").parent.mkdir(parents=True)
    monkeypatch.setattr(cache, "__file__", str(package / "data/tokenized/cache.py"))
    for code, count in (("a = 1", 1), ("a = 1", 1), ("a = 2", 2)):
        source.write_text(code)
        load(options)
        assert len(entries(options)) == count
