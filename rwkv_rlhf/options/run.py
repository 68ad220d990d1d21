"""The options that every training command has."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from rwkv_rlhf.options.validation import Betas, ranged

Schedule = Literal["cosine", "linear", "constant"]
Template = Literal["chat", "plain"]
Precision = Literal["32-true", "bf16-mixed", "bf16-true", "16-mixed", "bf16", 32, 16]
# A Lightning object: its name, or {class_path: ..., init_args: {...}}.
Component = dict[str, Any] | str


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The model to start from."""

    base: str | None = None
    """A file, a folder, a hub id, or owner/repo[@revision]/file.pth. Unset: from scratch."""
    state: str | None = None
    """A .pth with only a tuned initial state, to put on top of that model."""
    tokenizer: str | None = None
    """world, bytes, or the path or hub id of a tokenizer.json. Unset: the base's own, or world."""
    version: Literal[4, 5, 6, 7] | None = None
    """RWKV version. This and the sizes are read from the base. From scratch, unset means 7."""
    layers: int | None = ranged(None, 1)
    """Blocks. From scratch, unset means 2."""
    width: int | None = ranged(None, 2)
    """Channels. From scratch, unset means 128."""
    head_size: int | None = ranged(None, 2, 256)
    """Channels in one head. From scratch, unset means 64."""
    trust_remote_code: bool = False
    """Let a Hugging Face model that is not RWKV run the code in its repository."""
    special_tokens: list[str] = field(default_factory=list)
    """Texts that each become one new token. The embeddings grow to fit."""
    vision: str | None = None
    """A Hugging Face vision encoder, or scratch for a small new one. Unset: any of the base."""
    image_size: int | None = ranged(None, 8, 2048)
    """The side of the square that an image is resized to. Unset: the encoder's own, or 64."""
    image_tokens: int | None = ranged(None, 1)
    """A square number that an image's patches are pooled to. Unset: a token for each patch."""
    trainable: Literal["projector", "language_model", "all"] | None = None
    """Each adds to the one before. Unset: all, but language_model with a pretrained encoder."""
    activation_checkpointing: bool = False
    """Compute each block again in the backward pass: far less memory, and more time."""
    kernel: Literal["auto", "triton", "cuda", "cpu", "chunked"] = "auto"
    """The WKV backend. auto takes the first of these that works here."""
    compile: bool | None = None
    """Compile the blocks with torch.compile. The first steps are slow. Unset: RWKV, on a GPU."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How files are read."""

    columns: dict[str, str | int | None] = field(default_factory=dict)
    """A role's column, as {chosen: best}: a name, a path such as a.b[0], a number, or null."""
    labels: dict[Any, Literal["first", "second", "tie", "good", "bad"]] = field(
        default_factory=dict
    )
    """What each value of a label column means, as {0: first, 1: second} or {meh: bad}."""
    quoting: bool | None = None
    """Whether quotes enclose a table's cells. Unset: they do, and a doubtful row is refused."""
    encoding: str | None = None
    """Of text files, such as gbk. Unset: UTF-8, or UTF-16."""
    foreign_template: Literal["stop", "text"] = "stop"
    """Whether a prompt that opens with another model's chat template is refused or read as text."""
    on_error: Literal["stop", "skip"] = "stop"
    """What a bad record does: stop all before it starts, or get listed and left out."""


@dataclass(frozen=True, kw_only=True)
class ChatFormatOptions:
    """How a conversation is shown to the model. A trained model remembers both."""

    chat_template: str | None = None
    """A file with a Jinja chat template, to use in place of the model's."""
    drop_earlier_reasoning: bool | None = None
    """Hide the reasoning of turns before the user's last. Unset: as the model, or false."""


@dataclass(frozen=True, kw_only=True)
class DataOptions(ChatFormatOptions, ReadOptions):
    """The data."""

    train: list[str] = field(default_factory=list)
    """Files, globs, saved data sets or hub ids. NAME#PART picks a sheet, split or subset/split."""
    val: list[str] = field(default_factory=list)
    """Held-out data. Unset: split off the training data, with no prompt on both sides."""
    val_fraction: float = ranged(0.05, 0, 0.5)
    """The fraction to split off when val is unset. 0 trains without validation."""
    template: Template | None = None
    """How text with no roles is shown: as chat turns, or plain. Unset: as the base, or the data."""
    template_version: Literal[1, 2] | None = None
    """Unset: 2. In 1, a reply ends with no blank line, and a prompt is taken as written."""
    max_length: int = ranged(1024, 4)
    """Tokens in a prompt and one response. Prompts are cut from the left."""
    batch_size: int = ranged(16, 1)
    """Records in a micro-batch, on each device."""
    max_tokens: int | None = ranged(None, 0)
    """A micro-batch with more tokens is split. 0: no limit. Unset: what fits, on a GPU."""
    cache_dir: str | None = None
    """Where tokenised data is kept. Unset: ~/.cache/rwkv_rlhf/data."""


@dataclass(frozen=True, kw_only=True)
class OptimOptions:
    """The optimizer and its schedule."""

    name: str = "adamw"
    """adamw, sgd, lomo, adalomo, or a class path such as torch.optim.Adafactor."""
    args: dict[str, Any] = field(default_factory=dict)
    """Further arguments for its class."""
    lr: float | None = ranged(None, 0)
    """Peak learning rate. Unset: one that suits the method, the optimizer and the adapter."""
    betas: Betas = (0.9, 0.99)
    """Adam's decay rates."""
    eps: float = ranged(1e-8, 0, exclusive=True)
    """Adam's epsilon."""
    weight_decay: float = ranged(0.0, 0)
    """Applied to the large matrices only."""
    layerwise_lr: bool = True
    """Multiply the rate by 2 for time_decay and w0, and by 3 for time_first."""
    my_pile_stage: int = 0
    """At 2, layerwise_lr gives time_mix, time_decay and time_first 5 times the rate."""
    schedule: Schedule = "cosine"
    """How the rate falls after the warm-up."""
    warmup: float = ranged(0.1, 0)
    """Below 1, a fraction of the run. From 1 up, a number of steps."""
    final_lr_ratio: float = ranged(0.0, 0, 1)
    """Where the schedule ends, as a fraction of the peak."""


@dataclass(frozen=True, kw_only=True)
class TrainerOptions:
    """Lightning's options. A step is one optimizer update, or one of PPO's iterations."""

    max_steps: int | None = ranged(None, -1)
    """Stop after this many steps."""
    max_epochs: int | None = ranged(None, -1)
    """Stop after this many epochs. With neither limit: 1."""
    accelerator: str = "auto"
    """auto, cpu, cuda or mps."""
    devices: int | list[int] | Literal["auto"] = "auto"
    """Devices on each node: a count, or GPU indices."""
    num_nodes: int | None = ranged(None, 1)
    """Machines. Unset: as many as torchrun or SLURM started."""
    strategy: str = "auto"
    """auto, ddp, fsdp, deepspeed_stage_1, _2, _3, _2_offload, _3_offload, or DeepSpeed's JSON."""
    precision: Precision | None = None
    """The number format. Unset: bf16-mixed on a GPU that has bf16, and 32-true elsewhere."""
    tf32: bool | None = None
    """Let fp32 matrix products use a GPU's tensor cores. Unset: where the GPU has TF32."""
    accumulate_grad_batches: int = ranged(1, 1)
    """Gradient accumulation: micro-batches in one step, on each device."""
    gradient_clip_val: float | None = ranged(1.0, 0)
    """The largest gradient norm. 0 turns clipping off."""
    val_check_interval: int | float = ranged(1.0, 0, exclusive=True)
    """Validate after this many steps (an integer), or this fraction of an epoch (a float)."""
    log_every_n_steps: int = ranged(10, 1)
    """Steps that one row of metrics.csv averages. The first step has a row of its own."""
    logger: list[Component] | Component | None = None
    """Also log to tensorboard, wandb, mlflow, comet or csv; or a class_path with init_args."""
    callbacks: list[Component] | Component | None = None
    """Lightning callbacks, each a class_path with init_args, such as EarlyStopping."""
    profiler: Component | None = None
    """simple, advanced or pytorch; or a class_path with init_args."""
    enable_progress_bar: bool = True
    """Show progress."""


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions:
    """Checkpoints to resume from. One is also written at the end, and on Ctrl-C."""

    every: int = ranged(500, 1)
    """Steps between checkpoints."""
    keep: int = ranged(2, 1)
    """How many of the newest to keep."""
    keep_best: bool = True
    """Also save and keep the one that validates best."""


@dataclass(frozen=True, kw_only=True)
class AdapterOptions:
    """Train a small part, and freeze the rest."""

    kind: Literal["lora", "state"] | None = None
    """LoRA, or RWKV's initial state. Unset: train every weight, unless path is set."""
    rank: int = ranged(16, 1)
    """LoRA's rank."""
    alpha: int = ranged(32, 1)
    """LoRA's change is scaled by alpha / rank."""
    targets: list[str] = field(default_factory=list)
    """How the names of the layers to adapt end, such as att.key. Unset: all in the blocks."""
    path: str | None = None
    """A LoRA adapter to go on training, with its own settings. model.base is then its base."""

    @property
    def trained_kind(self) -> str | None:
        """The kind of adapter that the run trains. One that is loaded from `path` is LoRA."""
        return "lora" if self.path else self.kind


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """A training run. A method adds its own group of options."""

    # The options that `--help` lists first, where the method has them.
    main_options: ClassVar[Sequence[str]] = [
        "model.base",
        "data.train",
        "data.val",
        "reward.model",
        "reward.function",
        "distill.teacher",
        "output_dir",
        "adapter.kind",
        "optim.lr",
        "data.batch_size",
        "data.max_length",
        "sampling.max_new_tokens",
        "sampling.thinking",
        "trainer.max_steps",
        "trainer.max_epochs",
        "resume",
    ]
    # The options that may name a file to read.
    input_options: ClassVar[tuple[str, ...]] = (
        "model.base",
        "model.state",
        "model.tokenizer",
        "model.vision",
        "adapter.path",
        "data.train",
        "data.val",
        "data.chat_template",
        "trainer.strategy",
        "loss",
    )
    pretrained_lr: ClassVar[float] = 1e-5  # the default when all weights of a base are trained

    model: ModelOptions = field(default_factory=ModelOptions)
    adapter: AdapterOptions = field(default_factory=AdapterOptions)
    data: DataOptions = field(default_factory=DataOptions)
    optim: OptimOptions = field(default_factory=OptimOptions)
    trainer: TrainerOptions = field(default_factory=TrainerOptions)
    checkpoint: CheckpointOptions = field(default_factory=CheckpointOptions)
    loss: str | None = None
    """file.py:name or module:name of a function that replaces the method's objective."""
    output_dir: str | None = None
    """The run folder. Unset: runs/ and the command's name."""
    overwrite: bool = False
    """Replace an earlier run in output_dir."""
    resume: str | None = None
    """A checkpoint to go on from, or auto for the newest in output_dir."""
    seed: int = ranged(0, 0, 2**32 - 1)
    """Decides the initial weights, the order of the data and the samples, but not the split."""
    format_version: Literal[1] = 1
    """The version of this config format."""

    @property
    def minibatches(self) -> int:
        """The optimizer updates that share a step's records."""
        return 1

    @property
    def thinking(self) -> bool | None:
        """`sampling.thinking`, if the method generates."""
        return None

    @property
    def step_limit(self) -> int | None:
        """The method's own limit on the steps, beside the trainer's."""
        return None

    @property
    def loss_depends_on_microbatches(self) -> bool:
        """Whether splitting a micro-batch would change the step's gradient."""
        return False

    @property
    def needs_reference_model(self) -> bool:
        """During training, beside the policy."""
        return False

    def preset_values(self) -> dict[str, Any]:
        """By dotted name, what a preset puts in place of the defaults."""
        return {}

    def check(self) -> None:
        """Raises UserError if the method's options cannot go together."""

    def method_defaults(self) -> dict[str, Any]:
        """Returns, by dotted name, the method's defaults that depend on other options."""
        return {}
