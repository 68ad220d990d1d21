"""The estimate against counted allocations, and the micro-batches that are sized from it."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from torch import nn
from torch.utils._pytree import tree_leaves

from rwkv_rlhf.cli import main
from rwkv_rlhf.generation import Engine, Request
from rwkv_rlhf.methods.launch import parse_run_options
from rwkv_rlhf.models import heads
from rwkv_rlhf.options.run import TrainerOptions
from rwkv_rlhf.rl.rollout_engine import generation_bytes
from rwkv_rlhf.training.module import TrainingModule
from rwkv_rlhf.training.setup import memory
from rwkv_rlhf.training.setup.placement import place_models
from rwkv_rlhf.training.setup.trainer import build_trainer
from tests.allocations import AllocationCounter
from tests.helpers import (
    all_pairs,
    assert_same_weights,
    flags,
    run,
    saved,
    tiny_rwkv,
    tiny_transformer,
    trained,
    write_rows,
)
from tests.ranks import on_ranks

MODELS = [(version, adapter) for version in (0, 4, 5, 6, 7) for adapter in (None, "lora", "state")]
CASES = [
    (version, adapter, precision, checkpointing)
    for version, adapter in MODELS
    for precision in ("32-true", "bf16-mixed", "bf16-true")
    for checkpointing in (False, True)
    if adapter != "state" or version > 4
]


def counted_and_estimated(command, options):
    """Bytes at the peak of the second step, which has the optimizer's state and old gradients."""
    counter, found = AllocationCounter(), {}
    update = TrainingModule.update_weights

    def before_placing(module, setup):
        found["estimate"], found["before"] = module.budget.estimate, counter.live
        place_models(module, setup)

    def measured(module, *arguments):
        def count_tokens(_, inputs):
            found["tokens"] = max(found.get("tokens", 0), inputs[0].numel())

        counter.peak = 0
        with module.backbone.emb.register_forward_pre_hook(count_tokens):
            update(module, *arguments)
        found["peak"] = counter.peak

    with (
        mock.patch("rwkv_rlhf.training.fit.place_models", before_placing),
        mock.patch.object(TrainingModule, "update_weights", measured),
        mock.patch.object(heads, "_CPU_LOGITS", 2**15),  # as many chunks as at a real size
        counter,
    ):
        run(command, options | {"trainer.max_steps": 2, "trainer.accumulate_grad_batches": 2})
    return found["peak"] - found["before"], found["estimate"], found["tokens"]


def long_rows(folder, *columns):
    rng = np.random.default_rng(0)
    rows = [
        {column: "".join(rng.choice(list("abcdef"), 60)) for column in columns} for _ in range(16)
    ]
    return {"data.train": write_rows(folder / "long.jsonl", rows), "data.val_fraction": 0}


@pytest.mark.parametrize(
    ("version", "adapter", "precision", "checkpointing"),
    [
        pytest.param(
            *case, marks=[] if case == (7, None, "bf16-mixed", False) else pytest.mark.slow
        )
        for case in dict.fromkeys([(7, None, "bf16-mixed", False), *all_pairs(CASES)])
    ],
)
def test_the_estimate_is_within_15_percent_of_counted_allocations(
    common, tmp_path, version, adapter, precision, checkpointing
):
    if version:
        base = saved(tiny_rwkv(version, layers=4, width=128, head_size=64), tmp_path / "wide.pth")
    else:
        sizes = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32}
        tiny_transformer(base := tmp_path / "hf", num_hidden_layers=4, **sizes)
    options = common | long_rows(tmp_path, "prompt", "completion")
    options |= {"model.base": base, "adapter.kind": adapter, "adapter.rank": 2}
    options |= {"trainer.precision": precision, "model.activation_checkpointing": checkpointing}
    options |= {"data.max_tokens": 0}  # or the two micro-batches would be merged into one
    counted, estimate, tokens = counted_and_estimated("sft", options | {"optim.lr": 1e-4})
    assert estimate.total(tokens) == pytest.approx(counted, rel=0.15)
    assert estimate.microbatch(tokens) == pytest.approx(counted - estimate.model_state, rel=0.15)


@pytest.mark.parametrize(
    ("command", "changes"),
    [
        ("sft", {"adapter.kind": "lora", "model.quantization": "nf4"}),
        pytest.param("rm", {"model.activation_checkpointing": True}, marks=pytest.mark.slow),
        pytest.param("sft", {"optim.name": "adamw_8bit"}, marks=pytest.mark.slow),
        pytest.param("grpo", {"adapter.kind": "lora"}, marks=pytest.mark.slow),
        pytest.param("grpo", {}, marks=pytest.mark.slow),
    ],
)
def test_plan_is_within_15_percent_of_counted_allocations_in_chunks(
    common, tmp_path, capsys, command, changes
):
    base = saved(tiny_rwkv(layers=4, width=128, head_size=64), tmp_path / "wide.pth")
    columns = {"sft": ["completion"], "rm": ["chosen", "rejected"], "grpo": []}[command]
    options = common | long_rows(tmp_path, "prompt", *columns) | changes | {"optim.lr": 1e-4}
    options |= {"model.base": base, "trainer.precision": "bf16-mixed", "data.max_tokens": 100}
    options |= {"data.batch_size": 1, "trainer.accumulate_grad_batches": 2}
    if command == "grpo":
        options |= {"reward.function": "length_budget", "reward.length_budget": 9}
        options |= {"sampling.max_new_tokens": 80, "grpo.samples": 2}
    with mock.patch.object(heads, "_CPU_LOGITS", 2**15):
        main(["plan", command, *flags(options), "--json"])
    planned = json.loads(capsys.readouterr().out)["total_gib"] * 2**30
    counted, _, tokens = counted_and_estimated(command, options)
    assert tokens == 100 and planned == pytest.approx(counted, rel=0.15)


@pytest.mark.parametrize("checkpointing", [True, False])
def test_the_estimate_holds_the_states_of_many_short_records(
    common, tmp_path, capsys, checkpointing
):
    """At this head size, a state is as large as the activations that 32 tokens keep."""
    base = saved(tiny_rwkv(layers=8, width=128, head_size=128), tmp_path / "wide.pth")
    rows = [
        {"prompt": f"{n} " * 6, "chosen": "yes" * 4, "rejected": "no" * 6} for n in range(10, 74)
    ]
    options = common | {"data.train": write_rows(tmp_path / "short.jsonl", rows)}
    options |= {"model.base": base, "model.activation_checkpointing": checkpointing}
    options |= {"data.batch_size": 16, "data.val_fraction": 0}
    counted, estimate, tokens = counted_and_estimated("rm", options)
    assert "a pass of 1,472 tokens" in capsys.readouterr().err  # two micro-batches are merged
    assert 1 <= estimate.microbatch(tokens) / (counted - estimate.model_state) < 2


def test_the_counter_counts():
    with AllocationCounter() as counter:
        x = torch.zeros(100)
        (x.view(10, 10).add_(1) * 2).sum()
    assert (counter.live, counter.peak) == (400, 804)


def test_the_estimate_of_the_weights_follows_the_zero_paper():
    """Its Figure 1: 7.5 billion parameters on 64 devices, here with an fp32 gradient more."""
    layouts = [
        memory.MemoryLayout(64, stage, bytes_per_weight=2, master_weights=True)
        for stage in (1, 2, 3)
    ]
    found = [
        sum(memory.model_state_bytes(int(7.5e9), 0, 0, layout).values()) / 1e9 - 4 * 7.5 / 64
        for layout in layouts
    ]
    assert found == pytest.approx([31.4, 16.6, 1.9], abs=0.05)


def run_with_free_bytes(command, options, by_rank):
    """Returns the run's limit, and the estimate for a micro-batch of that size."""

    def free_bytes(*_):
        return by_rank[torch.distributed.get_rank() if len(by_rank) > 1 else 0]

    with mock.patch("rwkv_rlhf.training.fit.free_device_bytes", free_bytes):
        module = trained(command, options)
    return module.context.batch_plan.max_tokens, module.budget.estimate


def stored_limit(options):
    return yaml.safe_load((options["output_dir"] / "config.yaml").read_text())["data"]["max_tokens"]


def test_microbatches_fit_the_free_memory_and_a_resume_keeps_their_size(rm, baseline):
    rm |= {"optim.name": "sgd", "data.batch_size": 8, "trainer.max_steps": 2}
    rm["model.activation_checkpointing"] = False
    limit, estimate = run_with_free_bytes("rm", rm, [3.5e6])
    assert limit == 256 == stored_limit(rm)
    assert estimate.total(limit) <= 0.85 * 3.5e6 < estimate.total(limit + 256)
    assert_same_weights(rm["output_dir"], baseline("rm", rm), atol=1e-5)
    again = {"resume": "auto", "trainer.max_steps": 3, "data.max_tokens": None}
    assert run_with_free_bytes("rm", rm | again, [1e9])[0] == limit


@pytest.mark.slow
def test_ranks_agree_on_the_smallest_memory(rm, two_ranks):
    options = rm | two_ranks("deepspeed_stage_2") | {"trainer.max_steps": 1}
    options["model.activation_checkpointing"] = False
    results = on_ranks(run_with_free_bytes, "rm", options, [1e9, 3.5e6])
    assert [limit for limit, _ in results] == [256, 256] and stored_limit(rm) == 256


@pytest.mark.parametrize(
    "changes", [{"optim.name": "adalomo"}, {"rm.length_penalty": 0.1}, {"data.max_tokens": 0}]
)
def test_no_limit_is_set_where_it_would_change_the_result_or_is_unwanted(rm, changes):
    assert not run_with_free_bytes("rm", rm | changes | {"trainer.max_steps": 1}, [3.5e6])[0]


@pytest.mark.parametrize(("free", "is_on"), [(1e9, False), (1e7, True)])
def test_activation_checkpointing_is_turned_on_if_a_useful_pass_needs_it(rm, free, is_on):
    limit, estimate = run_with_free_bytes("rm", rm | {"trainer.max_steps": 1}, [free])
    stored = yaml.safe_load((rm["output_dir"] / "config.yaml").read_text())
    assert stored["model"]["activation_checkpointing"] == is_on and estimate.total(limit) < free


def test_too_little_memory_is_a_warning_that_names_plan(rm, capsys):
    assert run_with_free_bytes("rm", rm | {"trainer.max_steps": 1}, [1000])[0] == 256
    assert "`rwkv-rlhf plan rm`" in " ".join(capsys.readouterr().err.split())


def test_small_micro_batches_are_merged_where_the_gradient_stays(rm, tmp_path):
    def passes(name, changes):
        update, counts = TrainingModule.update_weights, []

        def counted(module, closures, *rest):
            counts.append(len(closures))
            update(module, closures, *rest)

        with mock.patch.object(TrainingModule, "update_weights", counted):
            run("rm", rm | changes | {"output_dir": tmp_path / name})
        return counts

    rm |= {"data.batch_size": 2, "trainer.accumulate_grad_batches": 4, "trainer.max_steps": 2}
    (tmp_path / "loss.py").write_text("def loss(chosen_rewards): return -chosen_rewards")
    assert passes("merged", {}) == [1, 1]
    assert passes("bounded", {"data.max_tokens": 700}) == [2, 2]
    assert passes("apart", {"data.max_tokens": 0}) == [4, 4]
    assert passes("correlated", {"rm.length_penalty": 0.1}) == [4, 4]
    assert passes("custom", {"loss": f"{tmp_path}/loss.py:loss"}) == [4, 4]
    assert_same_weights(tmp_path / "merged", tmp_path / "apart", atol=1e-5)


def test_the_estimate_holds_the_states_of_prefill():
    """Eight prompts make at most 15 segments, whose states are held twice."""
    options = parse_run_options("grpo", ["--data.batch_size=8", "--reward.function=math"])
    setup = build_trainer(TrainerOptions(precision="32-true"), False, None)
    model = tiny_rwkv(width=128, head_size=64)
    prompts = [[byte for bit in f"{n:03b}" for byte in bit.encode() * 20] for n in range(8)]
    prefiller = Engine(model).prefiller
    with torch.no_grad(), mock.patch.object(model, "split_state", wraps=model.split_state) as spy:
        prefiller.prefill([Request([0] * 20 + prompt, [[0]]) for prompt in prompts])
    (batched, rows), _ = spy.call_args
    held = sum(x.nbytes for x in tree_leaves(batched)) * (1 + len(rows) / 15)
    generation = generation_bytes(model, options, setup, None)
    assert generation.prefill == pytest.approx(held, rel=0.05)
    models = memory.RunModels(nn.ModuleList([model]), None, generation_bytes=generation)
    estimate = memory.estimate_memory(models, setup, "adamw", False, on_cpu=True)
    assert estimate.between_updates == generation.prefill
