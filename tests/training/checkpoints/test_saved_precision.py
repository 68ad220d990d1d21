"""What was learned is what is saved."""

import re
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import transformers

from rwkv_rlhf import RWKV, train
from rwkv_rlhf.cli import main
from rwkv_rlhf.errors import TrainingError
from rwkv_rlhf.models.adapters import Lora
from rwkv_rlhf.models.probe import computing_in_fp32, probe_logits
from rwkv_rlhf.training import module
from rwkv_rlhf.training.checkpoints import callback
from tests.helpers import (
    VERSIONS,
    final_weights,
    flags,
    run,
    saved,
    tiny_rwkv,
    tiny_transformer,
    trained,
)
from tests.ranks import on_ranks

TOKENS = torch.arange(40)[None] * 5


@pytest.fixture
def small_steps(sft, tmp_path):
    base = saved(tiny_rwkv().bfloat16(), tmp_path / "bf16.pth")
    rate = {"optim.lr": 1e-5, "optim.eps": 1e-8, "optim.schedule": "constant"}
    return (
        sft | rate | {"model.base": base, "trainer.max_steps": 10, "trainer.precision": "bf16-true"}
    )


def test_lora_on_a_bf16_base_keeps_all_of_its_change(small_steps):
    live = trained("sft", small_steps | {"adapter.kind": "lora"}).model.float()
    base, final = map(
        RWKV.from_pretrained, (small_steps["model.base"], small_steps["output_dir"] / "final")
    )
    change = (live(TOKENS) - base(TOKENS)).norm()
    assert (final(TOKENS) - live(TOKENS)).norm() < 0.01 * change


def test_a_constant_of_the_model_is_not_rounded_with_its_file(sft, tmp_path):
    """Gemma scales its embeddings by the root of its width."""
    tiny_transformer(tmp_path / "gemma", "gemma", hidden_size=72).bfloat16().save_pretrained(
        tmp_path / "gemma"
    )
    live = trained("sft", sft | {"model.base": tmp_path / "gemma", "optim.lr": 1e-5}).model
    theirs = transformers.AutoModelForCausalLM.from_pretrained(sft["output_dir"] / "final")
    torch.testing.assert_close(theirs(TOKENS).logits, live(TOKENS), atol=1e-4, rtol=0)


def test_the_read_back_check_sees_a_merge_that_rounds(small_steps, monkeypatch, error_of):
    merge = Lora.merge_weights

    def rounding(*arguments):
        return {name: tensor.bfloat16() for name, tensor in merge(*arguments).items()}

    monkeypatch.setattr(Lora, "merge_weights", rounding)
    message = error_of("sft", *flags(small_steps | {"adapter.kind": "lora"}), code=1)
    assert "training changed them by" in message
    assert not (small_steps["output_dir"] / "final").exists()


@pytest.mark.parametrize(("rate", "low", "high"), [(1e-5, 0, 50), (1e-2, 90, 100)])
def test_an_export_says_how_much_of_the_change_survives(
    small_steps, tmp_path, capsys, rate, low, high
):
    run("sft", small_steps | {"adapter.kind": "lora", "optim.lr": rate})
    final = small_steps["output_dir"] / "final"
    capsys.readouterr()
    main(["export", f"--model={final}", f"--to={tmp_path}/out.pth", "--dtype=bfloat16"])
    said = capsys.readouterr().err
    percent = int(re.search(r"(\d+)% of training's change", said)[1])
    assert low <= percent <= high and ("Warning" in said) == (high == 50)

    sources = (small_steps["model.base"], final, tmp_path / "out.pth")
    base, exact, rounded = (RWKV.from_pretrained(source)(TOKENS) for source in sources)
    elsewhere = max(1 - ((rounded - exact).norm() / (exact - base).norm()).item(), 0)
    assert percent / 100 == pytest.approx(elsewhere, abs=0.2)


def test_the_warning_counts_the_weights_whose_updates_round_away(small_steps, capsys):
    small_steps |= {
        "trainer.max_steps": 1,
        "optim.warmup": 0,
        "optim.layerwise_lr": False,
        "optim.lr": 1e-4,
    }
    run("sft", small_steps)
    percent = int(
        re.search(r"updates to (\d+)% of them will round away", capsys.readouterr().err)[1]
    )
    weights = torch.cat(
        [tensor.flatten() for tensor in torch.load(small_steps["model.base"]).values()]
    )
    unmoved = (weights.float() + 1e-4).bfloat16() == weights
    assert percent / 100 == pytest.approx(unmoved.float().mean().item(), abs=0.1)
    for change in ({"optim.lr": 0.01}, {"trainer.precision": "bf16-mixed"}):
        run("sft", small_steps | change | {"overwrite": True})
        assert "round away" not in capsys.readouterr().err


@pytest.mark.parametrize("strategy", ["deepspeed_stage_2", "deepspeed_stage_3_offload", "json"])
def test_deepspeed_saves_its_master_weights(small_steps, two_ranks, strategy):
    on_ranks(run, "sft", small_steps | two_ranks(strategy) | {"trainer.max_steps": 3})
    name = "blocks.0.ffn.key.weight"
    moved = (
        final_weights(small_steps["output_dir"])[name] - torch.load(small_steps["model.base"])[name]
    )
    assert (moved != 0).float().mean() > 0.9 and moved.abs().max() < 4e-5


@pytest.mark.parametrize("version", VERSIONS)
def test_computing_in_fp32_equals_converting_the_model_and_leaves_it_as_it_was(version):
    model = tiny_rwkv(version).bfloat16()
    with computing_in_fp32(model):
        found = probe_logits(model)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert torch.equal(found, probe_logits(model.float()))


@pytest.mark.parametrize(("precision", "passes"), [("bf16-mixed", True), ("32-true", False)])
def test_only_fp32_outputs_from_the_device_are_compared(sft, monkeypatch, precision, passes):
    """A real model's outputs in bf16 can be as far off as these."""
    probe = callback.probe_live_model

    def noisy(*arguments):
        live = probe(*arguments)
        return live._replace(outputs=1.5 * live.outputs + 0.5)

    monkeypatch.setattr(callback, "probe_live_model", noisy)
    with nullcontext() if passes else pytest.raises(SystemExit):
        run("sft", sft | {"trainer.precision": precision, "trainer.max_steps": 1})
    assert (sft["output_dir"] / "final").exists() == passes


def run_with_swapped_shards(options):
    gather, name = module.full_state_dict, "blocks.1.ffn.key.weight"

    def swapping(*arguments, **keywords):
        weights = gather(*arguments, **keywords)
        return {key: x.roll(len(x) // 2, 0) if key == name else x for key, x in weights.items()}

    refused = pytest.raises(TrainingError, match=f"its {name} is not the one")
    with mock.patch.object(module, "full_state_dict", swapping), refused:
        train("sft", options=options)


@pytest.mark.parametrize("strategy", ["ddp", "json", "fsdp"])
def test_the_read_back_check_sees_weights_gathered_wrongly_in_bf16(sft, two_ranks, strategy):
    sft |= two_ranks(strategy) | {"trainer.precision": "bf16-mixed", "trainer.max_steps": 1}
    on_ranks(run_with_swapped_shards, sft)
    assert not (sft["output_dir"] / "final").exists()
