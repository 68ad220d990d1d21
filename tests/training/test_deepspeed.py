import subprocess
import sys
from collections import Counter

import pytest
import torch
from pytorch_lightning import Callback, Trainer
from torch.utils.checkpoint import checkpoint

from rwkv_rlhf import RewardModel, loss_function
from rwkv_rlhf.distributed.zero import PortableDeepSpeedStrategy
from tests.helpers import ROOT, assert_same_weights, flags, run, summary, tiny_rwkv
from tests.ranks import on_new_ranks, on_ranks

ZERO_2 = {"trainer.strategy": "deepspeed_stage_2", "trainer.devices": 2, "data.batch_size": 2}


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_zero_2_equals_one_process(rm, tmp_path, optimizer):
    rm |= {"optim.name": optimizer, "optim.weight_decay": 0.1, "trainer.gradient_clip_val": 3}
    run("rm", rm | {"output_dir": tmp_path / "alone"})
    on_ranks(run, "rm", rm | ZERO_2 | {"model.activation_checkpointing": True})
    assert_same_weights(rm["output_dir"], tmp_path / "alone", atol=1e-5)
    for name in ("val/loss", "train/loss", "train/grad_norm"):
        assert summary(rm["output_dir"])[name] == pytest.approx(
            summary(tmp_path / "alone")[name], abs=1e-4
        )


@pytest.mark.slow
def test_zero_2_from_the_command_line(rm, tmp_path):
    done = subprocess.run(
        [sys.executable, ROOT / "train_rm.py", *flags(rm | ZERO_2)], capture_output=True, text=True
    )
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    run("rm", rm | {"output_dir": tmp_path / "alone"})
    assert_same_weights(rm["output_dir"], tmp_path / "alone", atol=1e-5)


class TwoReentrantPasses(RewardModel):
    """How older code ran a pair."""

    def training_step(self, batch, batch_idx=0):
        return loss_function(
            self(batch[0], prompt_mask=batch[2]), self(batch[1], prompt_mask=batch[3])
        )

    def on_train_start(self):
        for block in self.rwkv.blocks:
            block.ffn.forward = lambda *x, run=block.ffn.forward: checkpoint(
                run, *x, use_reentrant=True
            )


class GradientCounter(Callback):
    def on_train_start(self, trainer, model):
        self.counts = Counter({name: 0 for name, x in model.named_parameters() if x.requires_grad})
        for name in self.counts:
            model.get_parameter(name).register_hook(lambda _, name=name: self.counts.update([name]))


def one_step_under_a_users_trainer(kind):
    model, counter = kind({}, tiny_rwkv()), GradientCounter()
    model.rwkv.activation_checkpointing = kind is RewardModel
    batch = (*torch.randint(256, (2, 3, 9)), *torch.ones(2, 3, 9).long())
    trainer = Trainer(
        accelerator="cpu",
        devices=2,
        strategy=PortableDeepSpeedStrategy(
            stage=2, logging_batch_size_per_gpu=3, reduce_bucket_size=100
        ),
        max_steps=1,
        logger=False,
        enable_checkpointing=False,
        callbacks=[counter],
    )
    try:
        trainer.fit(model, iter([batch]))
    except AssertionError as error:
        return str(error)
    return set(counter.counts.values())


def test_deepspeed_sees_each_gradient_once():
    assert on_ranks(one_step_under_a_users_trainer, RewardModel) == [{1}, {1}]


def test_control_two_reentrant_passes_are_refused():
    for message in on_new_ranks(one_step_under_a_users_trainer, TwoReentrantPasses):
        assert "Gradient computed twice" in message
