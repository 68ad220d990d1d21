"""Generating code takes a minute and is the same work everywhere, so most cases only trace."""

from contextvars import copy_context

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters

from rwkv_rlhf.packing import pack
from tests.helpers import assert_same_weights, random_sequences, run, saved, tiny_rwkv
from tests.ranks import on_ranks

pytestmark = pytest.mark.slow
SGD = {"optim.name": "sgd", "optim.lr": 0.05, "data.val": None, "data.val_fraction": 0}


def forget_graphs():
    torch._dynamo.reset()
    counters.clear()


def run_compiled(command, options, backend="aot_eager"):
    """Returns the count of graphs."""
    forget_graphs()
    with torch.compiler.set_stance(force_backend=backend):
        run(command, options | {"model.compile": True})
    assert not counters["graph_break"]
    return counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(("version", "backend"), [(6, "aot_eager"), (7, "inductor")])
def test_compiled_blocks_train_alike(rm, tmp_path, baseline, version, backend, capsys):
    rm |= SGD | {"model.base": saved(tiny_rwkv(version, layers=3), tmp_path / "base.pth")}
    assert run_compiled("rm", rm, backend) == 4  # the first block and the rest; train and probe
    assert "torch.compile failed" not in capsys.readouterr().err
    assert_same_weights(rm["output_dir"], baseline("rm", rm), atol=1e-5)


def test_chunks_of_every_size_share_a_few_graphs(rm, tmp_path, baseline):
    rm |= SGD | {"model.base": saved(tiny_rwkv(layers=1), tmp_path / "base.pth")}
    assert run_compiled("rm", rm | {"data.max_tokens": 23}) <= 5
    assert_same_weights(rm["output_dir"], baseline("rm", rm), atol=1e-5)


def test_no_shape_of_tree_compiles_again():
    forget_graphs()
    model, sequences = tiny_rwkv(4, layers=1), random_sequences(0)
    model.compile_blocks()
    longest = max(sequences, key=len)
    batches = [[longest], sequences, [longest] * 2, [longest[:1]], random_sequences(1)]
    with torch.compiler.set_stance(force_backend="aot_eager"):
        for batch in batches:
            model.hidden_states(pack(batch))[0].sum().backward()
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("strategy", ["ddp", "deepspeed_stage_2", "fsdp"])
def test_on_two_ranks(sft, tmp_path, two_ranks, baseline, strategy):
    sft |= SGD | {"model.base": saved(tiny_rwkv(4, layers=1), tmp_path / "base.pth")}
    sft |= {"model.activation_checkpointing": strategy == "fsdp", "trainer.max_steps": 3}
    graphs = 3 if strategy == "fsdp" else 2  # its recomputation differs: the input is no view
    assert on_ranks(run_compiled, "sft", sft | two_ranks(strategy)) == [graphs] * 2
    assert_same_weights(sft["output_dir"], baseline("sft", sft), atol=1e-5)


def test_grpo_with_lora_and_activation_checkpointing(grpo, tmp_path, baseline):
    grpo |= SGD | {"model.base": saved(tiny_rwkv(layers=1), tmp_path / "base.pth")}
    grpo |= {"adapter.kind": "lora", "model.activation_checkpointing": True}
    assert run_compiled("grpo", grpo) <= 5
    assert_same_weights(grpo["output_dir"], baseline("grpo", grpo), atol=1e-5)


@pytest.mark.parametrize("failing", ["fw_compiler", "bw_compiler"])
def test_a_failure_is_one_warning_and_the_run_goes_on(rm, tmp_path, baseline, capsys, failing):
    """The first block compiles, and the second does not."""
    calls = []

    def fail_later(graph, _):
        calls.append(graph)
        if len(calls) > 1:
            raise OSError("no C compiler")
        return graph

    rm |= SGD | {"model.base": saved(tiny_rwkv(4), tmp_path / "base.pth")}
    rm |= {"model.activation_checkpointing": True}
    compilers = {"fw_compiler": lambda graph, _: graph, failing: fail_later}
    run_compiled("rm", rm, aot_autograd(**compilers))
    printed = " ".join(capsys.readouterr().err.split())
    assert printed.count("torch.compile failed") == 1 and "no C compiler" in printed
    assert len(calls) == 2
    assert_same_weights(rm["output_dir"], baseline("rm", rm), atol=1e-5)


def test_calling_a_compiled_block_leaks_nothing():
    forget_graphs()
    (model := tiny_rwkv(4, layers=1)).compile_blocks()
    batch, counts = pack(random_sequences(0)), []
    with torch.no_grad(), torch.compiler.set_stance(force_backend="eager"):
        for _ in range(5):
            model.hidden_states(batch)
            counts.append(len(copy_context()))
    assert counts[1] == counts[-1]
