"""Folders that are built as RWKV's publishers build them behave as the same weights in a .pth."""

import json
import re
from functools import cache
from pathlib import Path

import pytest
import rwkv
import tokenizers
import torch
from rwkv.rwkv_tokenizer import TRIE_TOKENIZER
from safetensors.torch import save_file
from transformers.convert_slow_tokenizer import bytes_to_unicode

from rwkv_rlhf import RWKV, Policy
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.storage.model_folder import load_tokenizer
from rwkv_rlhf.text import JsonTokenizer, WorldTokenizer
from tests.export.test_exported_tokenizer import TEXT
from tests.helpers import run, saved, tiny_rwkv
from tests.models.test_loading import assert_loads_as
from tests.text.conversations import user

END, TOKENS = "<|endoftext|>", torch.arange(1, 30)[None] * 5
RWKV_RS = {"model_type": "rwkv", "architecture_version": "rwkv7"}


@cache
def vocabulary():
    """World's tokens as the rwkv package reads them, in ByteLevel's alphabet."""
    theirs = TRIE_TOKENIZER(str(Path(rwkv.__path__[0]) / "rwkv_vocab_v20230424.txt"))
    letters = bytes_to_unicode()
    words = {"".join(map(letters.get, piece)): token for token, piece in theirs.idx2token.items()}
    return {END: 0} | words


@cache
def word_piece():
    placeholders = {f"\ue000{token}\ue001": token for token in range(65530, 65536)}
    settings = {"continuing_subword_prefix": "", "max_input_chars_per_word": 2**31 - 1}
    model = tokenizers.models.WordPiece(vocabulary() | placeholders, unk_token=END, **settings)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    return tokenizer


def write_folder(folder, weights, config):
    folder.mkdir()
    save_file({name: x.contiguous() for name, x in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def official_folder(folder, weights):
    named = {x if x == "head.weight" else f"rwkv7.{x}": tensor for x, tensor in weights.items()}
    write_folder(folder, named, {"model_type": "rwkv7", "auto_map": {}})
    word_piece().save(str(folder / "tokenizer.json"))
    return folder


def rwkv_rs_names(weights, mlp=("key", "value")):
    renamed = {}
    for name, tensor in weights.items():
        for ours, theirs in [
            ("^emb", "model.embed_tokens"),
            ("^blocks.0.ln0", "model.embedding_norm"),
            ("^ln_out", "model.norm"),
            ("^head", "lm_head"),
            ("^blocks", "model.layers"),
            ("ln1", "input_layernorm"),
            ("ln2", "post_attention_layernorm"),
            (r"att\.([rkvo])\w+\.weight", r"att.\1_proj.weight"),
            ("ln_x", "g_norm"),
            (r"\.att\.", ".linear_attn."),
            ("ffn.key", f"mlp.{mlp[0]}"),
            ("ffn.value", f"mlp.{mlp[1]}"),
            ("ffn", "mlp"),
        ]:
            name = re.sub(ours, theirs, name)
        renamed[name] = tensor.flatten() if tensor.ndim == 3 else tensor
    return renamed


def rwkv_rs_folder(folder, weights):
    write_folder(folder, rwkv_rs_names(weights), RWKV_RS)
    stored = {"model": {"type": "RwkvTrie", "vocab": vocabulary()}, "pre_tokenizer": None}
    (folder / "tokenizer.json").write_text(json.dumps(stored | {"added_tokens": [{"id": 0}]}))
    return folder


@pytest.mark.parametrize("build", [official_folder, rwkv_rs_folder])
def test_a_released_folder_replies_as_its_pth(tmp_path, build):
    model = tiny_rwkv(vocab_size=65536).bfloat16()
    folder = build(tmp_path / "folder", model.state_dict())
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (folder / "generation_config.json").write_text('{"eos_token_id": 0}')
    assert type(RWKV.from_pretrained(folder).chat_format.tokenizer) is WorldTokenizer

    def replies(source):
        prompts = [[TEXT + END], [[user(TEXT)]]]
        policy = Policy.from_pretrained(source)
        return [policy.generate(x, temperature=0, max_new_tokens=8)[0][0].text for x in prompts]

    expected = replies(saved(model, tmp_path / "model.pth"))
    assert replies(folder) == expected and all(expected)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"use_regex":false', '"use_regex":true'),
        ('"add_prefix_space":false', '"add_prefix_space":true'),
        ('"continuing_subword_prefix":""', '"continuing_subword_prefix":"##"'),
        ('"normalizer":null', '"normalizer":{"type":"Lowercase"}'),
        ('"Ġtest":', '"Ġtes_t":'),
        ("\ue00065530\ue001", "Ġaaa_test"),
        (f'"id":0,"content":"{END}"', '"id":65536,"content":"<tool>"'),
    ],
)
def test_only_a_tokenizer_that_gives_worlds_ids_counts_as_world(tmp_path, old, new):
    source, file = word_piece().to_str(), tmp_path / "tokenizer.json"
    file.write_text(source)
    assert load_tokenizer(str(file)).encode(TEXT) == word_piece().encode(TEXT).ids
    assert type(load_tokenizer(str(file))) is WorldTokenizer and old in source
    file.write_text(source.replace(old, new, 1))
    assert type(load_tokenizer(str(file))) is JsonTokenizer


def test_a_model_that_was_stored_with_word_piece_keeps_the_ids_of_its_added_tokens(tmp_path):
    word_piece().save(str(tmp_path / "tokenizer.json"))
    model = tiny_rwkv(vocab_size=65536, layers=1)
    model.use_tokenizer(JsonTokenizer(tmp_path / "tokenizer.json"))
    model.add_tokens(["<tool>"])
    model.save_pretrained(tmp_path / "stored")
    tokenizer = RWKV.from_pretrained(tmp_path / "stored").chat_format.tokenizer
    assert tokenizer.encode("<tool>") == [65536]


def test_each_naming_of_rwkv_rs(tmp_path):
    weights = (model := tiny_rwkv()).state_dict()
    earlier = {x if x == "head.weight" else f"model.{x}": tensor for x, tensor in weights.items()}
    namings = [rwkv_rs_names(weights), rwkv_rs_names(weights, ("up_proj", "down_proj")), earlier]
    for number, named in enumerate(namings):
        assert_loads_as(write_folder(tmp_path / str(number), named, RWKV_RS), model)


def test_the_epsilons_of_rwkv_rs(tmp_path):
    named = rwkv_rs_names(tiny_rwkv().state_dict())
    folder = write_folder(tmp_path / "group", named, RWKV_RS | {"group_norm_epsilon": 1e-5})
    assert RWKV.from_pretrained(folder).architecture.head_norm_eps == 1e-5
    folder = write_folder(tmp_path / "layer", named, RWKV_RS | {"layer_norm_epsilon": 1e-6})
    with pytest.raises(UserError, match="layer_norm_epsilon"):
        RWKV.from_pretrained(folder)


@pytest.mark.parametrize("keeps_ln0", [False, True])
def test_a_folded_first_norm_is_applied_once(sft, tmp_path, error_of, keeps_ln0):
    model = tiny_rwkv()
    weights = {x: w for x, w in model.state_dict().items() if keeps_ln0 or "ln0" not in x}
    weights["emb.weight"] = model.blocks[0].ln0(model.emb.weight).detach()
    config = RWKV_RS | {"embedding_layer_norm_fused": True}
    folder = write_folder(tmp_path / "folded", rwkv_rs_names(weights), config)
    options = {"model.base": folder, "trainer.max_steps": 1, "optim.lr": 1e-12}
    run("sft", sft | options | ({"adapter.kind": "lora"} if keeps_ln0 else {}))
    for source in (folder, tmp_path / "run/final", tmp_path / "run/checkpoints/step-000001"):
        torch.testing.assert_close(RWKV.from_pretrained(source)(TOKENS), model(TOKENS))
    assert "folded" in error_of("export", f"--model={folder}", f"--to={tmp_path}/out.pth")
