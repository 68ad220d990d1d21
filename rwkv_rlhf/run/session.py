"""One training run, from its options to its closing summary. The same for every task."""

import glob
import json
import re
from collections.abc import Mapping
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import yaml
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import LambdaCallback

from rwkv_rlhf import console
from rwkv_rlhf.data.dataset import load_dataset
from rwkv_rlhf.data.examples import Truncation
from rwkv_rlhf.data.kinds import DatasetKind
from rwkv_rlhf.data.schedule import BatchSchedule
from rwkv_rlhf.errors import TrainingError, UserError
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.parameters import fingerprint
from rwkv_rlhf.optim import FUSED_BACKWARD_OPTIMIZERS
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.run.announce import announce
from rwkv_rlhf.run.folder import RunFolder
from rwkv_rlhf.run.models import SIZES, adapt, build_backbone
from rwkv_rlhf.run.reporting import Reporter, build_loggers
from rwkv_rlhf.run.saving import Saver
from rwkv_rlhf.run.settling import settled
from rwkv_rlhf.run.strategies import Setup
from rwkv_rlhf.tasks.ranks import any_rank
from rwkv_rlhf.tasks.task import Metrics, Plan, Task

# The options that name a file to read.
_INPUTS = {
    "model": ("base", "tokenizer"),
    "adapter": ("path",),
    "trainer": ("strategy",),
    "data": ("train", "val"),
    "reward": ("model", "function"),
    "ppo": ("sft_data",),
}


class Session:
    """All that can be checked is checked before `fit`, and nothing is written until then."""

    needs_reference = False  # whether the task also runs the model as it started

    def __init__(self, options: RunOptions) -> None:
        self.options = options = settled(options)
        self.folder = RunFolder(Path(options.output_dir or f"runs/{options.command}").expanduser())
        self.config = asdict(options)
        self.start = self.folder.check(options.resume, options.overwrite, _anchor(self.config))
        self.setup = Setup(options.trainer, fused=options.optim.name in FUSED_BACKWARD_OPTIMIZERS)
        self.trainer = self.setup.trainer
        self.loggers = build_loggers(options.trainer.logger, self.folder.path)

    def prepare(
        self, kind: DatasetKind, limit: Truncation, steps: int | None = None
    ) -> tuple[Backbone, Plan]:
        """`steps` is the task's own limit, beside the Trainer's."""
        options, limits = self.options, self.options.trainer
        torch.manual_seed(options.seed)
        rwkv = self.rwkv = build_backbone(options.model)
        self.base = fingerprint(rwkv) if options.model.base else "new"
        adapt(rwkv, options.adapter, self.needs_reference)
        data = load_dataset(options.data, kind, rwkv.chat_format, limit, options.seed)
        rwkv.chat_format = data.chat_format
        order = BatchSchedule(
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
        announce(task, self.options, self.setup)
        for each in task.modules() if self.options.model.compile else ():
            if isinstance(each, Backbone):
                each.compile_blocks()
        reporter = Reporter(task, self.folder, self.options.trainer, self.loggers)
        saver = Saver(task, self.folder, self.options.checkpoint, identity, reporter)
        if self.start:
            saver.recall(self.start)
        opener = LambdaCallback(
            setup=lambda *_, **__: self.setup.place(task), on_fit_start=lambda *_: self._open(task)
        )
        self.trainer.callbacks += [opener, *callbacks, reporter, saver]  # type: ignore[attr-defined]
        status = "failed"
        try:
            self.trainer.fit(task.train())
            status = "success"
        except TrainingError as error:
            raise TrainingError(
                f"Stopped after step {task.done}. {error}{saver.rescued}"
            ) from error
        finally:
            reporter.close(status)
        if saver.stopped_by:
            console.info(
                f"Stopped at step {task.done}, and saved {self.folder.checkpoint(task.done).path}. "
                "To go on, run the same command with --resume auto."
            )
            raise SystemExit(128 + saver.stopped_by)
        if task.skipped:
            console.info(f"{task.skipped} updates were skipped: they were not finite.", "yellow")
        if (best := self.folder.best()) and best.path != self.folder.checkpoint(task.done).path:
            console.info(f"{task.merit[0]} was best at {best.path}, which loads as a model too.")
        return reporter.latest

    def summarise(self, metrics: Metrics, labels: Mapping[str, str]) -> None:
        if console.is_rank_zero():
            rows = [(label, metrics[name]) for name, label in labels.items() if name in metrics]
            console.out.print(console.table(("Result", "Value"), rows))
            console.info(f"The model is in {self.folder.final}, and the curves are beside it.")

    def _identity(self, task: Task) -> dict[str, Any]:
        optim, adapter = asdict(self.options.optim), asdict(self.options.adapter)
        fixed = ("name", "args", "betas", "eps", "weight_decay", "layerwise_lr", "my_pile_stage")
        return {
            "the command": self.options.command,
            "the model": asdict(self.rwkv.architecture),
            "the starting weights": self.base,
            "the adapter": adapter | {"path": bool(adapter["path"])} if adapter["kind"] else None,
            "trainer.precision": self.trainer.precision,
            "the training data, as tokens": task.plan.data.digest[:16],
            "the records in a step": task.plan.order.global_batch_size,
            "the sharding": self.setup.layout,
            "seed": self.options.seed,
            **{f"optim.{name}": optim[name] for name in fixed},
        }

    def _check_resume(self, identity: dict[str, Any], steps: int) -> None:
        if self.start is None:
            if self.options.resume:
                console.info(f"{self.folder.path} has no checkpoint yet, so this run starts anew.")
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
                "\nChange it back. Or go on from the weights alone, in a new output_dir and "
                f"without --resume: --model.base {self.start.path}"
            )
        if stored["step"] > steps:
            raise UserError(
                f"{self.start.path} is at step {stored['step']}, and this run ends at {steps}. "
                "Raise its length."
            )
        console.info(f"Going on from {self.start.path}.")

    def _check_budget(self, task: Task) -> None:
        budget, data = self.options.data.max_tokens, task.plan.data
        if budget and (needed := max(map(task.most_tokens, chain(data.train, data.val)))) > budget:
            raise UserError(
                f"One record can take {needed:,} tokens, and data.max_tokens is {budget:,}. "
                "Raise it, or lower data.max_length."
            )

    def _open(self, task: Task) -> None:
        with torch.no_grad(), self.trainer.precision_plugin.val_step_context():
            task.begin()
        if self.start:
            task.updater.load(self.start.state)
        self.trainer.strategy.barrier()  # every rank has checked the folder as it was
        if self.trainer.is_global_zero:
            path = str(self.folder.path.absolute())
            config = self.config
            config |= {"output_dir": path, "resume": None, "overwrite": False}
            config["model"] |= {
                name: getattr(self.rwkv.architecture, name) or None for name in SIZES
            }
            config["data"]["template"] = self.rwkv.chat_format.template
            self.folder.open(yaml.safe_dump(config, sort_keys=False), self.start)
            for logger in self.loggers:
                logger.log_hyperparams(config)
        self.trainer.strategy.barrier()
        if self.setup.layout != "unsharded" and any_rank(not self.folder.is_visible(), task.device):
            raise UserError(
                "Every node writes its own shards, so output_dir must be shared by all."
            )


def _anchor(config: dict[str, Any]) -> list[str]:
    """Makes the config's local inputs absolute, so that it runs from anywhere, and lists them."""
    local = []

    def anchored(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(anchored, value))
        if not value or value in ("world", "bytes", "auto", "ddp", "fsdp", "deepspeed"):
            return value
        file, part = re.fullmatch(r"(.*?)((?<=\.py):\w+|#[^#]*)?", value, re.DOTALL).groups("")  # type: ignore[union-attr]
        if not ((path := Path(file).expanduser()).exists() or glob.glob(str(path))):  # noqa: PTH207
            return value
        local.append(f"{path.absolute()}{part}")
        return local[-1]

    for section in _INPUTS.keys() & config.keys():
        config[section] |= {name: anchored(config[section][name]) for name in _INPUTS[section]}
    return local
