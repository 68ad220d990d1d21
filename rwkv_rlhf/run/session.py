"""One training run, from its options to its closing summary. The same for every task."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import yaml
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import LambdaCallback

from rwkv_rlhf import console
from rwkv_rlhf.backbone import RWKV
from rwkv_rlhf.backbone.layers import compile_blocks
from rwkv_rlhf.data.dataset import load_dataset
from rwkv_rlhf.data.examples import Limit
from rwkv_rlhf.data.order import Order
from rwkv_rlhf.data.records import Schema
from rwkv_rlhf.errors import TrainingError, UserError
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.run.folder import RunFolder
from rwkv_rlhf.run.models import SIZES, build_backbone
from rwkv_rlhf.run.reporting import Reporter, build_loggers
from rwkv_rlhf.run.saving import Saver
from rwkv_rlhf.run.strategies import build_trainer, layout
from rwkv_rlhf.tasks.task import Metrics, Plan, Task
from rwkv_rlhf.wkv import choose_backend

_DTYPES = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}
_SCRATCH_LR = 5e-4
# The options that name a file to read.
_INPUTS = {
    "model": ("base", "tokenizer"),
    "data": ("train", "val"),
    "reward": ("model", "function"),
    "ppo": ("sft_data",),
}


class Session:
    """All that can be checked is checked before `fit`, and nothing is written until then."""

    def __init__(self, options: RunOptions) -> None:
        if options.optim.lr is None:
            lr = options.pretrained_lr if options.model.base else _SCRATCH_LR
            options = replace(options, optim=replace(options.optim, lr=lr))
        self.options = options
        self.folder = RunFolder(Path(options.output_dir or f"runs/{options.command}").expanduser())
        self.config = asdict(options)
        self.start = self.folder.check(options.resume, options.overwrite, _anchor(self.config))
        self.trainer = build_trainer(options.trainer)
        self.loggers = build_loggers(options.trainer.logger, self.folder.path)

    def prepare(self, schema: Schema, limit: Limit, steps: int | None = None) -> tuple[RWKV, Plan]:
        """`steps` is the task's own limit, beside the Trainer's."""
        options, limits = self.options, self.options.trainer
        torch.manual_seed(options.seed)
        rwkv = self.rwkv = build_backbone(options.model)
        data = load_dataset(options.data, schema, rwkv.text, limit, options.seed)
        rwkv.codec = data.codec
        order = Order(
            options.data.batch_size,
            limits.accumulate_grad_batches,
            self.trainer.world_size,
            options.seed,
            options.data.max_tokens,
        )
        epoch = order.steps_per_epoch(len(data.train))
        ends = [(steps, 1), (limits.max_steps, 1), (limits.max_epochs, epoch)]
        steps = min((n * size for n, size in ends if n is not None and n >= 0), default=epoch)
        return rwkv, Plan(data, order, steps, options.optim, limits.gradient_clip_val or 0.0)

    def fit(self, task: Task, identity: Mapping[str, Any], *callbacks: Callback) -> Metrics:
        """`identity` holds the task's own settings that may not change on a resume."""
        identity = self._identity(task) | dict(identity)
        self._check_resume(identity, task.plan.steps)
        self._check_budget(task)
        self._announce(task)
        if self.options.model.compile:
            compile_blocks(task)
        reporter = Reporter(task, self.folder, self.options.trainer, self.loggers)
        saver = Saver(task, self.folder, self.options.checkpoint, identity)
        opener = LambdaCallback(on_fit_start=lambda *_: self._open())
        self.trainer.callbacks += [opener, *callbacks, reporter, saver]  # type: ignore[attr-defined]
        status = "failed"
        try:
            self.trainer.fit(task.train(), ckpt_path=self.start.state if self.start else None)
            status = "success"
        except TrainingError as error:
            raise TrainingError(
                f"Stopped after step {task.done}. {error}{saver.rescued}"
            ) from error
        finally:
            reporter.close(status)
        if saver.stopped_by:
            console.say(
                f"Stopped at step {task.done}, and saved {self.folder.checkpoint(task.done).path}. "
                "To go on, run the same command with --resume auto."
            )
            raise SystemExit(128 + saver.stopped_by)
        if task.skipped:
            console.say(f"{task.skipped} updates were skipped: they were not finite.", "yellow")
        return reporter.latest

    def summarise(self, metrics: Metrics, labels: Mapping[str, str]) -> None:
        if console.is_first_rank():
            rows = [(label, metrics[name]) for name, label in labels.items() if name in metrics]
            console.out.print(console.table(("Result", "Value"), rows))
            console.say(f"The model is in {self.folder.final}, and the curves are beside it.")

    def _identity(self, task: Task) -> dict[str, Any]:
        optim = asdict(self.options.optim)
        fixed = ("name", "betas", "eps", "weight_decay", "layerwise_lr", "my_pile_stage")
        return {
            "the command": self.options.command,
            "the model": asdict(self.rwkv.architecture),
            "the training data, as tokens": task.plan.data.digest[:16],
            "the records in a step": task.plan.order.step_size,
            "the sharding": layout(self.trainer),
            "seed": self.options.seed,
            **{f"optim.{name}": optim[name] for name in fixed},
        }

    def _check_resume(self, identity: dict[str, Any], steps: int) -> None:
        if self.start is None:
            if self.options.resume:
                console.say(f"{self.folder.path} has no checkpoint yet, so this run starts anew.")
            return
        stored = self.start.read()
        changes = [
            f"\n  {name}: was {stored['identity'].get(name)}, is {now}"
            for name, now in json.loads(json.dumps(identity)).items()
            if stored["identity"].get(name) != now
        ]
        if changes:
            raise UserError(
                f"Cannot resume from {self.start.path}, as the run has changed:{''.join(changes)}"
                "\nChange it back, or start a new run from the weights alone with --model.base."
            )
        if stored["step"] > steps:
            raise UserError(
                f"{self.start.path} is at step {stored['step']}, and this run ends at {steps}. "
                "Raise its length."
            )
        console.say(f"Going on from {self.start.path}.")

    def _check_budget(self, task: Task) -> None:
        budget, data = self.options.data.max_tokens, task.plan.data
        if budget and (needed := max(map(task.most_tokens, chain(data.train, data.val)))) > budget:
            raise UserError(
                f"One record can take {needed:,} tokens, and data.max_tokens is {budget:,}. "
                "Raise it, or lower data.max_length."
            )

    def _announce(self, task: Task) -> None:
        shape, device = self.rwkv.architecture, self.trainer.strategy.root_device
        dtype = _DTYPES[self.trainer.precision.partition("-")[0]]
        backend = choose_backend(shape.version, shape.width // shape.heads, dtype, device)
        origin = f"from {self.options.model.base}" if self.options.model.base else "from scratch"
        codec = task.plan.data.codec
        console.say(
            f"Model: {shape}, {origin}; {codec.tokenizer.name} tokenizer, "
            f"{codec.template} template."
        )
        console.say(
            f"Run: {task.plan.steps:,} steps of {task.plan.order.step_size} records, on "
            f"{self.trainer.world_size} {device.type} device(s) with {backend.description}."
        )

    def _open(self) -> None:
        self.trainer.strategy.barrier()  # every rank has checked the folder as it was
        if self.trainer.is_global_zero:
            path = str(self.folder.path.absolute())
            config = self.config
            config |= {"output_dir": path, "resume": None, "overwrite": False}
            config["model"] |= {name: getattr(self.rwkv.architecture, name) for name in SIZES}
            config["data"]["template"] = self.rwkv.text.template
            self.folder.open(yaml.safe_dump(config, sort_keys=False), self.start)
            for logger in self.loggers:
                logger.log_hyperparams(config)
        self.trainer.strategy.barrier()


def _anchor(config: dict[str, Any]) -> list[str]:
    """Makes the config's local inputs absolute, so that it runs from anywhere, and lists them."""
    local = []

    def anchored(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(anchored, value))
        if not value or value in ("world", "bytes"):
            return value
        file, suffix, function = value.partition(".py:")
        if not Path(file + suffix[:-1]).expanduser().exists():
            return value
        local.append(f"{Path(file).expanduser().absolute()}{suffix}{function}")
        return local[-1]

    for section in _INPUTS.keys() & config.keys():
        config[section] |= {name: anchored(config[section][name]) for name in _INPUTS[section]}
    return local
