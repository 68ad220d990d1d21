"""A frozen base is held once and in few bits, and no later stage erases an earlier one."""

import shutil
from unittest import mock

import bitsandbytes.functional as bnb
import pytest
import torch
from safetensors.torch import load_file

from rwkv_rlhf import RWKV, Policy, RewardModel, UserError
from rwkv_rlhf.kernels import nf4
from rwkv_rlhf.models import load_backbone_mmap
from rwkv_rlhf.models.frozen import place_frozen
from rwkv_rlhf.rl import policy_gradient
from rwkv_rlhf.rl.collector import RolloutCollector
from rwkv_rlhf.storage.weights import LazyWeights, getters, write_weights
from tests.allocations import AllocationCounter
from tests.helpers import (
    assert_same_weights,
    final_weights,
    flags,
    metrics,
    run,
    saved,
    summary,
    tiny_rwkv,
    tiny_transformer,
    trained,
)
from tests.ranks import on_ranks

LORA = {"adapter.kind": "lora", "adapter.rank": 2, "trainer.max_steps": 2}
NF4 = LORA | {"model.quantization": "nf4"}
CPU, TOKENS = torch.device("cpu"), torch.arange(40)[None]
KEY = "blocks.1.ffn.key.weight"


def rounded_to_nf4(matrix):
    return bnb.dequantize_4bit(*bnb.quantize_4bit(matrix, blocksize=64, quant_type="nf4"))


def lora_update(final, layer="blocks.1.ffn.key"):
    stored = load_file(final / "adapter/adapter_model.safetensors")
    a, b = (stored[f"base_model.model.{layer}.lora_{part}.weight"] for part in "AB")
    return b @ a * 32 / 2


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_product_with_a_matrix_in_nf4_saves_no_dense_copy(compiled):
    matrix, x = torch.randn(48, 128), torch.randn(5, 128, requires_grad=True)
    codes, scales = nf4.quantize(matrix)
    assert codes.nbytes + scales.nbytes == matrix.numel() * 4.5 / 8

    def product(x):
        return nf4.matmul(x, codes, scales, [48, 128], True).sin()

    kept = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: kept.append(x.numel()) or x, lambda x: x
    ):
        found = (torch.compile(product, backend="aot_eager") if compiled else product)(x)
    expected = (x @ rounded_to_nf4(matrix).T).sin()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)))
    assert 0 < max(kept) < matrix.numel()


@pytest.mark.parametrize("changes", [LORA, NF4])
def test_the_trainer_the_sampler_and_the_reference_share_one_copy(grpo, changes):
    module = trained("grpo", grpo | changes | {"trainer.precision": "bf16-mixed"})
    sampler = module.engine._engine.model
    assert module.reference is None and metrics(grpo["output_dir"], "val/kl")[0] == 0
    for name, weight in module.model.named_parameters():
        if weight.requires_grad:
            assert weight.dtype == torch.float32
        else:
            assert sampler.get_parameter(name).data_ptr() == weight.data_ptr(), name
            assert weight.dtype != torch.float32 or weight.numel() == 16, name
    held = module.model.get_parameter("blocks.1.ffn.key.base_layer.weight")
    assert held.nbytes == 16 * 64 * (0.5 if changes is NF4 else 2)
    state = module.weight_updater.optimizer.state.values()
    assert {each["exp_avg"].dtype for each in state} == {torch.float32}


@pytest.mark.parametrize("changes", [LORA | {"trainer.precision": "bf16-mixed"}, NF4])
def test_final_is_the_base_as_it_was_trained_on_plus_the_adapter(sft, tmp_path, changes):
    run("sft", sft | changes)
    base, final = torch.load(sft["model.base"]), sft["output_dir"] / "final"
    expected = rounded_to_nf4(base[KEY]) if changes is NF4 else base[KEY]
    found = final_weights(sft["output_dir"])
    torch.testing.assert_close(found[KEY], expected + lora_update(final), atol=1e-6, rtol=0)
    assert torch.equal(found["head.weight"], base["head.weight"])

    again = sft | {"model.base": final, "trainer.max_steps": 0, "output_dir": tmp_path / "again"}
    run("sft", again | {"trainer.precision": changes.get("trainer.precision")})
    losses = (summary(x["output_dir"])["val/loss"] for x in (sft, again))
    assert next(losses) == pytest.approx(next(losses), abs=1e-5 if changes is NF4 else 0.01)


def test_a_transformer_and_a_reward_model_train_on_a_base_in_nf4(rm, tmp_path):
    tiny_transformer(tmp_path / "hf")
    module = trained("rm", rm | NF4 | {"model.base": tmp_path / "hf"})
    assert any(weight.dtype == torch.uint8 for weight in module.model.parameters())
    expected = module.model.score("q", ["a", "bb"])
    for folder in ("final", "checkpoints/step-000002"):
        found = RewardModel.from_pretrained(rm["output_dir"] / folder).score("q", ["a", "bb"])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.fixture
def first_stage(sft, tmp_path):
    """A LoRA result whose update is smaller than the rounding error of its bf16 base."""
    saved(tiny_rwkv().bfloat16(), sft["model.base"])
    run("sft", sft | LORA | {"optim.lr": 1e-5, "output_dir": tmp_path / "first"})
    return tmp_path / "first/final"


def update_in(layer):
    """The part of a layer's product that its base does not explain."""
    return layer.up.float() @ layer.down.float()


@pytest.mark.parametrize("quantization", [None, "nf4"])
def test_in_fewer_bits_an_adapter_stays_beside_its_base(first_stage, sft, quantization):
    base, update = torch.load(sft["model.base"])[KEY], lora_update(first_stage)
    merged = load_file(first_stage / "model.safetensors")[KEY]
    assert (merged.bfloat16() == base).float().mean() > 0.8  # rounding would erase it
    sft["model.base"].unlink()  # and the base is not needed
    model = place_frozen(load_backbone_mmap(first_stage), CPU, torch.bfloat16, quantization)
    layer = model.blocks[1].ffn.key
    assert (update_in(layer) - update).norm() < 0.01 * update.norm()
    if quantization:
        held = nf4.dequantize(layer.weight, layer.scales, layer.shape)
        torch.testing.assert_close(held, rounded_to_nf4(base.float()), atol=1e-6, rtol=0)
    else:
        assert torch.equal(layer.weight, base)
    x = torch.randn(3, 16).bfloat16()
    layer.up.data *= 1e4
    expected = x.float() @ ((held if quantization else base.float()) + 1e4 * update).T
    assert (layer(x) - expected).norm() < 0.02 * expected.norm()


def test_a_chain_of_stages_keeps_every_adapter(first_stage, sft, tmp_path):
    base = torch.load(sft["model.base"])[KEY].float()
    second = tmp_path / "second/final"
    run("sft", sft | NF4 | {"model.base": first_stage, "output_dir": second.parent})
    third = LORA | {"model.base": second, "trainer.precision": "bf16-mixed"}
    module = trained("sft", sft | third)
    earlier = lora_update(first_stage) + lora_update(second)
    held = module.model.blocks[1].ffn.key.base_layer
    assert (update_in(held) - earlier).norm() < 0.01 * earlier.norm()
    expected = rounded_to_nf4(base) + earlier + lora_update(sft["output_dir"] / "final")
    for folder in ("final", "checkpoints/step-000002"):
        found = RWKV.from_pretrained(sft["output_dir"] / folder).state_dict()[KEY]
        torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


def test_a_model_trained_in_nf4_is_served_in_nf4(sft):
    run("sft", sft | NF4)
    final = sft["output_dir"] / "final"
    small = Policy.from_pretrained(final, dtype="bfloat16")
    assert small._engine.model.blocks[1].ffn.key.weight.dtype == torch.uint8
    found, expected = small._engine.model(TOKENS), RWKV.from_pretrained(final)(TOKENS)
    assert (found - expected).norm() < 0.05 * expected.norm()
    assert len(small.generate(["a"], max_new_tokens=3, seed=0)[0][0].token_ids) == 3


def test_without_its_adapter_a_model_opens_and_says_what_rounding_loses(first_stage, capsys):
    shutil.rmtree(first_stage / "adapter")
    Policy.from_pretrained(first_stage)
    assert "Warning" not in capsys.readouterr().err
    Policy.from_pretrained(first_stage, dtype="bfloat16")
    assert "can lose most of what it learned" in " ".join(capsys.readouterr().err.split())


def test_a_reward_model_is_held_in_nf4(rm, grpo, tmp_path):
    run("rm", rm | LORA | {"output_dir": tmp_path / "rm"})
    options = {"reward.model": tmp_path / "rm/final", "reward.quantization": "nf4"}
    module = trained("grpo", grpo | options | {"trainer.max_steps": 1})
    (model,) = module.reward.sources[0].models
    layer = model.rwkv.blocks[1].ffn.key
    assert layer.weight.dtype == torch.uint8 and model.pred_reward.weight.dtype == torch.float32
    torch.testing.assert_close(update_in(layer), lora_update(tmp_path / "rm/final"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.quantization": "nf4"}, "needs an adapter"),
        (NF4 | {"trainer.strategy": "fsdp"}, "cannot be sharded"),
        (NF4 | {"trainer.strategy": "deepspeed_stage_3"}, "cannot be sharded"),
        ({"optim.name": "adamw_8bit", "trainer.strategy": "fsdp"}, "cannot be sharded"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weights_are_read(sft, error_of, changes, message):
    sft["model.base"].write_text("not a model")
    assert message in error_of("sft", *flags(sft | changes))


@pytest.mark.parametrize("strategy", ["ddp", "deepspeed_stage_2"])
def test_two_ranks_in_nf4_equal_one_process(sft, two_ranks, equal_and_resumable, strategy):
    options = sft | NF4 | {"optim.name": "sgd", "optim.lr": 0.05}
    equal_and_resumable("sft", options, two_ranks(strategy) | {"data.max_tokens": 30}, atol=2e-5)


@pytest.mark.parametrize("strategy", ["fsdp", "json"])
def test_a_sharded_later_stage_keeps_the_earlier_one(first_stage, sft, two_ranks, strategy):
    options = LORA | {"model.base": first_stage, "trainer.precision": "bf16-mixed"}
    on_ranks(run, "sft", sft | options | two_ranks(strategy))
    expected = load_file(first_stage / "model.safetensors")[KEY]
    expected += lora_update(sft["output_dir"] / "final")
    torch.testing.assert_close(final_weights(sft["output_dir"])[KEY], expected, atol=1e-6, rtol=0)


def test_adamw_in_8_bits_follows_adamw_and_resumes_exactly(sft, tmp_path, baseline):
    saved(tiny_rwkv(width=64), sft["model.base"])
    options = sft | {"optim.lr": 1e-3, "trainer.max_steps": 4, "checkpoint.every": 2}
    module = trained("sft", options | {"optim.name": "adamw_8bit"})
    state = module.weight_updater.optimizer.state[module.model.get_parameter(KEY)]
    assert state["state1"].dtype == torch.uint8
    start, exact = torch.load(sft["model.base"])[KEY], final_weights(baseline("sft", options))[KEY]
    assert (final_weights(sft["output_dir"])[KEY] - exact).norm() < 0.1 * (exact - start).norm()
    resume = {"resume": sft["output_dir"] / "checkpoints/step-000002", "output_dir": tmp_path / "r"}
    run("sft", options | resume)
    assert_same_weights(tmp_path / "r", sft["output_dir"])


@pytest.mark.parametrize("kind", ["lora", "state"])
def test_an_adapters_checkpoint_holds_no_base_and_still_loads_as_a_model(sft, tmp_path, kind):
    saved(tiny_rwkv(width=128, head_size=8), sft["model.base"])
    run("sft", sft | LORA | {"adapter.kind": kind})
    checkpoint = sft["output_dir"] / "checkpoints/step-000002"
    size = sum(file.stat().st_size for file in checkpoint.rglob("*") if file.is_file())
    assert size < 0.2 * sft["model.base"].stat().st_size
    expected = RWKV.from_pretrained(sft["output_dir"] / "final")(TOKENS)
    assert torch.equal(RWKV.from_pretrained(checkpoint)(TOKENS), expected)

    (moved := tmp_path / "moved").mkdir()
    for path in (sft["model.base"], sft["output_dir"]):
        path.rename(moved / path.name)
    checkpoint = moved / "run/checkpoints/step-000002"
    assert torch.equal(RWKV.from_pretrained(checkpoint)(TOKENS), expected)
    saved(tiny_rwkv(width=128, head_size=8), moved / "base.pth")
    with pytest.raises(UserError, match="holds only an adapter, and needs its base"):
        RWKV.from_pretrained(checkpoint)


def test_a_resume_on_another_base_is_refused(sft, error_of):
    run("sft", sft | NF4)
    resume = sft | NF4 | {"resume": "auto", "trainer.max_steps": 3}
    assert "the adapter: was" in error_of("sft", *flags(resume | {"model.quantization": None}))
    going_on = {
        "adapter.path": sft["output_dir"] / "final",
        "output_dir": sft["output_dir"].with_name("on"),
    }
    assert "--model.quantization nf4" in error_of("sft", *flags(sft | going_on))
    saved(tiny_rwkv(), sft["model.base"])
    assert "the starting weights" in error_of("sft", *flags(resume))


@pytest.mark.slow
def test_a_run_in_nf4_never_holds_the_whole_model_in_fp32(sft):
    model = tiny_rwkv(layers=12, width=128, head_size=8)
    in_fp32 = sum(weight.nbytes for weight in model.parameters())
    model.bfloat16().save_pretrained(base := sft["model.base"].with_name("wide"))
    options = {"model.base": base, "trainer.precision": "bf16-mixed", "data.max_tokens": 16}
    options |= {
        "trainer.max_steps": 1,
        "data.batch_size": 1,
        "model.activation_checkpointing": True,
    }
    with (
        mock.patch("rwkv_rlhf.training.throughput.matmul_rate", lambda *_: 1.0),
        AllocationCounter() as counter,
    ):
        run("sft", sft | NF4 | options)
        RWKV.load_mmap(sft["output_dir"] / "checkpoints/step-000001")
    assert counter.peak < 0.7 * in_fp32


def test_lazy_weights_are_written_as_safetensors_reads_them(tmp_path):
    weights = {"é" * 90: torch.randn(3, 1, 5).bfloat16(), "scalar": torch.tensor(2.0)}
    write_weights(tmp_path / "x.safetensors", LazyWeights(getters(weights)))
    found = load_file(tmp_path / "x.safetensors")
    assert {x: y.tolist() for x, y in found.items()} == {x: y.tolist() for x, y in weights.items()}


@pytest.mark.parametrize(
    ("max_kl", "limit", "is_kept"), [(100, 2**29, True), (None, 2**29, False), (100, 1000, False)]
)
def test_rl_copies_only_small_weights_and_only_for_its_kl_limit(
    grpo, monkeypatch, max_kl, limit, is_kept
):
    monkeypatch.setattr(policy_gradient, "MAX_LAST_GOOD_BYTES", limit)
    module = trained("grpo", grpo | {"grpo.max_kl": max_kl, "trainer.max_steps": 1})
    assert (module.last_good_weights() is not None) == is_kept


def test_one_update_needs_no_pass_for_the_old_log_probabilities(grpo, tmp_path):
    options = grpo | {"grpo.epochs": 1, "grpo.minibatches": 1, "trainer.max_steps": 3}
    collect, calls = RolloutCollector.collect, []

    def counted(collector, groups, runs_policy=True):
        calls.append(runs_policy)
        return collect(collector, groups, runs_policy)

    with mock.patch.object(RolloutCollector, "collect", counted):
        run("grpo", options)
    assert calls.count(False) == 3
    separate = property(lambda _: False, lambda *_: None)
    with mock.patch.object(
        policy_gradient.PolicyGradientModule, "has_one_pass", separate, create=True
    ):
        run("grpo", options | {"output_dir": tmp_path / "separate"})
    assert_same_weights(options["output_dir"], tmp_path / "separate", atol=1e-5)
    for name in ("train/kl", "train/entropy", "train/sampler_gap"):
        expected = metrics(tmp_path / "separate", name)
        assert metrics(options["output_dir"], name) == pytest.approx(expected, abs=1e-4)
