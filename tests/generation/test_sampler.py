from dataclasses import replace

import pytest
import torch

from rwkv_rlhf.generation import Sampler, sampler
from rwkv_rlhf.generation.conversation import Conversation
from rwkv_rlhf.generation.sampling import sample_token
from rwkv_rlhf.options.online import SamplingOptions
from rwkv_rlhf.options.tools import ChatSamplingOptions
from rwkv_rlhf.packing import span
from rwkv_rlhf.text import Message, WorldTokenizer
from tests.helpers import VERSIONS, tiny_rwkv

PROMPTS = [span([0, *text], 0) for text in (b"a long prompt", b"", b"hi")]
UNEVEN = SamplingOptions(max_new_tokens=20, stop_tokens=list(range(30)))


def tokens_of(groups):
    return [[reply.tokens for reply in group] for group in groups]


def as_chat(model):
    model.chat_format = replace(model.chat_format, template="chat")
    return model


def script(monkeypatch, tokens):
    """Makes the model say these tokens."""
    rest = iter(tokens)
    monkeypatch.setattr(
        sampler, "sample_token", lambda *_: (torch.tensor([next(rest)]), torch.zeros(1))
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1}, [0, 0.1, 0.6, 0.3, 0]),
        ({"temperature": 0.5}, [0, 1 / 46, 36 / 46, 9 / 46, 0]),
        ({"temperature": 0}, [0, 0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 2}, [0, 0, 2 / 3, 1 / 3, 0]),
        ({"temperature": 1, "top_p": 0.61}, [0, 0, 2 / 3, 1 / 3, 0]),
        ({"temperature": 1, "top_p": 0.01, "top_k": 99}, [0, 0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_by_their_probability(options, expected):
    logits = torch.tensor([0, 0.1, 0.6, 0.3, 0]).log().expand(10_000, 5)
    shares = (
        sample_token(logits, torch.linspace(0, 1 - 2**-24, 10_000), **options)[0].bincount(
            minlength=5
        )
        / 1e4
    )
    assert shares.tolist() == pytest.approx(expected, abs=3e-4)
    assert shares.bool().tolist() == list(map(bool, expected))


@pytest.mark.parametrize("version", VERSIONS)
def test_log_probabilities_are_those_of_a_whole_pass(version):
    model = tiny_rwkv(version)
    groups = Sampler(model, UNEVEN).sample(PROMPTS, [[0], [1], [2]], samples=4)
    assert len({len(reply.tokens) for group in groups for reply in group}) > 4
    for prompt, group in zip(PROMPTS, groups, strict=True):
        for reply in group:
            logits = model(torch.tensor([[*prompt[:, 0], *reply.tokens]]))[0, len(prompt) - 1 : -1]
            expected = (logits / 0.7).log_softmax(1)[range(len(logits)), reply.tokens]
            assert reply.log_probs == pytest.approx(expected.tolist(), abs=1e-4)
            assert (
                reply.stopped == (reply.tokens[-1] < 30)
                and min(reply.tokens[:-1], default=30) >= 30
            )


def test_each_token_is_computed_once():
    model, sizes = tiny_rwkv(), []
    model.emb.register_forward_hook(lambda _, given, __: sizes.append(len(given[0])))
    groups = Sampler(model, UNEVEN).sample(PROMPTS, [[0], [1], [2]], samples=4)
    assert sizes[0] == sum(map(len, PROMPTS))
    assert sum(sizes[1:]) == sum(len(reply.tokens) - 1 for group in groups for reply in group)


def test_replies_depend_on_their_seed_and_not_on_their_neighbours():
    sample = Sampler(tiny_rwkv(), UNEVEN).sample
    together = tokens_of(sample(PROMPTS, [[0], [1], [2]], 2))
    assert together[2:] == tokens_of(sample(PROMPTS[2:], [[2]], 2))
    assert together[2:] != tokens_of(sample(PROMPTS[2:], [[3]], 2))
    assert together[2][0] != together[2][1]


@pytest.mark.parametrize("said", ["Yes", "好。", "a "])
def test_a_stop_string_is_found_however_it_is_split(monkeypatch, said):
    model = tiny_rwkv(vocab_size=65536)
    model.use_tokenizer(WorldTokenizer())
    broken = [0xE5 + 1, 65535]  # the first byte of a character, and an unused id
    script(monkeypatch, [*broken, *WorldTokenizer().encode(f" {said}\n\nUser: more"), 0])
    speaker = Sampler(as_chat(model), SamplingOptions())
    ((reply,),) = speaker.sample(PROMPTS[:1], [[0]])
    assert reply.stopped and speaker.decode(reply) == f"\ufffd {said}"
    assert WorldTokenizer().decode(reply.tokens).endswith("User:")


def test_chat_never_shows_half_a_character_or_the_start_of_a_stop(monkeypatch):
    script(monkeypatch, " 好\n\nUs\n\nUser:".encode())
    chat = Conversation(Sampler(as_chat(tiny_rwkv()), SamplingOptions()), "", 0)
    assert list(filter(None, chat.stream_reply(Message("user", "Hi")))) == ["好", "\n\nUs"]


def test_chat_carries_the_state_and_answers_as_from_the_whole_history():
    model, sizes = tiny_rwkv(), []
    model.head.weight.data[128:] = model.head.weight.data[:33] = 0  # so that it says ASCII
    speaker = Sampler(as_chat(model), ChatSamplingOptions(temperature=0, max_new_tokens=8))
    chat = Conversation(speaker, "Be brief.", 0)
    first = "".join(chat.stream_reply(Message("user", "One")))
    model.emb.register_forward_hook(lambda _, given, __: sizes.append(len(given[0])))
    second = "".join(chat.stream_reply(Message("user", "Two")))
    assert sizes[0] == len(f" {first}\n\nUser: Two\n\nAssistant:")

    turns = zip(
        ("system", "user", "assistant", "user"), ("Be brief.", "One", first, "Two"), strict=True
    )
    whole = span(model.chat_format.encode_prompt(tuple(Message(*turn) for turn in turns), True), 0)
    assert second == speaker.decode(speaker.sample([whole], [[0]])[0][0])
    torch.testing.assert_close(chat._context, speaker.prefill([whole]), atol=1e-5, rtol=1e-5)


def test_a_system_prompt_is_prefilled_once_and_changes_no_reply():
    model, sizes = tiny_rwkv(), []
    prompts = [
        span([0, *b"One long system prompt. ", *question], 0) for question in (b"b?", b"a?", b"")
    ]
    sample = Sampler(model, UNEVEN).sample
    alone = [sample([prompt], [[seed]], 2)[0] for seed, prompt in enumerate(prompts)]
    model.emb.register_forward_hook(lambda _, given, __: sizes.append(len(given[0])))
    assert tokens_of(sample(prompts, [[0], [1], [2]], 2)) == tokens_of(alone)
    assert sizes[0] == len(prompts[2]) + 4
