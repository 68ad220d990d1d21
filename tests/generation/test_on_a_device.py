"""What a CUDA graph needs of the decoding step, shown without a GPU."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rwkv_rlhf.generation import Engine
from rwkv_rlhf.generation.decoding import cuda_graphs
from rwkv_rlhf.models.parameters import materialize
from rwkv_rlhf.options.generation import EngineOptions
from tests.generation.helpers import UNEVEN, engine_of, generated, tokens_of, without_the_end_token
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
        monkeypatch.setattr(cuda_graphs, "compiled_blocks", lambda _: nullcontext())
    engine = engine_of(model, 5, steps=8)
    engine.graphs = cuda_graphs.StepGraphs(engine.decoder)
    return engine


@pytest.mark.parametrize("version", VERSIONS)
def test_two_steps_issue_the_same_operators_on_the_same_buffers(version):
    model, recordings = tiny_rwkv(version), []
    with SimulatedDevice() as device:
        engine = Engine(materialize(model, DEVICE), EngineOptions(slots=4), torch.bfloat16)
        step = engine.decoder.step

        def recorded(rows):
            waits = len(device.synchronizations)
            with Recording() as recording:
                step(rows)
            assert len(device.synchronizations) == waits
            recordings.extend([recording] * (rows == 4))

        engine.decoder.step = recorded
        generated(engine, options=EVERYTHING)
    first, second, *_, last = (recording.signature() for recording in recordings)
    assert len(recordings) > 16 and len(first) > 50 and first == second == last


def test_the_host_waits_once_in_eight_tokens():
    model, options = tiny_rwkv(), replace(EVERYTHING, stop_tokens=[], stop=["never"])
    without_the_end_token(model)
    options = replace(options, max_new_tokens=32)
    expected = tokens_of(generated(engine_of(model), options=options))
    with SimulatedDevice() as device:
        engine = Engine(materialize(model, DEVICE), EngineOptions(slots=12))
        device.synchronizations.clear()
        assert tokens_of(generated(engine, options=options, pause=True)) == expected
    assert device.synchronizations == ["cpu"] * 4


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
            with cuda_graphs.compiled_blocks(model):
                step()

        return replay

    engine = with_graphs(monkeypatch, model := tiny_rwkv(version), compiled, compiles=True)
    assert tokens_of(generated(engine)) == tokens_of(generated(engine_of(model)))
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
