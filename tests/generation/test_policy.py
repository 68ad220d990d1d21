import math

import pytest
import torch

from rwkv_rlhf import RWKV, Policy, UserError
from rwkv_rlhf.options.generation import InferenceSamplingOptions
from rwkv_rlhf.text import ByteTokenizer, ChatFormat, WorldTokenizer
from tests import oracles
from tests.generation.helpers import engine_of, generated, script, tokens_of
from tests.helpers import saved, tiny_reward_model, tiny_rwkv, tiny_transformer

ASKED = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def policy(tmp_path):
    tiny_rwkv().save_pretrained(tmp_path / "model")
    return Policy.from_pretrained(tmp_path / "model", max_prompt_tokens=100)


def test_greedy_replies_equal_the_rwkv_packages_on_real_checkpoints(fixtures):
    paths = sorted(fixtures.glob("models/tiny-rwkv-*.pth"))
    prompts = [list(b'"in the beginning'), list(b"def "), list(b"def main(")]
    versions = set()
    for path in paths:
        model = RWKV.from_pretrained(path)
        model.chat_format = ChatFormat(ByteTokenizer())
        versions.add(version := model.architecture.version)
        options = InferenceSamplingOptions(temperature=0, max_new_tokens=32)
        ours = tokens_of(generated(engine_of(model, 2, steps=8), prompts, options, 1))
        theirs = oracles.rwkv_package(path, version)
        for prompt, (reply,) in zip(prompts, ours, strict=True):
            assert reply == oracles.rwkv_package_greedy(theirs, prompt, len(reply))
            assert len(reply) == 32 or reply[-1] == 0
    assert versions == {4, 5, 6, 7}


def test_greedy_replies_equal_those_of_transformers(tmp_path):
    theirs = tiny_transformer(tmp_path)
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    inputs = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, return_tensors="pt")
    expected = theirs.generate(**inputs, max_new_tokens=9, do_sample=False, eos_token_id=257)
    groups = Policy.from_pretrained(tmp_path).generate([ASKED], temperature=0, max_new_tokens=9)
    assert groups[0][0].token_ids == expected[0, inputs["input_ids"].shape[1] :].tolist()


def test_replies_follow_from_the_seed_and_the_two_indices(policy):
    def tokens(prompts, samples, **settings):
        groups = policy.generate(prompts, samples=samples, max_new_tokens=6, **settings)
        return [[reply.token_ids for reply in group] for group in groups]

    first, second = tokens(["a", "a"], 3, seed=1)
    assert len({tuple(reply) for reply in first + second}) == 6
    assert tokens(["other", "a", "more"], 2, seed=1)[1] == second[:2]
    assert tokens(["a"], 1, seed=2) != [first[:1]] and tokens(["a"], 3) != tokens(["a"], 3)


@pytest.mark.parametrize(
    "prompt", ["Once upon ", ASKED, [*ASKED, {"role": "assistant", "content": "So"}]]
)
def test_streamed_pieces_make_the_generated_text(policy, prompt):
    for seed in range(5):
        settings = {"seed": seed, "max_new_tokens": 30, "stop": ("ab", "é!")}
        ((reply,),) = policy.generate([prompt], **settings)
        assert "".join(policy.stream(prompt, **settings)) == reply.text
        assert len(reply.log_probs) == len(reply.token_ids) and max(reply.log_probs) < 0


def test_a_reply_says_why_it_ended(policy, monkeypatch):
    script(monkeypatch, b"one. two")
    ((stopped,),) = policy.generate(["a"], stop=".")
    ((cut_off,),) = policy.generate(["a"], max_new_tokens=3)
    assert (stopped.text, stopped.token_ids, stopped.finish_reason) == ("one", [*b"one."], "stop")
    assert (cut_off.text, cut_off.finish_reason) == (" tw", "length")


def test_a_released_world_model_is_asked_in_its_chat_format(tmp_path):
    policy = Policy.from_pretrained(saved(tiny_rwkv(vocab_size=65536), tmp_path / "world.pth"))
    seen = []
    policy._engine.model.emb.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    policy.generate(["Hi"], max_new_tokens=1, thinking=True)
    assert WorldTokenizer().decode(seen[0].tolist()).endswith("User: Hi\n\nAssistant: <think")


def test_auto_is_float32_on_a_cpu(tmp_path):
    path = saved(tiny_rwkv().bfloat16(), tmp_path / "model.pth")
    assert repr(Policy.from_pretrained(path, device="cpu")).endswith("on cpu in torch.float32)")
    half = Policy.from_pretrained(path, dtype=torch.bfloat16)
    assert "bfloat16" in repr(half) and half.generate(["a"], max_new_tokens=2)[0][0].token_ids


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        ([], {}, "prompts is empty"),
        ("Hi", {}, r"write \[prompt\]"),
        (ASKED, {}, r"write \[prompt\]"),
        (["a", 7], {}, "prompt at index 1: expected text"),
        (["a", "b" * 100], {}, "index 1 has 101 tokens, and the limit is 100"),
        (["a"], {"samples": 0}, "samples must be at least 1"),
        (["a"], {"seed": -1}, "seed must be at least 0"),
        (["a"], {"max_tokens": 5}, "Did you mean max_new_tokens"),
        (["a"], {"top_p": 0}, "top_p cannot be 0. It must be greater than 0"),
        (["a"], {"top_k": 0.5}, "top_k cannot be 0.5"),
        (["a"], {"stop_tokens": [256]}, "ids below 256"),
        (["a"], {"thinking": True}, "needs a chat"),
    ],
)
def test_mistakes_are_refused_before_any_work(policy, prompts, settings, message):
    with pytest.raises(UserError, match=message):
        policy.generate(prompts, **settings)
    assert policy._engine.prefiller.tokens_read == 0


def test_models_that_cannot_generate(tmp_path):
    tiny_reward_model().save_pretrained(tmp_path / "rm")
    with pytest.raises(UserError, match="reward model"):
        Policy.from_pretrained(tmp_path / "rm")
    (ruined := tiny_rwkv()).ln_out.bias.data[0] = math.nan
    with pytest.raises(UserError, match="not finite"):
        Policy.from_pretrained(saved(ruined, tmp_path / "ruined.pth")).generate(["a"])
    with pytest.raises(UserError, match="dtype cannot be int8"):
        Policy.from_pretrained(tmp_path / "ruined.pth", dtype="int8")
