import json

import numpy as np
import pytest
import torch

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.tokenized.examples import encode
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.generation import Engine, Request
from rwkv_rlhf.generation.decoding.requests import sample_seeds
from rwkv_rlhf.models import load_backbone_mmap
from rwkv_rlhf.models.parameters import materialize
from rwkv_rlhf.options.generation import EngineOptions, SamplingOptions
from rwkv_rlhf.packing import TokenKind, pack, span
from rwkv_rlhf.text import Message
from tests.helpers import tiny_transformer

KINDS = [("qwen3", {}), ("llama", {}), ("mistral", {"sliding_window": 4})]


def random(length):
    return span(torch.randint(256, [length]), 0)


@pytest.mark.parametrize(("kind", "changes"), KINDS)
def test_a_packed_pass_equals_separate_ones_in_transformers(tmp_path, kind, changes):
    theirs = tiny_transformer(tmp_path, kind, **changes, tie_word_embeddings=False)
    ours = load_backbone_mmap(tmp_path)
    ours.train().activation_checkpointing = True
    prompt, reply = random(19), random(16)
    tails = [[random(3)], [], [reply, random(2)], [reply]]
    sequences = [*(np.concatenate([prompt, *tail]) for tail in tails), random(2)]
    batch = pack(sequences)
    assert len(batch.segments.level_slices()) == 3
    actual = ours.head(ours.hidden_states(batch)[0][batch.ends])
    rows = [torch.from_numpy(sequence[None, :, 0]) for sequence in sequences]
    expected = torch.cat([theirs(row).logits[:, -1] for row in rows])
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    for logits in (actual, expected):
        logits.square().sum().backward()
    for name, parameter in ours.named_parameters():
        torch.testing.assert_close(
            parameter.grad, theirs.get_parameter(name).grad, atol=1e-3, rtol=1e-3
        )


@pytest.mark.parametrize(("kind", "changes"), KINDS)
def test_sampling_from_forked_caches(tmp_path, kind, changes):
    theirs = tiny_transformer(tmp_path, kind, **changes)
    engine = Engine(load_backbone_mmap(tmp_path), EngineOptions(slots=4))
    options = SamplingOptions(max_new_tokens=9, temperature=1, stop_tokens=list(range(40)))
    prompts = [random(length)[:, 0].tolist() for length in (7, 2, 20)]
    requests = [Request(prompt, sample_seeds([len(prompt)], 3), pause=True) for prompt in prompts]
    engine.generate(requests, options)
    resumed = Request([50, 60], [[0]], after=requests[0].paused[1])
    cached = Request([*prompts[2], 70], [[0]])
    engine.generate([resumed, cached], options)
    prompts += [[*prompts[0], *requests[0].replies[1].token_ids, 50, 60], cached.tokens]
    for prompt, request in zip(prompts, [*requests, resumed, cached], strict=True):
        for reply in request.replies:
            logits = theirs(torch.tensor([[*prompt, *reply.token_ids]])).logits[0]
            expected = logits[len(prompt) - 1 :].log_softmax(1)
            expected = expected[range(len(reply.token_ids)), reply.token_ids]
            assert reply.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(("eos", "stops"), [("<|im_end|>", []), ("<|im_start|>", ["<|im_end|>"])])
def test_its_own_template_with_the_loss_on_the_assistant(tmp_path, eos, stops):
    tiny_transformer(tmp_path)
    config = tmp_path / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token": eos}))
    chat_format = load_backbone_mmap(tmp_path).chat_format
    assert chat_format.resolve("chat", has_roles=True).stop_strings == stops
    turns = tuple(map(Message, ["user", "assistant"] * 2, ["q", "a", "r", "r"]))
    (sequence,) = encode(Record(turns[:1], (turns[1:],)), chat_format, False).sequences()
    expected = chat_format.tokenizer.inner.apply_chat_template(
        [x.as_json() for x in turns], return_dict=False
    )
    assert sequence[:, 0].tolist() == expected
    loss_mask = sequence[sequence[:, 1] == TokenKind.RESPONSE, 0]
    assert chat_format.tokenizer.decode(loss_mask.tolist()) == "a<|im_end|>r<|im_end|>"


def test_a_model_that_would_be_computed_otherwise_is_refused(tmp_path):
    tiny_transformer(tmp_path, "granite", logits_scaling=4.0)
    with pytest.raises(UserError, match="granite models are not supported"):
        load_backbone_mmap(tmp_path)
    tiny_transformer(tmp_path, "llama", rope_scaling={"rope_type": "dynamic", "factor": 2.0})
    with pytest.raises(UserError, match="Dynamic RoPE"):
        load_backbone_mmap(tmp_path)
    with pytest.raises(UserError, match="its own tokenizer"):
        load_backbone_mmap(tmp_path, "bytes")


def test_remote_code_runs_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "cache")
    )
    folder = tmp_path / "model"
    tiny_transformer(folder, "llama")
    code = f"""from transformers import LlamaConfig, LlamaForCausalLM
open("{tmp_path}/ran", "w").close()
class Config(LlamaConfig):
    model_type = "own"
class Model(LlamaForCausalLM):
    config_class = Config
"""
    (folder / "own.py").write_text(code)
    own = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
    }
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | own)
    )
    with pytest.raises(UserError, match="trust_remote_code"):
        load_backbone_mmap(folder)
    assert not (tmp_path / "ran").exists()
    materialize(load_backbone_mmap(folder, trust_remote_code=True)).save_pretrained(
        tmp_path / "saved"
    )
    assert (tmp_path / "ran").exists() and (tmp_path / "saved/own.py").exists()
