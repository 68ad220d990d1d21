"""Lightning's own callbacks, loggers and profilers, from YAML and from Python."""

import csv
import json

import lightning
import pytest
import yaml
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import (
    EarlyStopping,
    LambdaCallback,
    LearningRateMonitor,
    TQDMProgressBar,
)
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.profilers import SimpleProfiler

from rwkv_rlhf import RWKV, UserError, train
from tests.helpers import assert_same_weights, flags, metrics, run, summary
from tests.ranks import on_ranks

# No validation improves by this much, so the third is the last.
STOPPING = {"monitor": "val/loss", "patience": 2, "min_delta": 100}
LONG = {"trainer.max_steps": 40, "trainer.val_check_interval": 3}


def from_yaml(options, folder):
    trainer = {
        "callbacks": [
            {"class_path": "lightning.pytorch.callbacks.EarlyStopping", "init_args": STOPPING},
            "LearningRateMonitor",
        ],
        "logger": {"class_path": "CSVLogger", "init_args": {"name": "mine", "version": 0}},
        "profiler": {
            "class_path": "pytorch_lightning.profilers.SimpleProfiler",
            "init_args": {"filename": "profile"},
        },
    }
    with (config := folder / f"{id(trainer)}.yaml").open("w") as file:
        yaml.safe_dump({"trainer": trainer}, file)
    run("sft", {"config": config} | options)


def from_python(options, folder):
    logs = options["output_dir"] / "logs"
    options = options | {"trainer.profiler": SimpleProfiler(filename="profile")}
    callbacks = [EarlyStopping(**STOPPING), LearningRateMonitor()]
    return train("sft", options=options, callbacks=callbacks, logger=CSVLogger(logs, "mine", 0))


def check_early_stop(folder):
    assert summary(folder)["step"] == 9 and len(metrics(folder, "val/loss")) == 3
    final, last = (RWKV.from_pretrained(folder / x) for x in ("final", "checkpoints/step-000009"))
    assert final.emb.weight.equal(last.emb.weight)

    with (folder / "logs/mine/version_0/metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    theirs = [(int(row["step"]), float(row["val/loss"])) for row in rows if row["val/loss"]]
    assert theirs == list(zip([3, 6, 9], metrics(folder, "val/loss"), strict=True))
    first_group = min(name for name in rows[0] if name.startswith("lr-"))
    monitored = {row["step"]: float(row[first_group]) for row in rows if row[first_group]}
    assert list(monitored.values()) == pytest.approx(metrics(folder, "train/lr"))
    assert "max_steps: 40" in (folder / "logs/mine/version_0/hparams.yaml").read_text()
    profile = folder.glob("logs/mine/version_0/fit-profile*.txt")
    assert any("optimizer_step" in file.read_text() for file in profile)


@pytest.mark.parametrize("start", [from_yaml, from_python])
def test_on_one_rank(sft, tmp_path, capsys, start):
    start(sft | LONG, tmp_path)
    check_early_stop(sft["output_dir"])
    assert "stopped the run at step 9 of 40" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("start", "strategy"),
    [
        (from_yaml, "ddp"),
        (from_python, "deepspeed_stage_2"),
        (from_yaml, "json"),
        (from_python, "fsdp"),
    ],
)
def test_on_two_ranks(sft, two_ranks, tmp_path, start, strategy):
    first, second = on_ranks(start, sft | LONG | two_ranks(strategy), tmp_path)
    check_early_stop(sft["output_dir"])
    if start is from_python:
        assert first.summary["val/loss"] == second.summary["val/loss"]


class Recorder(Callback):
    def __init__(self):
        self.steps, self.seen, self.gradient_norms = [], {}, []

    def on_train_batch_end(self, trainer, module, *_):
        self.steps.append((trainer.global_step, trainer.current_epoch))
        module.log("mine/step_twice", 2.0 * trainer.global_step)

    def on_validation_end(self, trainer, module):
        self.seen = {name: float(value) for name, value in trainer.callback_metrics.items()}

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.gradient_norms.append(float(module.model.ln_out.weight.grad.norm()))


@pytest.mark.parametrize(("command", "updates"), [("sft", 1), ("ppo", 4)])
def test_global_step_counts_steps_also_after_a_resume(request, tmp_path, command, updates):
    options = request.getfixturevalue(command) | {"trainer.max_steps": 8, "checkpoint.every": 5}
    options |= {"checkpoint.keep": 9}
    result = train(command, options=options, callbacks=[whole := Recorder()])
    assert whole.steps == [(step, (step - 1) // 6) for step in range(1, 9)]
    assert len(whole.gradient_norms) == 8 * updates and min(whole.gradient_norms) > 0
    for name in filter(lambda name: name.startswith(("train/", "val/")), result.summary):
        assert whole.seen[name] == result.summary[name]
    assert metrics(options["output_dir"], "mine/step_twice") == list(range(2, 17, 2))

    start = options["output_dir"] / "checkpoints/step-000005"
    options |= {"resume": start, "output_dir": tmp_path / "resumed"}
    train(command, options=options, callbacks=[resumed := Recorder()])
    assert resumed.steps == whole.steps[5:]


def test_a_row_holds_only_what_its_steps_logged(sft):
    run(
        "sft",
        sft
        | {
            "trainer.log_every_n_steps": 4,
            "trainer.val_check_interval": 3,
            "trainer.max_steps": 10,
        },
    )
    folder = sft["output_dir"]
    assert metrics(folder, "step") == [1, 3, 4, 6, 8, 9, 10]
    assert len(metrics(folder, "train/loss")) == 7 and len(metrics(folder, "val/loss")) == 4
    assert metrics(folder, "epoch") == pytest.approx([step / 6 for step in metrics(folder, "step")])


def test_patience_outlasts_a_resume(sft, tmp_path):
    sft |= LONG | {"checkpoint.every": 6, "checkpoint.keep": 9}
    train("sft", options=sft, callbacks=EarlyStopping(**STOPPING))
    again = {"resume": sft["output_dir"] / "checkpoints/step-000006", "output_dir": tmp_path / "on"}
    assert (
        train("sft", options=sft | again, callbacks=EarlyStopping(**STOPPING)).summary["step"] == 9
    )
    assert_same_weights(tmp_path / "on", sft["output_dir"])


def test_a_stop_between_validations_is_logged_validated_and_saved(rm):
    def stop(trainer, *_):
        trainer.should_stop = trainer.global_step == 2

    rm |= {"trainer.log_every_n_steps": 50}
    result = train(
        "rm", options=rm, callbacks=[LambdaCallback(on_train_batch_end=stop), TQDMProgressBar()]
    )
    assert (
        metrics(rm["output_dir"], "step") == [1, 2]
        and len(metrics(rm["output_dir"], "train/loss")) == 2
    )
    stored = json.loads((result.final / "config.json").read_text())["reward"]
    assert stored["offset"] == result.summary["val/reward"]


def test_a_metric_that_turns_out_not_to_exist_loses_nothing(sft, error_of):
    spec = {"class_path": "EarlyStopping", "init_args": {"monitor": "val/accuracy"}}
    message = error_of("sft", *flags(sft | {"trainer.callbacks": json.dumps(spec)}), code=1)
    assert "`val/loss`" in message and "step-000006" in message


def stopping(**arguments):
    return json.dumps({"class_path": "EarlyStopping", "init_args": arguments})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trainer.callbacks": "ModelCheckpoint"}, "cannot take ModelCheckpoint"),
        ({"trainer.callbacks": "EarlyStoping"}, "Did you mean EarlyStopping?"),
        ({"trainer.callbacks": "torch.nn.Identity"}, "subclass of Callback"),
        ({"trainer.callbacks": '{"class_path": "Timer", "interval": "step"}'}, "init_args"),
        ({"trainer.callbacks": stopping(monitor="val/loss", patiense=1)}, "patiense"),
        ({"trainer.callbacks": stopping(monitor="val_loss")}, "is named val/loss"),
        (
            {
                "trainer.callbacks": stopping(monitor="val/loss"),
                "data.val": None,
                "data.val_fraction": 0,
            },
            "no validation data",
        ),
        ({"trainer.profiler": "quick"}, "simple, advanced, pytorch"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(sft, error_of, change, message):
    assert message in error_of("sft", *flags(sft | change))
    assert not sft["output_dir"].exists()


def test_a_callback_of_the_other_lightning_package_is_refused(sft):
    with pytest.raises(UserError, match="Import it from pytorch_lightning"):
        train("sft", options=sft, callbacks=lightning.pytorch.callbacks.EarlyStopping("val/loss"))


def test_a_run_that_stopped_early_is_finished_until_its_plan_changes(sft):
    sft |= LONG | {"resume": "auto"}
    first = train("sft", options=sft, callbacks=EarlyStopping(**STOPPING))
    weights = (first.final / "model.safetensors").read_bytes()
    for _ in range(2):
        again = train("sft", options=sft, callbacks=EarlyStopping(**STOPPING))
        assert (again.summary["step"], again.summary["val/loss"]) == (9, first.summary["val/loss"])
        assert (again.final / "model.safetensors").read_bytes() == weights
    longer = sft | {"trainer.max_steps": 41}
    assert train("sft", options=longer, callbacks=EarlyStopping(**STOPPING)).summary["step"] == 12


@pytest.mark.parametrize(
    "hook",
    ["on_train_batch_start", "on_train_batch_end", "on_validation_batch_end", "on_train_epoch_end"],
)
@pytest.mark.parametrize("is_subclass", [False, True])
def test_a_stop_iteration_in_a_callback_is_an_error(sft, hook, is_subclass):
    hooks = {hook: lambda *_, **__: next(iter(()))}
    callback = type("Own", (Callback,), hooks)() if is_subclass else LambdaCallback(**hooks)
    before = dict(vars(callback))
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        train("sft", options=sft, callbacks=callback)
    assert not (sft["output_dir"] / "final").exists()
    assert all(vars(callback).get(name) is before.get(name) for name in hooks)
