import subprocess
import sys
from unittest import mock

import pytest
import torch

from rwkv_rlhf import RWKV
from tests.helpers import ROOT, assert_same_weights, run, trained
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


def test_teardown_moves_neither_the_model_nor_the_optimizer(sft):
    spies = [
        mock.patch.object(torch.nn.Module, "cpu", autospec=True),
        mock.patch("lightning_fabric.utilities.optimizer._optimizer_to_device"),
    ]
    with spies[0] as move_model, spies[1] as move_optimizer:
        module = trained("sft", sft | {"trainer.max_steps": 1})
        assert not move_model.called and not move_optimizer.called
        module.trainer.strategy.teardown()  # the control
        assert move_model.called and move_optimizer.called


def test_only_the_commands_keep_freed_memory_and_only_within_the_bound():
    code = """
import sys, time
from rwkv_rlhf.cli import main
from rwkv_rlhf.support import allocator
def kept():
    resident = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096
    before, block = resident(), bytearray(b"x") * 2**27
    del block
    return resident() - before, resident
assert kept()[0] < 2**24
try: main(["rm", "--no.such=1"])
except SystemExit: pass
amount, resident = kept()
before, allocator.MAX_SPARE_BYTES, allocator.WINDOW_SECONDS = resident(), 2**26, 2
for _ in range(300):
    if before - resident() < 2**26: time.sleep(0.1)
assert amount > 2**26 and before - resident() > 2**26
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
