import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback

from rwkv_rlhf import train
from rwkv_rlhf.distributed.sharding import is_sharded
from rwkv_rlhf.generation.decoding.lockstep import Lockstep
from rwkv_rlhf.options.reward_sources import RewardOptions
from rwkv_rlhf.rewards.weighted import WeightedReward
from tests.helpers import assert_same_weights, metrics, tiny_reward_model, trained
from tests.ranks import on_ranks
from tests.rewards.test_sources import GROUPS
from tests.simulated_device import DEVICE, SimulatedDevice, is_on_device


def generating_model(module):
    return module.engine._engine.model


@pytest.mark.parametrize("adapter", [None, "lora"])
def test_cast_weights_stay_in_their_buffers_and_follow_the_policy(grpo, adapter):
    addresses, casts = set(), []

    def look(trainer, module, *_):
        weights = dict(generating_model(module).named_parameters())
        addresses.add(tuple(weight.data_ptr() for weight in weights.values()))
        assert weights.keys() == dict(module.backbone.named_parameters()).keys()  # LoRA unmerged
        casts.append({name for name, weight in weights.items() if weight.dtype == torch.bfloat16})

    grpo |= {"trainer.precision": "bf16-mixed", "adapter.kind": adapter, "optim.lr": 0.03}
    grpo |= {"trainer.max_steps": 3, "grpo.max_kl": None}
    train("grpo", options=grpo, callbacks=[LambdaCallback(on_train_batch_end=look)])
    assert len(addresses) == 1 and "head.weight" in casts[0]
    assert ("emb.weight" in casts[0]) == bool(adapter)  # a frozen base is held in bf16 already
    assert max(metrics(grpo["output_dir"], "train/sampler_gap")) < 0.02
    assert metrics(grpo["output_dir"], "train/kl")[-1] > 0.2


def test_in_one_dtype_nothing_is_copied_and_generation_counts_as_work(grpo):
    module = trained("grpo", grpo | {"trainer.max_steps": 1})
    pairs = zip(generating_model(module).parameters(), module.backbone.parameters(), strict=True)
    assert all(ours.data_ptr() == theirs.data_ptr() for ours, theirs in pairs)
    with module.throughput.measure():
        module.throughput.count_generation(prefilled=3, decoded=2)
    blocks = sum(weight.numel() for weight in module.backbone.blocks.parameters())
    assert module.throughput.flops == 2 * (5 * blocks + 2 * 256 * 16)


def run_and_tell_how(options):
    module = trained("grpo", options)
    in_lockstep = isinstance(module.engine._engine._lockstep, Lockstep)
    return in_lockstep, any(map(is_sharded, generating_model(module).parameters()))


@pytest.mark.parametrize("strategy", ["json", "fsdp"])
@pytest.mark.parametrize("copies", [None, False])
def test_sharded_weights_are_gathered_once_or_else_in_step(
    grpo, two_ranks, baseline, strategy, copies
):
    grpo |= {"trainer.max_steps": 2}
    options = (
        grpo | two_ranks(strategy) | {"generation.copy_weights": copies, "generation.slots": 3}
    )
    assert on_ranks(run_and_tell_how, options) == [(copies is False,) * 2] * 2
    assert_same_weights(grpo["output_dir"], baseline("grpo", grpo), atol=1e-5)


def test_an_offloaded_reward_model_is_on_the_device_only_while_it_scores(tmp_path):
    tiny_reward_model().save_pretrained(tmp_path / "rm")
    found = {}
    for offload in (False, True):
        options = RewardOptions(model=[f"{tmp_path}/rm"], normalize=False, offload=offload)
        reward = WeightedReward(options, [])
        (model,), places = reward.sources[0].models, []
        model.rwkv.emb.register_forward_hook(
            lambda *call, seen=places: seen.append(is_on_device(call[2]))
        )
        with SimulatedDevice():
            reward.to(DEVICE, torch.float32)
            found[offload] = reward(GROUPS).tolist()
        assert places and all(places)
        assert {is_on_device(weight) for weight in model.parameters()} == {not offload}
    assert found[True] == found[False]
