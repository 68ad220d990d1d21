"""Every option, as typed dataclasses. Imports nothing heavy, so that `--help` is quick."""

import math
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, ClassVar, Literal

from rwkv_rlhf.errors import UserError

Padding = Literal["skip", "embed"]
Schedule = Literal["cosine", "linear", "constant"]
Template = Literal["chat", "plain"]


def _ranged(default: Any, low: float, high: float = math.inf, *, exclusive: bool = False) -> Any:
    """A field whose numbers `check_ranges` holds to [low, high], or to (low, high]."""
    return field(default=default, metadata={"range": (low, high, exclusive)})


def check_ranges(options: Any, prefix: str = "") -> None:
    for each in fields(options):
        name, value = prefix + each.name, getattr(options, each.name)
        if is_dataclass(value):
            check_ranges(value, f"{name}.")
        elif "range" in each.metadata and value is not None:
            low, high, exclusive = each.metadata["range"]
            for x in value if isinstance(value, tuple | list) else [value]:
                if not (math.isfinite(x) and low <= x <= high) or (exclusive and x == low):
                    lower = f"above {low}" if exclusive else f"at least {low}"
                    upper = f" and at most {high}" if high < math.inf else ""
                    raise UserError(f"{name} must be {lower}{upper}, and is {value}.")


@dataclass(kw_only=True)
class ModelOptions:
    """The model to start from."""

    base: str | None = None
    """A file, a folder, a hub id, or owner/repo/file.pth on the hub. Unset: from scratch."""
    tokenizer: str | None = None
    """world, bytes, or the path or hub id of a tokenizer.json. Unset: the base's own, or world."""
    version: Literal[4, 7] | None = None
    """RWKV version. This and the sizes are read from the base. From scratch, unset means 7."""
    layers: int | None = _ranged(None, 1)
    """Blocks. From scratch, unset means 2."""
    width: int | None = _ranged(None, 2)
    """Channels. From scratch, unset means 128."""
    head_size: int | None = _ranged(None, 2, 256)
    """Channels in one head. From scratch, unset means 64."""
    activation_checkpointing: bool = False
    """Compute each block again in the backward pass: far less memory, and more time."""


@dataclass(kw_only=True)
class DataOptions:
    """The data."""

    train: str | None = None
    """JSON Lines or CSV, plain or gzipped."""
    val: str | None = None
    """Held-out data. Unset: split off the training data, with no prompt on both sides."""
    val_fraction: float = _ranged(0.05, 0, 0.5)
    """The share to split off when val is unset. 0 trains without validation."""
    template: Template | None = None
    """How text with no roles is shown: as chat turns, or plain. Unset: as the base, or the data."""
    max_length: int = _ranged(1024, 4)
    """Tokens in a prompt and one response. Prompts are cut from the left."""
    batch_size: int = _ranged(16, 1)
    """Records for one device in one pass."""
    on_error: Literal["stop", "skip"] = "stop"
    """What a bad record does: stop the run before it starts, or get listed and left out."""


@dataclass(kw_only=True)
class OptimOptions:
    """The optimizer and its schedule."""

    name: Literal["adamw", "sgd"] = "adamw"
    """The optimizer."""
    lr: float = _ranged(1e-5, 0)
    """Peak learning rate."""
    betas: tuple[float, float] = _ranged((0.9, 0.99), 0, 0.999999)
    """Adam's decay rates."""
    eps: float = _ranged(1e-8, 0, exclusive=True)
    """Adam's epsilon."""
    weight_decay: float = _ranged(0.0, 0)
    """Applied to the large matrices only."""
    layerwise_lr: bool = True
    """Multiply the rate by 2 for time_decay and w0, and by 3 for time_first."""
    my_pile_stage: int = 0
    """At 2, layerwise_lr gives time_mix, time_decay and time_first 5 times the rate."""
    schedule: Schedule = "cosine"
    """How the rate falls after the warm-up."""
    warmup: float = _ranged(0.1, 0)
    """Below 1, a share of the run. From 1 up, a number of steps."""
    final_lr_ratio: float = _ranged(0.0, 0, 1)
    """Where the schedule ends, as a share of the peak."""


@dataclass(kw_only=True)
class TrainerOptions:
    """Lightning's options. A step is one optimizer update."""

    max_steps: int | None = _ranged(None, -1)
    """Stop after this many steps."""
    max_epochs: int | None = _ranged(None, -1)
    """Stop after this many passes over the data. With neither limit: 1."""
    accelerator: str = "auto"
    """auto, cpu, cuda or mps."""
    devices: int | list[int] | Literal["auto"] = "auto"
    """Devices on each node: a count, or GPU indices."""
    num_nodes: int = _ranged(1, 1)
    """Machines."""
    strategy: str = "auto"
    """auto, ddp, deepspeed_stage_1, deepspeed_stage_2, deepspeed_stage_2_offload, and so on."""
    precision: Literal["32-true", "bf16-mixed", "bf16-true", "16-mixed", "bf16", 32, 16] = "32-true"
    """The number format."""
    accumulate_grad_batches: int = _ranged(1, 1)
    """Passes in one step."""
    gradient_clip_val: float | None = _ranged(1.0, 0)
    """The largest gradient norm. 0 turns clipping off."""
    val_check_interval: int | float = _ranged(1.0, 0, exclusive=True)
    """Validate after this many steps (an integer), or this share of an epoch (a float)."""
    log_every_n_steps: int = _ranged(10, 1)
    """Steps that one row of metrics.csv averages."""
    logger: str | list[str] | None = None
    """Also log to tensorboard, wandb, mlflow, comet or csv."""
    enable_progress_bar: bool = True
    """Show progress."""


@dataclass(kw_only=True)
class CheckpointOptions:
    """Checkpoints to resume from. One is also written at the end, and on Ctrl-C."""

    every: int = _ranged(500, 1)
    """Steps between checkpoints."""
    keep: int = _ranged(2, 1)
    """How many of the newest to keep."""


@dataclass(kw_only=True)
class RunOptions:
    command: ClassVar[str]

    model: ModelOptions = field(default_factory=ModelOptions)
    data: DataOptions = field(default_factory=DataOptions)
    optim: OptimOptions = field(default_factory=OptimOptions)
    trainer: TrainerOptions = field(default_factory=TrainerOptions)
    checkpoint: CheckpointOptions = field(default_factory=CheckpointOptions)
    output_dir: str | None = None
    """The run folder. Unset: runs/ and the command's name."""
    overwrite: bool = False
    """Replace an earlier run in output_dir."""
    resume: str | None = None
    """A checkpoint to go on from, or auto for the newest in output_dir."""
    seed: int = _ranged(0, 0, 2**32 - 1)
    """Decides the initial weights, the order of the data and the validation split."""
    format_version: Literal[1] = 1
    """The version of this config format."""


@dataclass(kw_only=True)
class RewardLossOptions:
    """The reward model."""

    padding: Padding | None = None
    """skip never computes padding; embed pads to data.max_length. Unset: as the base, or skip."""
    margin: float = _ranged(0.0, 0)
    """The lead that the chosen response should have, added to any margin in the data."""
    centering: float = _ranged(0.0, 0)
    """Weight of a penalty that keeps rewards around zero. 0.01 is usual."""


@dataclass(kw_only=True)
class RewardRunOptions(RunOptions):
    """Train a reward model on preferences."""

    command = "rm"

    rm: RewardLossOptions = field(default_factory=RewardLossOptions)


@dataclass(kw_only=True)
class RewardConfig:
    """The settings of a `RewardModel`. Those of the optimizer apply under your own Trainer."""

    padding: Padding = "skip"
    """skip reads the reward at the last real token; embed computes padding, and reads the last."""
    max_length: int | None = _ranged(None, 4)
    """The length that `score` pads to, with padding="embed"."""
    margin: float = _ranged(0.0, 0)
    centering: float = _ranged(0.0, 0)
    lr_init: float = _ranged(1e-5, 0)
    betas: tuple[float, float] = _ranged((0.9, 0.99), 0, 0.999999)
    adam_eps: float = _ranged(1e-8, 0, exclusive=True)
    weight_decay: float = _ranged(0.0, 0)
    layerwise_lr: bool = True
    my_pile_stage: int = 0
    schedule: Schedule = "constant"
    warmup: float = _ranged(0.0, 0)
    """Below 1, a share of the run. From 1 up, a number of steps."""

    def __post_init__(self) -> None:
        check_ranges(self)
        if self.padding not in ("skip", "embed"):
            raise UserError(f"padding must be skip or embed, and is {self.padding!r}.")
        if self.schedule not in ("cosine", "linear", "constant"):
            raise UserError(f"schedule must be cosine, linear or constant, not {self.schedule!r}.")


@dataclass(kw_only=True)
class ScoreOptions:
    """Score responses with a reward model."""

    command: ClassVar[str] = "score"

    model: str
    """A reward model's folder or hub id."""
    prompt: str = ""
    """The prompt."""
    response: list[str] = field(default_factory=list)
    """A response to it. Repeat the flag for each."""
    data: str | None = None
    """Score a file instead: pairs, or a response column."""
    normalize: bool = False
    """Shift and scale to mean 0 and deviation 1 on the model's validation data."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:1 and so on."""
    json: bool = False
    """Print one JSON object for each record."""
