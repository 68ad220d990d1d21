"""Runs whose records are cut into chunks, and the defaults for long text."""

from itertools import product

import pytest
import torch
import yaml

from rwkv_rlhf import RWKV, Policy
from rwkv_rlhf.data.tokenized import examples
from rwkv_rlhf.training.updaters import WeightUpdater
from tests.helpers import (
    VERSIONS,
    all_pairs,
    assert_same_weights,
    demo_rows,
    flags,
    keep_first_rows,
    run,
    saved,
    summary,
    tiny_rwkv,
    tiny_transformer,
    trained,
    write_rows,
)
from tests.ranks import on_ranks

SGD = {"optim.name": "sgd", "optim.lr": 0.05}
METHODS = ["rm", "sft", "dpo", "kto", "ppo", "grpo", "distill"]


@pytest.fixture
def options_of(request, tmp_path):
    def options(method):
        if method == "kto":
            rows = [row | {"label": at % 2 == 0} for at, row in enumerate(demo_rows("replies", 8))]
            own = {"data.train": write_rows(tmp_path / "thumbs.jsonl", rows), "data.val": None}
            return {x: y for x, y in (request.getfixturevalue("sft") | own).items() if y}
        if method == "distill":
            shared = request.getfixturevalue("ppo").items()
            teacher = {"distill.teacher": saved(tiny_rwkv(6), tmp_path / "teacher.pth")}
            return {x: y for x, y in shared if not x.startswith(("ppo.", "reward."))} | teacher
        return request.getfixturevalue("everything" if method == "ppo" else method)

    return options


def first_gradients(command, options):
    """Returns the gradients of a run's first update, and the most tokens in any forward pass."""
    found, sizes = {}, []
    hooks, hidden_states = WeightUpdater._call_before_optimizer_step_hooks, RWKV.hidden_states

    def keep(updater, *rest):
        for name, parameter in updater.trainable.items():
            found.setdefault(name, parameter.grad.clone())
        hooks(updater, *rest)

    def counted(model, batch, *rest):
        sizes.append(len(batch.tokens) * torch.is_grad_enabled())
        return hidden_states(model, batch, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WeightUpdater, "_call_before_optimizer_step_hooks", keep)
        patch.setattr(RWKV, "hidden_states", counted)
        run(command, options | {"trainer.max_steps": 1, "overwrite": True})
    return found, max(sizes)


def assert_equal_in_chunks(command, options):
    expected, whole = first_gradients(command, options | {"data.max_tokens": 0})
    metrics = summary(options["output_dir"])
    found, largest = first_gradients(command, options | {"data.max_tokens": 11})
    assert largest == 11 and whole > 40
    assert max(x.abs().max() for x in expected.values()) > 1e-3
    for name, gradient in expected.items():
        assert (found[name] - gradient).abs().max() <= 1e-5 * max(gradient.abs().max(), 1), name
    for name, value in summary(options["output_dir"]).items():
        # The correlation is taken within each micro-batch.
        if not any(x in name for x in ("time/", "seconds", "length_correlation")):
            assert value == pytest.approx(metrics[name], abs=1e-3), name


@pytest.mark.parametrize(
    ("method", "version"),
    [
        pytest.param(method, version, marks=[] if version == 7 else pytest.mark.slow)
        for method, version in product(METHODS, VERSIONS)
    ],
)
def test_each_methods_gradient_in_chunks_equals_that_of_one_pass(options_of, method, version):
    options = options_of(method) | SGD
    saved(tiny_rwkv(version), options["model.base"])
    assert_equal_in_chunks(method, options)


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("sft", {"adapter.kind": "state"}),
        ("dpo", {"adapter.kind": "lora", "model.activation_checkpointing": True}),
        ("rm", {"rm.length_penalty": 1.0}),
        ("ppo", {"ppo.critic": "head"}),
        (
            "grpo",
            {"grpo.importance_sampling_level": "sequence", "grpo.minibatches": 1, "grpo.epochs": 1},
        ),
    ],
)
def test_so_do_those_of_adapters_and_of_losses_over_whole_sequences(options_of, method, changes):
    assert_equal_in_chunks(method, options_of(method) | SGD | changes)


def test_so_does_that_of_a_custom_loss(rm, tmp_path):
    code = "def hinge(chosen_rewards, rejected_rewards):\n"
    code += "    return (2 - chosen_rewards + rejected_rewards).relu() ** 2\n"
    (tmp_path / "loss.py").write_text(code)
    assert_equal_in_chunks("rm", rm | SGD | {"loss": f"{tmp_path}/loss.py:hinge"})


def test_the_loss_scale_of_fp16_reaches_each_chunk_once(sft):
    options = sft | SGD | {"trainer.precision": "16-mixed"}
    expected, _ = first_gradients("sft", options | {"trainer.precision": "32-true"})
    found, _ = first_gradients("sft", options | {"data.max_tokens": 11})
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= 0.03 * gradient.norm() + 1e-4, name


STRATEGIES = ["ddp", "deepspeed_stage_1", "deepspeed_stage_2", "deepspeed_stage_2_offload"]
STRATEGIES += ["deepspeed_stage_3", "json", "fsdp"]
RUNS = [("rm", None), ("ppo", None), ("sft", "state"), ("grpo", "lora")]


@pytest.mark.parametrize(
    ("strategy", "method", "adapter"),
    [
        pytest.param(
            strategy, *run, marks=pytest.mark.quick if (strategy, run[0]) == ("json", "rm") else ()
        )
        for strategy, run in all_pairs(product(STRATEGIES, RUNS))
    ],
    indirect=["method"],
)
def test_two_ranks_with_unequal_records_equal_one_process(
    method, adapter, strategy, two_ranks, equal_and_resumable
):
    """One record is many chunks longer than the others, and the last step leaves a rank idle."""
    command, options = method
    keep_first_rows(options["data.val"], 3)
    lines = options["data.train"].read_text().splitlines()
    lines[1] = lines[1].replace('"prompt": "', '"prompt": "' + "very " * 25)
    assert "very very" in lines[1]
    options["data.train"].write_text("\n".join(lines))
    options |= SGD | {"adapter.kind": adapter, "trainer.gradient_clip_val": 0.7}
    if adapter == "state":  # whose gradient is small
        options["optim.lr"] = 20
    if command == "grpo":
        options["grpo.minibatches"] = 1
    in_chunks = two_ranks(strategy) | {"data.max_tokens": 40}
    equal_and_resumable(command, options, in_chunks, atol=2e-5)


@pytest.mark.parametrize("strategy", ["deepspeed_stage_2", "fsdp"])
def test_half_precision_in_chunks_resumes_exactly(rm, two_ranks, tmp_path, strategy):
    options = rm | two_ranks(strategy) | {"trainer.precision": "bf16-mixed", "data.max_tokens": 30}
    options |= {
        "trainer.max_steps": 2,
        "checkpoint.every": 1,
        "model.activation_checkpointing": True,
    }
    on_ranks(run, "rm", options)
    start = options["output_dir"] / "checkpoints/step-000001"
    on_ranks(run, "rm", options | {"resume": start, "output_dir": tmp_path / "resumed"})
    assert_same_weights(tmp_path / "resumed", options["output_dir"])


def test_what_cannot_be_cut_says_why(rm, tmp_path, error_of):
    tiny_transformer(tmp_path / "hf")
    small = rm | {"data.max_tokens": 20}
    assert "no fixed-size state" in error_of("rm", *flags(small | {"model.base": tmp_path / "hf"}))
    assert "keeps no gradient" in error_of("rm", *flags(small | {"optim.name": "lomo"}))


def stored(options):
    return yaml.safe_load((options["output_dir"] / "config.yaml").read_text())


def test_rwkv_truncates_nothing_by_default_but_refuses_the_absurd(
    common, tmp_path, monkeypatch, error_of
):
    rows = [{"prompt": "q", "completion": "x" * 9000}]
    options = common | {"data.train": write_rows(tmp_path / "long.jsonl", rows)}
    module = trained("sft", options)
    assert module.context.data.train[0].response_lengths[0] > 9000
    assert [stored(options)["data"][x] for x in ("max_length", "max_tokens")] == [None, 8192]
    monkeypatch.setattr(examples, "MAX_UNTRUNCATED_TOKENS", 5000)
    options |= {"overwrite": True, "data.cache_dir": tmp_path / "other"}
    assert "the limit is 5,000" in error_of("sft", *flags(options))


@pytest.mark.parametrize("kind", ["transformer", "lomo", "embed"])
def test_what_cannot_be_cut_keeps_a_default_length(rm, tmp_path, kind):
    tiny_transformer(tmp_path / "hf")
    changes = {"model.base": tmp_path / "hf"} if kind == "transformer" else {}
    changes |= {"lomo": {"optim.name": "lomo"}, "embed": {"rm.padding": "embed"}}.get(kind, {})
    run("rm", rm | changes | {"trainer.max_steps": 0})
    assert stored(rm)["data"]["max_length"] == 1024


def test_thinking_gets_room_and_a_kl_limit_to_match(grpo, tmp_path):
    options = {x: y for x, y in grpo.items() if x != "sampling.max_new_tokens"}
    options |= {"trainer.max_steps": 0, "data.template": "chat", "overwrite": True}

    def limits(changes):
        run("grpo", options | changes)
        return stored(options)["sampling"]["max_new_tokens"], stored(options)["grpo"]["max_kl"]

    assert limits({}) == (256, 100)
    assert limits({"sampling.thinking": True, "grpo.max_kl": 7}) == (4096, 7)
    assert limits({"sampling.thinking": True, "sampling.max_new_tokens": 512}) == (512, 200)
    thinker = options["output_dir"].rename(tmp_path / "thinker") / "final"
    assert limits({"model.base": thinker}) == (4096, 1600)  # the model remembers that it thinks

    policy = Policy.from_pretrained(thinker)
    lengths = [len(x.token_ids) for x in policy.generate(["Why?"], 16, seed=0, temperature=9.0)[0]]
    assert max(lengths) > 256
