"""What a CUDA graph needs of the decoding step, shown without a GPU."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rwkv_rlhf.generation import Engine, Request
from rwkv_rlhf.generation.decoding import cuda_graphs
from rwkv_rlhf.models.parameters import materialize
from rwkv_rlhf.options.generation import EngineOptions
from tests.generation.helpers import (
    PROMPTS,
    UNEVEN,
    engine_of,
    generated,
    tokens_of,
    without_the_end_token,
)
from tests.helpers import VERSIONS, tiny_rwkv
from tests.simulated_device import DEVICE, SimulatedDevice

EVERYTHING = replace(UNEVEN, top_p=0.9, top_k=99, presence_penalty=0.5, frequency_penalty=0.5)


class Recording(TorchDispatchMode):
    """Keeps each operator with its very tensors. A replay, like a graph's, runs no other Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func, args, kwargs or {}, result := func(*args, **kwargs or {})))
        return result

    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for func, args, kwargs, result in self.calls:
                again = tree_leaves(func(*args, **kwargs))
                for old, new in zip(tree_leaves(result), again, strict=True):
                    if old is not None and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

    def signature(self):
        """A tensor that the step makes counts by its order, and any other by its address."""
        made, described = {}, []

        def describe(leaf):
            if not isinstance(leaf, torch.Tensor):
                return leaf
            address = leaf.untyped_storage().data_ptr()
            return made.get(address, address), leaf.storage_offset(), leaf.shape, leaf.stride()

        for func, args, kwargs, result in self.calls:
            if func is not torch.ops.aten.lift_fresh.default:  # the host's own count of the roots
                described.append((func, list(map(describe, tree_leaves((args, kwargs))))))
            inputs = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
            addresses = {tensor.untyped_storage().data_ptr() for tensor in inputs}
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                if (address := tensor.untyped_storage().data_ptr()) not in addresses:
                    made.setdefault(address, f"made {len(made)}")
        return described


def record(step):
    with Recording() as recording:
        step()
    return recording.replay


def with_graphs(monkeypatch, model, recorder=record, compiles=False):
    monkeypatch.setattr(cuda_graphs, "graph_recorder", lambda _: recorder)
    if not compiles:
        monkeypatch.setattr(cuda_graphs, "compiled_step", lambda _: nullcontext())
    engine = engine_of(model, 5, steps=8)
    engine.graphs = cuda_graphs.StepGraphs(engine.decoder)
    return engine


@pytest.mark.parametrize("version", VERSIONS)
def test_two_steps_issue_the_same_operators_on_the_same_buffers(version):
    model, recordings = tiny_rwkv(version), []
    with SimulatedDevice() as device:
        engine = Engine(materialize(model, DEVICE), EngineOptions(slots=4), torch.bfloat16)
        step = engine.decoder.step

        def recorded(rows, features):
            waits = len(device.synchronizations)
            with Recording() as recording:
                step(rows, features)
            assert len(device.synchronizations) == waits
            recordings.extend([recording] * (rows == 4))

        engine.decoder.step = recorded
        generated(engine, options=EVERYTHING)
    first, second, *_, last = (recording.signature() for recording in recordings)
    assert len(recordings) > 16 and len(first) > 50 and first == second == last


def test_the_host_waits_for_a_round_only_once_it_has_launched_the_next(monkeypatch):
    model, options = tiny_rwkv(), replace(EVERYTHING, stop_tokens=[], stop=["never"])
    without_the_end_token(model)
    options, events = replace(options, max_new_tokens=32), []
    expected = tokens_of(generated(engine_of(model), options=options))
    for name in ("record", "synchronize"):
        monkeypatch.setattr(torch.cpu.Event, name, lambda x, *_, y=name: events.append((y, x)))
    with SimulatedDevice() as device:
        engine = Engine(materialize(model, DEVICE), EngineOptions(slots=12))
        device.synchronizations.clear()
        assert tokens_of(generated(engine, options=options, pause=True)) == expected
    rounds = [event for name, event in events if name == "record"]
    order = " ".join(f"{name[0]}{rounds.index(event)}" for name, event in events)
    assert order == "r0 r1 s0 r2 s1 r3 s2 s3" and not device.synchronizations


def test_one_recording_serves_any_mix_of_settings_and_stops(monkeypatch):
    recordings = []
    engine = with_graphs(
        monkeypatch, model := tiny_rwkv(), lambda x: recordings.append(x) or record(x)
    )
    mix = [UNEVEN, EVERYTHING, replace(UNEVEN, temperature=0, max_new_tokens=11)]
    mix += [replace(UNEVEN, top_k=2, stop_tokens=[]), replace(UNEVEN, temperature=2, stop=["e"])]
    alone = [generated(engine_of(model), PROMPTS[:1], options, 2)[0] for options in mix]
    together = [Request(request.tokens, request.seeds) for request in alone]
    unsent = list(zip(together, mix, strict=True))
    for _ in engine.run([], UNEVEN, expects_more=lambda: bool(unsent)):
        if unsent:
            request, options = unsent.pop()
            engine.submit(request, (options, model.chat_format))
    generated(engine, options=EVERYTHING)
    assert tokens_of(together) == tokens_of(alone)
    assert len(recordings) == len(cuda_graphs.graph_sizes(5))


@pytest.mark.parametrize("version", VERSIONS)
def test_replayed_steps_give_the_eager_replies_also_after_an_update(monkeypatch, version):
    engine = with_graphs(monkeypatch, model := tiny_rwkv(version))
    for options in (UNEVEN, EVERYTHING, replace(EVERYTHING, stop_tokens=[50, 60])):
        expected = tokens_of(generated(engine_of(model), options=options))
        assert tokens_of(generated(engine, options=options)) == expected
        assert [engine.graphs.find(rows)[0] for rows in range(1, 6)] == [1, 2, 4, 4, 5]
        model.blocks[1].ffn.value.weight.data += 0.1 * torch.randn(16, 1)
        engine.clear_cache()


def fails(step):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("recorder", "cause"), [(fails, "not permitted"), (lambda _: lambda: None, "differs")]
)
def test_a_bad_graph_gives_one_warning_and_eager_mode(monkeypatch, recorder, cause):
    engine = with_graphs(monkeypatch, model := tiny_rwkv(), recorder)
    with pytest.warns(UserWarning, match=f"eager mode.*{cause}") as caught:
        generated(engine, options=EVERYTHING)
        assert tokens_of(generated(engine)) == tokens_of(generated(engine_of(model)))
    assert len(caught) == 1


@pytest.mark.slow
@pytest.mark.parametrize("version", [7, 4])
def test_the_compiled_step_gives_the_eager_replies(monkeypatch, version):
    def compiled(step):
        def replay():
            with cuda_graphs.compiled_step(engine.decoder):
                step()

        return replay

    engine = with_graphs(monkeypatch, model := tiny_rwkv(version), compiled, compiles=True)
    for options in (UNEVEN, EVERYTHING):
        expected = tokens_of(generated(engine_of(model), options=options))
        assert tokens_of(generated(engine, options=options)) == expected
    assert not engine.graphs.has_failed


@pytest.mark.gpu
@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_cuda_graphs_on_a_gpu(version, dtype):
    model = tiny_rwkv(version, width=128, head_size=64)
    expected = tokens_of(generated(engine_of(model), options=EVERYTHING))
    engine = Engine(materialize(model, torch.device("cuda")), EngineOptions(slots=5), dtype)
    found = tokens_of(generated(engine, options=EVERYTHING))
    assert engine.graphs.find(5) and (dtype or found == expected)
