from dataclasses import replace

import pytest
import torch

from rwkv_rlhf import UserError
from rwkv_rlhf.generation import Request
from rwkv_rlhf.generation.conversation import Conversation
from rwkv_rlhf.generation.decoding import prefill, prefix_cache
from rwkv_rlhf.options.generation import InferenceSamplingOptions as Options
from rwkv_rlhf.text import Message, WorldTokenizer
from tests.generation.helpers import (
    PROMPTS,
    UNEVEN,
    as_chat,
    engine_of,
    generated,
    script,
    tokens_of,
)
from tests.helpers import VERSIONS, random_sequences, tiny_rwkv

PENALIZED = replace(UNEVEN, presence_penalty=1, frequency_penalty=1, penalty_decay=0.9, top_p=0.9)


def assert_log_probs_are_those_of_a_whole_pass(model, prompt, reply):
    logits = model(torch.tensor([[*prompt, *reply.token_ids]]))[0, len(prompt) - 1 : -1]
    expected = (logits / 0.7).log_softmax(1)[range(len(logits)), reply.token_ids]
    assert reply.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def tokens_embedded(model):
    """A list that gets the count of each pass."""
    sizes = []
    model.emb.register_forward_hook(lambda _, given, __: sizes.append(len(given[0])))
    return sizes


@pytest.mark.parametrize("version", VERSIONS)
def test_log_probabilities_and_stops(version):
    model = tiny_rwkv(version)
    requests = generated(engine_of(model, slots=5, steps=8))
    assert len({len(reply) for group in tokens_of(requests) for reply in group}) > 4
    for request in requests:
        for reply in request.replies:
            assert_log_probs_are_those_of_a_whole_pass(model, request.tokens, reply)
            assert reply.finish_reason == ("stop" if reply.token_ids[-1] < 30 else "length")
            assert min(reply.token_ids[:-1], default=30) >= 30
            assert reply.stopped or len(reply.token_ids) == 20


def test_each_token_is_computed_once():
    sizes = tokens_embedded(model := tiny_rwkv())
    requests = generated(engine_of(model))
    assert sizes[0] == sum(map(len, PROMPTS))
    assert sum(sizes[1:]) == sum(len(reply) for group in tokens_of(requests) for reply in group)


@pytest.mark.parametrize("options", [UNEVEN, PENALIZED])
def test_replies_depend_on_their_seed_and_not_on_slots_or_neighbours(options):
    model = tiny_rwkv()
    together = tokens_of(generated(engine_of(model, 64), options=options))
    assert together == tokens_of(generated(engine_of(model, 3), options=options))
    assert together == tokens_of(generated(engine_of(model, 3, steps=8), options=options))
    first = tokens_of(generated(engine_of(model), PROMPTS[:1], options, samples=2))
    assert first == [together[0][:2]] and first[0][0] != first[0][1]


@pytest.mark.parametrize("seed", range(3))
def test_trees_of_prompts_are_read_in_bounded_passes(monkeypatch, seed):
    monkeypatch.setattr(prefill, "MAX_TOKENS_IN_A_PASS", 16)
    model = tiny_rwkv()
    prompts = [[0, *sequence[:, 0].tolist()] for sequence in random_sequences(seed)]
    engine, sizes = engine_of(model, 4), tokens_embedded(model)
    requests = generated(engine, prompts[:7], samples=1) + generated(engine, prompts[5:], samples=1)
    assert max(sizes) == 16
    for request in requests:
        assert_log_probs_are_those_of_a_whole_pass(model, request.tokens, request.replies[0])


def test_a_system_prompt_is_read_once_and_forgotten_when_the_weights_change():
    engine, system = engine_of(model := tiny_rwkv()), [0, *b"One long system prompt. "]
    generated(engine, [[*system, *question] for question in (b"b?", b"a?", b"")])
    assert engine.prefiller.tokens_read == len(system) + 4
    generated(engine, [[*system, *b"c?"]])
    assert engine.prefiller.tokens_read == len(system) + 6
    model.blocks[0].att.key.weight.data += 0.1
    engine.clear_cache()
    (request,) = generated(engine, [[*system, *b"d?"]])
    assert_log_probs_are_those_of_a_whole_pass(model, request.tokens, request.replies[0])


def test_the_cache_is_bounded_and_keeps_what_is_used(monkeypatch):
    monkeypatch.setattr(prefix_cache, "MAX_ENTRIES", 2)
    engine, read = engine_of(tiny_rwkv()), []
    for first in (1, 2, 1, 3, 1, 2):
        before = engine.prefiller.tokens_read
        generated(engine, [[first] * 5], Options(max_new_tokens=1), 1)
        read.append(engine.prefiller.tokens_read - before)
    assert read == [5, 5, 0, 5, 0, 5]


@pytest.mark.parametrize("steps", [1, 8])
def test_paused_and_resumed_equals_unbroken(steps):
    options = replace(PENALIZED, stop_tokens=[], max_new_tokens=14)
    engine = engine_of(tiny_rwkv(), 2, steps)
    (whole,) = generated(engine, PROMPTS[:1], options, 3)
    (start,) = generated(engine, PROMPTS[:1], options, 3, max_new_tokens=5, pause=True)
    read = engine.prefiller.tokens_read
    rests = [
        Request([], [seed], after=start.paused[index], max_new_tokens=9)
        for index, seed in enumerate(start.seeds)
    ]
    engine.generate(rests, options)
    assert engine.prefiller.tokens_read == read
    for unbroken, first, rest in zip(whole.replies, start.replies, rests, strict=True):
        assert first.token_ids + rest.replies[0].token_ids == unbroken.token_ids


@pytest.mark.parametrize(("steps", "stop", "replayed"), [(1, "!!", 0), (8, "!!", 3), (8, "", 0)])
def test_a_stopped_sequence_takes_more_tokens_and_forks(monkeypatch, steps, stop, replayed):
    """Only one that ran past a stop string reads again what came since the last check."""
    engine, said = engine_of(model := tiny_rwkv(), 4, steps), [*b"call tool!", 33 if stop else 0]
    options = Options(stop=[stop] * bool(stop), max_new_tokens=20)
    with monkeypatch.context() as patch:
        script(patch, said)
        (first,) = generated(engine, PROMPTS[:1], options, 1, pause=True)
    assert first.replies[0].token_ids == said
    read = engine.prefiller.tokens_read
    forks = [Request(list(more), [[1], [2]], after=first.paused[0]) for more in (b"yes", b"no")]
    engine.generate(forks[:1], options)
    assert engine.prefiller.tokens_read - read == replayed + 3
    engine.generate(forks[1:], options)
    for fork in forks:
        for reply in fork.replies:
            history = [*first.tokens, *said, *fork.tokens]
            assert_log_probs_are_those_of_a_whole_pass(model, history, reply)


def test_a_request_can_join_a_run_that_is_under_way():
    engine = engine_of(model := tiny_rwkv(), 2)
    first, turns = Request(PROMPTS[0], [[0]], pause=True, max_new_tokens=2), []
    for finished in engine.run([first, Request(PROMPTS[2], [[1]])], Options(max_new_tokens=9)):
        if first in finished:
            engine.submit(Request([7], [[2]], after=first.paused[0]))
        turns += finished
    history = [*first.tokens, *first.replies[0].token_ids, 7]
    assert len(turns) == 3
    assert_log_probs_are_those_of_a_whole_pass(model, history, turns[2].replies[0])


def test_a_run_that_was_broken_off_leaves_nothing_behind():
    engine = engine_of(model := tiny_rwkv(), 3)
    next(abandoned := engine.run([Request(PROMPTS[0], [[0]] * 9)], UNEVEN))
    assert torch.is_grad_enabled()
    assert tokens_of(generated(engine)) == tokens_of(generated(engine_of(model)))
    with pytest.raises(UserError, match="one at a time"):
        next(abandoned)


@pytest.mark.parametrize(("said", "steps"), [("Yes", 1), ("好。", 8), ("a ", 3)])
def test_a_stop_string_is_found_however_it_is_split(monkeypatch, said, steps):
    model = tiny_rwkv(vocab_size=65536)
    model.use_tokenizer(WorldTokenizer())
    broken = [0xE5 + 1, 65535]  # the first byte of a character, and an unused id
    script(monkeypatch, [*broken, *WorldTokenizer().encode(f" {said}\n\nUser: more"), 0])
    (request,) = generated(engine_of(as_chat(model), 1, steps), PROMPTS[:1], Options(), 1)
    (reply,) = request.replies
    assert reply.stopped and reply.text == f"\ufffd {said}".strip()
    assert WorldTokenizer().decode(reply.token_ids).endswith("User:")
    assert len(reply.log_probs) == len(reply.token_ids)


def test_chat_never_shows_half_a_character_or_the_start_of_a_stop(monkeypatch):
    script(monkeypatch, " 好\n\nUs\n\nUser:".encode())
    chat = Conversation(engine_of(as_chat(tiny_rwkv())), Options(), "", 0)
    assert list(chat.stream_reply(Message("user", "Hi"))) == ["好", "\n\nUs"]


def test_chat_carries_the_state_and_answers_as_from_the_whole_history():
    model, options = as_chat(tiny_rwkv()), Options(temperature=0, max_new_tokens=8)
    model.head.weight.data[128:] = model.head.weight.data[:33] = 0  # so that it says ASCII
    chat = Conversation(engine_of(model), options, "Be brief.", 0)
    first = "".join(chat.stream_reply(Message("user", "One")))
    sizes = tokens_embedded(model)
    second = "".join(chat.stream_reply(Message("user", "Two")))
    assert sizes[0] == len(f" {first}\n\nUser: Two\n\nAssistant:")
    whole = model.chat_format.encode_prompt(tuple(chat.turns[:-1]), True)
    assert second == generated(engine_of(model), [whole], options, 1)[0].replies[0].text
