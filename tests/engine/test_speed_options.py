import pytest
import torch
from torch._dynamo.utils import counters

from rwkv_rlhf import RWKV
from tests.helpers import assert_same_weights, flags, run, saved, tiny_rwkv
from tests.ranks import on_ranks

SGD = {"optim.name": "sgd", "optim.lr": 0.05}


def largest_microbatch(command, options):
    sizes, hidden = [], RWKV.hidden_states

    def counted(model, batch, *rest):
        sizes.append(len(batch.tokens) * torch.is_grad_enabled())
        return hidden(model, batch, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RWKV, "hidden_states", counted)
        run(command, options)
    return max(sizes)


@pytest.mark.parametrize(("command", "budget"), [("rm", 200), ("sft", 130), ("ppo", 70)])
@pytest.mark.slow
def test_a_token_budget_bounds_each_microbatch_and_changes_no_weight(
    request, tmp_path, command, budget
):
    options = request.getfixturevalue(command) | SGD | {"data.batch_size": 8}
    assert largest_microbatch(command, options | {"output_dir": tmp_path / "whole"}) > 2 * budget
    options |= {"data.max_tokens": budget, "data.batch_size": 4, "trainer.devices": 2}
    assert max(on_ranks(largest_microbatch, command, options)) <= budget
    assert_same_weights(options["output_dir"], tmp_path / "whole", atol=1e-5)


def test_a_record_past_the_budget_is_refused(rm, error_of):
    assert "data.max_tokens is 50" in error_of("rm", *flags(rm | {"data.max_tokens": 50}))


@pytest.mark.slow
@pytest.mark.parametrize(("version", "backend"), [(4, "aot_eager"), (7, "inductor")])
def test_compiled_blocks_have_one_graph_for_all_lengths_and_train_alike(
    rm, tmp_path, version, backend
):
    """Generating code takes a minute, and is the same work for every version."""
    rm |= SGD | {"model.base": saved(tiny_rwkv(version, layers=3), tmp_path / "base.pth")}
    rm |= {"trainer.max_steps": 5, "data.val": None, "data.val_fraction": 0}
    run("rm", rm | {"output_dir": tmp_path / "eager"})
    torch._dynamo.reset()
    counters.clear()
    with torch.compiler.set_stance(force_backend=backend):
        run("rm", rm | {"model.compile": True})
    assert not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] == 4  # the first block and the rest; train and probe
    assert_same_weights(rm["output_dir"], tmp_path / "eager", atol=1e-5)
