import pytest
import torch

from rwkv_rlhf.distributed.compat import extension_build_lock
from rwkv_rlhf.training.module import TrainingModule
from tests.helpers import assert_same_weights, flags, run, summary, trained
from tests.training.test_guards import spoiling


class PaperAdaLomo(torch.optim.Optimizer):
    """Algorithm 1 of the paper, in float64, after an ordinary backward pass."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                state, g = self.state[parameter], parameter.grad.double().squeeze()
                state["t"] = state.get("t", 0) + 1
                beta = 1 - state["t"] ** -0.8
                v = state["v"] = beta * state.get("v", 0) + (1 - beta) * (g**2 + 1e-30)
                if g.ndim == 2:
                    v = torch.outer(v.sum(1), v.sum(0)) / v.sum()
                u = (g / v.sqrt()).view_as(parameter)
                u = u / max(1, rms(u)) * max(1e-3, rms(parameter))
                parameter -= group["lr"] * (u + group["weight_decay"] * parameter)


def rms(x):
    return x.double().square().mean().sqrt().item()


ORDINARY = {"lomo": "sgd", "adalomo": f"{__name__}.PaperAdaLomo"}
SETTINGS = {"optim.lr": 0.02, "optim.weight_decay": 0.1, "model.activation_checkpointing": True}


@pytest.mark.parametrize("clip", [0, 0.7])
@pytest.mark.parametrize("name", ORDINARY)
def test_fused_equals_ordinary_in_one_process(sft, tmp_path, name, clip):
    sft |= SETTINGS | {"trainer.gradient_clip_val": clip}
    run("sft", sft | {"optim.name": ORDINARY[name], "output_dir": tmp_path / "ordinary"})
    run("sft", sft | {"optim.name": name, "checkpoint.every": 4, "checkpoint.keep": 9})
    assert_same_weights(sft["output_dir"], tmp_path / "ordinary", atol=2e-5)
    start = sft["output_dir"] / "checkpoints/step-000004"
    run("sft", sft | {"optim.name": name, "resume": start, "output_dir": tmp_path / "resumed"})
    assert_same_weights(sft["output_dir"], tmp_path / "resumed")


@pytest.mark.parametrize(
    ("method", "name", "clip", "strategy"),
    [
        ("ppo", "adalomo", 0.7, "ddp"),
        ("rm", "lomo", 0, "ddp"),
        ("sft", "adalomo", 0, "fsdp"),
        ("ppo", "lomo", 0.7, "fsdp"),
        ("ppo", "adalomo", 0, "json"),
        ("sft", "lomo", 0.7, "json"),
    ],
    indirect=["method"],
)
def test_fused_on_two_ranks_equals_ordinary(
    method, two_ranks, equal_and_resumable, strategy, name, clip
):
    command, options = method
    options |= SETTINGS | {"optim.name": name, "trainer.gradient_clip_val": clip}
    equal_and_resumable(command, options, two_ranks(strategy), {"optim.name": ORDINARY[name]}, 5e-5)


def test_one_gradient_is_alive_at_a_time(sft, monkeypatch):
    alive, update = [], TrainingModule.update_weights

    def watched(module, closures):
        for parameter in module.parameters():
            parameter.register_hook(
                lambda _: alive.append(sum(x.grad is not None for x in module.parameters()))
            )
        update(module, closures)

    monkeypatch.setattr(TrainingModule, "update_weights", watched)
    module = trained(
        "sft", sft | {"optim.name": "adalomo", "optim.lr": None, "trainer.max_steps": 1}
    )
    assert set(alive) == {0} and module.options.optim.lr == 1e-3


@pytest.mark.parametrize("clip", [0, 1])
def test_a_bad_loss_changes_nothing(sft, tmp_path, monkeypatch, clip):
    sft |= {
        "optim.name": "adalomo",
        "trainer.gradient_clip_val": clip,
        "optim.schedule": "constant",
    }
    run("sft", sft | {"trainer.max_steps": 2, "output_dir": tmp_path / "shorter"})
    monkeypatch.setattr(TrainingModule, "update_weights", spoiling([2], "loss"))
    run("sft", sft | {"trainer.max_steps": 3})
    assert_same_weights(sft["output_dir"], tmp_path / "shorter")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trainer.accumulate_grad_batches": 2}, "cannot do gradient accumulation"),
        ({"data.max_tokens": 999}, "cannot do gradient accumulation"),
        ({"trainer.strategy": "deepspeed_stage_2"}, "keep no gradients"),
        ({"trainer.precision": "16-mixed"}, "fp16"),
        ({"optim.name": "adamv"}, "Did you mean adamw"),
        ({"optim.name": "torch.nn.Linear"}, "must be a torch.optim.Optimizer"),
        ({"optim.args": '{"momentum": 1}'}, "optim.args"),
    ],
)
def test_what_cannot_be_right_is_refused(sft, error_of, change, message):
    assert message in error_of("sft", *flags(sft | {"optim.name": "adalomo"} | change))
    assert not sft["output_dir"].exists()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("torch.optim.Adafactor", {}), ("torch.optim.RAdam", {}), ("sgd", {"momentum": 0.9})],
)
def test_any_optimizer_by_its_class_path(sft, name, arguments):
    module = trained("sft", sft | {"optim.name": name, "optim.args": arguments})
    optimizer = module.weight_updater.optimizer
    assert name.lower().endswith(type(optimizer).__name__.lower()) and optimizer.state
    assert arguments.items() <= optimizer.defaults.items()
    assert summary(sft["output_dir"])["train/skipped"] == 0


def test_a_killed_build_of_deepspeeds_optimizer_blocks_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    (tmp_path / "cpu_adam").mkdir()
    (tmp_path / "cpu_adam/lock").touch()
    with extension_build_lock():
        assert not (tmp_path / "cpu_adam/lock").exists()
