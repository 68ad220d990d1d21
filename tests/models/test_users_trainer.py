"""`RewardModel` in research code, under that code's own Trainer."""

import math
import os
import pickle
import warnings
from argparse import Namespace
from dataclasses import replace
from unittest.mock import patch

import lightning
import pytest
import torch
from deepspeed.runtime.fp16.loss_scaler import LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils import safe_get_full_fp32_param
from pytorch_lightning.callbacks import LambdaCallback

from rwkv_rlhf import RewardConfig, RewardModel, UserError
from rwkv_rlhf.distributed.zero import PortableDeepSpeedStrategy
from tests.helpers import tiny_reward_model, tiny_rwkv
from tests.models.test_reward_model import padded_pairs, small_trainer
from tests.ranks import on_ranks


def loader(batches):
    return torch.utils.data.DataLoader([padded_pairs()] * batches, batch_size=None)


def test_a_checkpoint_loads_with_its_settings_and_tokenizer(tmp_path):
    model, path = (
        tiny_reward_model(padding="embed", max_length=30, lr_init=0.01),
        tmp_path / "a.ckpt",
    )
    model.rwkv.add_tokens(["<x>"])
    model.rwkv.chat_format = replace(model.rwkv.chat_format, template="chat")
    trainer = small_trainer(max_steps=1)
    trainer.fit(model, loader(1))
    trainer.save_checkpoint(path)

    expected = model.score("Hi", ["a<x>", "b"])
    for loaded in (
        RewardModel.load_from_checkpoint(path),
        RewardModel.load_from_checkpoint(str(path), map_location="cpu"),
        RewardModel.from_pretrained(path),
        RewardModel.load_from_checkpoint(path, args=model.args, rwkv=model.rwkv),
    ):
        assert torch.equal(loaded.score("Hi", ["a<x>", "b"]), expected)
        assert loaded.args.lr_init == 0.01
    assert RewardModel.load_from_checkpoint(path, args={"lr_init": 0.5}).args.lr_init == 0.5


def train_with_deepspeed(stage, precision, path):
    torch.manual_seed(0)
    model = tiny_reward_model(lr_init=0.01)
    frozen = model.rwkv.head.weight.detach().clone()
    sizes = {"logging_batch_size_per_gpu": 3, "reduce_bucket_size": 100}
    strategy = PortableDeepSpeedStrategy(stage=stage, **sizes)
    trainer = small_trainer(max_steps=2, devices=2, strategy=strategy, precision=precision)
    trainer.fit(model, iter([padded_pairs()] * 2))
    # Either way of pickling an enum must load, whichever Python runs this.
    by_name = patch.object(
        ZeroStageEnum, "__reduce_ex__", lambda x, _: (getattr, (type(x), x.name))
    )
    by_value = patch.object(ZeroStageEnum, "__reduce_ex__", lambda x, _: (type(x), (x.value,)))
    with by_name if stage == 1 else by_value:
        trainer.save_checkpoint(path)
    named = [(name, x) for name, x in model.named_parameters() if x.requires_grad]
    return {name: safe_get_full_fp32_param(x).tolist() for name, x in named}, frozen.tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "precision"), [(1, "32-true"), (2, "bf16-mixed"), (3, "32-true")]
)
def test_a_deepspeed_checkpoint_gives_the_master_weights(tmp_path, stage, precision):
    (trained, frozen), _ = on_ranks(train_with_deepspeed, stage, precision, tmp_path / "last.ckpt")
    for load in (RewardModel.from_pretrained, RewardModel.load_from_checkpoint):
        loaded = load(tmp_path / "last.ckpt")
        assert {name: loaded.get_parameter(name).tolist() for name in trained} == trained
        torch.testing.assert_close(loaded.rwkv.head.weight, torch.tensor(frozen), atol=0.01, rtol=0)
        assert loaded.args.lr_init == 0.01


class PickledCall:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def deepspeed_folder(folder, content):
    (folder / "checkpoint").mkdir()
    (folder / "latest").write_text("checkpoint")
    for name in ("mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_optim_states.pt"):
        torch.save(content, folder / "checkpoint" / name)
    return folder


def test_a_deepspeed_checkpoint_cannot_run_code(tmp_path):
    folder = deepspeed_folder(tmp_path, PickledCall(os.mkdir, str(tmp_path / "ran")))
    with pytest.raises(UserError, match=r"DeepSpeed checkpoint .* Python object \(\w+\.mkdir\)"):
        RewardModel.from_pretrained(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("owner", "name", "refusal"),
    [(ZeroStageEnum, "__class__", "'__class__'"), (LossScaler, "__init__", "could run code")],
)
def test_its_getattr_reaches_only_members_of_enums(tmp_path, owner, name, refusal):
    with pytest.raises(UserError, match=refusal):
        RewardModel.from_pretrained(deepspeed_folder(tmp_path, PickledCall(getattr, owner, name)))


def learning_rates(batches, **settings):
    rates = []

    def note(trainer, *_):
        rates.append(trainer.optimizers[0].param_groups[0]["lr"])

    model = RewardModel(Namespace(lr_init=0.01, **settings), tiny_rwkv())
    watcher = LambdaCallback(on_train_batch_start=note)
    small_trainer(max_epochs=1, callbacks=[watcher]).fit(model, batches)
    return rates


def test_warmup_steps_and_lr_final_shape_the_rate():
    cosine = [0.002 + 0.008 * (1 + math.cos(math.pi * step / 3)) / 2 for step in range(3)]
    found = learning_rates(loader(5), lr_final=0.002, warmup_steps=2)
    assert found == pytest.approx([0.005, 0.01, *cosine])
    assert learning_rates(loader(2), lr_final=0.01, warmup_steps=-1) == [0.01, 0.01]


def test_with_no_known_length_the_warmup_holds_and_lr_final_warns():
    with pytest.warns(UserWarning, match="lr_final has no effect"):
        found = learning_rates((x for x in loader(3)), lr_final=0.002, warmup_steps=2)
    assert found == pytest.approx([0.005, 0.01, 0.01])


def test_grad_cp_and_ctx_len():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = RewardModel(Namespace(grad_cp=1, ctx_len=64, padding="embed"), tiny_rwkv())
    assert model.rwkv.activation_checkpointing and model.args.max_length == 64
    with pytest.warns(UserWarning, match="ctx_len has no effect"):
        model = RewardModel(Namespace(grad_cp=0, ctx_len=64), tiny_rwkv())
    assert not model.rwkv.activation_checkpointing


def test_the_other_lightning_package_refuses_it():
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    with pytest.raises(TypeError, match="must be a `LightningModule`"):
        trainer.fit(tiny_reward_model(), loader(1))


def test_a_config_pickled_by_release_1_loads_and_trains():
    old = b"crwkv_rlhf.options.reward\nRewardConfig\n)\x81(dVlr_init\nF0.5\nsb."
    config = pickle.loads(b"\x80\x02" + old)
    assert type(config) is RewardConfig and config.lr_final is None
    optimizer = RewardModel(config, tiny_rwkv()).configure_optimizers()
    assert optimizer.param_groups[0]["lr"] == 0.5
