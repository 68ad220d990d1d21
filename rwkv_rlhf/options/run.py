"""The options that every training command has."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from rwkv_rlhf.options.data_sources import DataSource, parse_sources
from rwkv_rlhf.options.validation import Betas, ranged

Schedule = Literal["cosine", "linear", "constant"]
Template = Literal["chat", "bot", "plain"]
Quantization = Literal["nf4"]
Precision = Literal["32-true", "bf16-mixed", "bf16-true", "16-mixed", "bf16", 32, 16]
# A Lightning object: its name, or {class_path: ..., init_args: {...}}.
Component = dict[str, Any] | str

UNCUT_MAX_LENGTH = 1024  # the default of `data.max_length` for a run that cannot cut its batches


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The model to start from."""

    base: str | None = None
    """Model to start from: a weights file, a model folder, a Hugging Face hub id, or
    owner/repo[@revision]/file.pth. If unset, a new model is trained from scratch."""
    state: str | None = None
    """Path of a .pth file from state tuning, whose initial RWKV state is loaded into the model."""
    tokenizer: str | None = None
    """Tokenizer to use: world (RWKV's World tokenizer), bytes, or the path or hub id of a
    tokenizer.json. If unset, the base model's own tokenizer is used, or else world."""
    version: Literal[4, 5, 6, 7] | None = None
    """RWKV architecture version. If unset, it is read from model.base, or is 7 from scratch."""
    layers: int | None = ranged(None, 1)
    """Number of blocks. If unset, it is read from model.base, or is 2 from scratch."""
    width: int | None = ranged(None, 2)
    """Hidden size. If unset, it is read from model.base, or is 128 from scratch."""
    head_size: int | None = ranged(None, 2, 256)
    """Channels per head. If unset, it is read from model.base, or is 64 from scratch."""
    trust_remote_code: bool = False
    """Whether a Hugging Face model that is not RWKV may run the code in its repository."""
    special_tokens: list[str] = field(default_factory=list)
    """Strings to add to the vocabulary, each as one token. The embeddings are resized to fit."""
    vision: str | None = None
    """Vision encoder for image inputs: a Hugging Face model, or scratch for a small untrained one.
    If unset, the base model's own encoder is used, if it has one."""
    image_size: int | None = ranged(None, 8, 2048)
    """Side, in pixels, of the square that images are resized to. If unset, it is the vision
    encoder's own input size, or 64 for a new encoder."""
    image_tokens: int | None = ranged(None, 1)
    """Number of tokens that an image's patches are pooled into. It must be a square number. If
    unset, each patch is one token."""
    trainable: Literal["projector", "language_model", "all"] | None = None
    """Parts of a vision-language model to train: only the projector; the projector and the language
    model (language_model); or also the vision encoder (all). If unset, it is language_model with a
    pretrained encoder, and all otherwise."""
    quantization: Quantization | None = None
    """Format in which an adapter's frozen base is held. nf4 stores the large matrices of each block
    in 4 bits, as QLoRA does. If unset, they are held in the compute type."""
    activation_checkpointing: bool | None = None
    """Whether to use gradient checkpointing, which recomputes each block in the backward pass. It
    takes far less memory and more time. If unset, it is on when 2,048 tokens, or a lower
    data.max_tokens, would not fit in memory without it."""
    kernel: Literal["auto", "triton", "cuda", "cpu", "chunked"] = "auto"
    """Implementation of RWKV's WKV recurrence on the device that trains. auto uses the first of
    triton, cuda, cpu and chunked (plain PyTorch) that works there."""
    compile: bool | None = None
    """Whether to compile the blocks with torch.compile, which makes the first steps slow. If unset,
    RWKV models are compiled on a GPU, except under DeepSpeed ZeRO-3."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How data files are read."""

    columns: dict[str, str | int | None] = field(default_factory=dict)
    """Maps the fields that a command needs to the data's columns, such as {chosen: best}. A value
    is a column's name or number, a nested path such as a.b[0], or null for no column. Fields that
    are not listed are found by their usual names."""
    labels: dict[Any, Literal["first", "second", "tie", "good", "bad"]] = field(
        default_factory=dict
    )
    """Maps the values of the label column to their meaning: which response won (first, second or
    tie), or whether a response is good or bad. For example, {0: first, 1: second}."""
    quoting: bool | None = None
    """Whether double quotes enclose cells in CSV and TSV files; false reads them as plain text. If
    unset, they enclose cells, but a quoted cell that seems to span whole rows is an error."""
    encoding: str | None = None
    """Encoding of text files, such as gbk. If unset, files are read as UTF-8 or UTF-16."""
    foreign_template: Literal["stop", "text"] = "stop"
    """What to do with a prompt that is already formatted with another model's chat template: treat
    it as an invalid record (stop), or read it as ordinary text (text)."""
    on_error: Literal["stop", "skip"] = "stop"
    """What to do with invalid records: stop before any work starts, or list and skip them."""


@dataclass(frozen=True, kw_only=True)
class ChatFormatOptions:
    """How a conversation is formatted for the model. A trained model stores these settings."""

    template: Template | None = None
    """Format that the model sees: User: and Assistant: turns (chat), the User✿…✿ turns of newer G1
    models (bot), or a prompt with no roles followed directly by its response (plain). If unset, it
    is the model's own, or else plain. Data with roles makes it chat in place of plain."""
    chat_template: str | None = None
    """Path of a Jinja chat template. If unset, the model's own template is used."""
    drop_earlier_reasoning: bool | None = None
    """Whether to remove the <think> blocks from assistant turns before the last user message. If
    unset, the model's stored setting is used, or else false."""


@dataclass(frozen=True, kw_only=True)
class DataOptions(ChatFormatOptions, ReadOptions):
    """The data and how it is batched."""

    train: list[DataSource] = field(default_factory=list)
    """Training data: files, glob patterns, saved datasets or hub ids. NAME#PART selects a
    spreadsheet's sheet, or a dataset's split or subset/split. A source may also be given as {path:
    a.jsonl, weight: 3, columns: {...}}, whose columns replace data.columns. With no weights, the
    sources are joined. Otherwise a source's share of the records in training is its weight, 1 by
    default, over the sum of the weights."""
    val: list[DataSource] = field(default_factory=list)
    """Validation data, in the same forms as data.train, though weights have no effect. Each of
    several sources also gets its own metrics, such as val/NAME/loss, where NAME is the file's stem.
    If unset, data.val_fraction of the training data is held out, and no prompt is in both sets."""
    val_fraction: float = ranged(0.05, 0, 0.5)
    """Fraction of the training data to hold out if data.val is unset. 0 turns validation off."""
    template_version: Literal[1, 2] | None = None
    """Version of the built-in templates. Version 2 ends a chat reply with a blank line, and moves a
    plain prompt's trailing spaces to the response; version 1 does neither. If unset, it is 2, or
    the version that a resumed run started with."""
    max_length: int | None = ranged(None, 4)
    """Length, in tokens, to which a prompt plus one response is truncated. Prompts are truncated
    from the left. In ppo, grpo and distill, sampling.max_new_tokens of them are reserved for the
    reply. If unset, an RWKV model truncates nothing, and a record of over 2,000,000 tokens is
    invalid. For transformers, LOMO and rm.padding embed, it is then 1,024."""
    batch_size: int = ranged(16, 1)
    """Number of dataset records per device and gradient accumulation step. One training step uses
    batch_size x trainer.accumulate_grad_batches x devices records. In rm and dpo, a record is a
    prompt with all its responses. In ppo, grpo and distill, it is one prompt, however many replies
    are sampled for it (TRL's GRPO counts the replies). Micro-batches are sized by data.max_tokens,
    so a single one may hold more or fewer records than batch_size."""
    max_tokens: int | None = ranged(None, 0)
    """Maximum number of tokens in one forward and backward pass, which bounds the memory. A step is
    split into micro-batches, and with RWKV a larger record or group is cut into chunks, with exact
    gradients. 0 means no limit. If unset, it is chosen from the free memory, and is at most 8,192
    on a CPU."""
    cache_dir: str | None = None
    """Folder in which tokenised data is cached. If unset, it is ~/.cache/rwkv_rlhf/data."""

    def __post_init__(self) -> None:
        parse_sources(self.train, "data.train")
        parse_sources(self.val, "data.val")


@dataclass(frozen=True, kw_only=True)
class OptimOptions:
    """The optimizer and the learning rate schedule."""

    name: str = "adamw"
    """Optimizer to use: adamw, adamw_8bit (AdamW with 8-bit states, from bitsandbytes), sgd, lomo,
    adalomo, or a class such as torch.optim.Adafactor."""
    args: dict[str, Any] = field(default_factory=dict)
    """Additional keyword arguments for the optimizer's constructor."""
    lr: float | None = ranged(None, 0)
    """Peak learning rate. If unset, it is chosen by method, optimizer and adapter. For full
    fine-tuning with AdamW it is 1e-5 (sft, rm, distill), 3e-6 (ppo, grpo) or 1e-6 (dpo, kto). LoRA
    uses 10 times that, state tuning 1,000 times, and training from scratch 5e-4."""
    betas: Betas = (0.9, 0.99)
    """Adam's beta1 and beta2, the decay rates of its two moment estimates."""
    eps: float = ranged(1e-8, 0, exclusive=True)
    """Adam's epsilon, which is added to the update's denominator."""
    weight_decay: float = ranged(0.0, 0)
    """Weight decay. It applies only to weight matrices, not to biases, norms or other vectors."""
    layerwise_lr: bool = True
    """Whether to use RWKV-LM's per-parameter learning rates: 2 times optim.lr for the time_decay
    and w0 parameters, and 3 times for time_first."""
    my_pile_stage: int = 0
    """RWKV-LM's option of the same name. At 2, optim.layerwise_lr gives the time_mix, time_decay
    and time_first parameters 5 times optim.lr. Other values have no effect."""
    schedule: Schedule = "cosine"
    """Shape of the learning rate schedule after the warm-up."""
    warmup: float = ranged(0.1, 0)
    """Length of the learning rate warm-up: a fraction of the run if below 1, else in steps."""
    final_lr_ratio: float = ranged(0.0, 0, 1)
    """Learning rate at the end of the schedule, as a fraction of the peak learning rate."""


@dataclass(frozen=True, kw_only=True)
class TrainerOptions:
    """The Lightning Trainer.

    A step is an optimizer update, or an iteration of ppo, grpo or distill.
    """

    max_steps: int | None = ranged(None, -1)
    """Maximum number of training steps. If unset or -1, the steps are not limited by this
    option."""
    max_epochs: int | None = ranged(None, -1)
    """Maximum number of passes over the training data. An epoch of weighted sources draws as many
    records as they hold together. If no limit on epochs, steps or iterations is set, the run lasts
    one epoch."""
    accelerator: str = "auto"
    """Type of device to train on: auto, cpu, cuda or mps."""
    devices: int | list[int] | Literal["auto"] = "auto"
    """Devices to use on each node: their number, a list of GPU indices, or auto."""
    num_nodes: int | None = ranged(None, 1)
    """Number of machines to train on. If unset, it is as many as torchrun or SLURM started."""
    strategy: str = "auto"
    """Distributed training strategy: auto, ddp, fsdp, deepspeed_stage_N (N is 1, 2 or 3),
    deepspeed_stage_N_offload (N is 2 or 3), or the path of a DeepSpeed JSON config."""
    precision: Precision | None = None
    """Floating-point precision of training, by Lightning's names. If unset, it is bf16-mixed on a
    GPU that supports bf16, and 32-true elsewhere."""
    tf32: bool | None = None
    """Whether float32 matrix multiplications may use TF32. If unset, they do if the GPU has it."""
    accumulate_grad_batches: int = ranged(1, 1)
    """Number of gradient accumulation steps: each device takes this many batches of data.batch_size
    records in one training step. Batches that fit in data.max_tokens together run as one pass."""
    gradient_clip_val: float | None = ranged(1.0, 0)
    """Maximum gradient norm, for gradient clipping. 0 turns clipping off."""
    val_check_interval: int | float = ranged(1.0, 0, exclusive=True)
    """How often to validate: an integer counts steps, and a float is a fraction of an epoch."""
    log_every_n_steps: int = ranged(10, 1)
    """Logging interval, in steps. Each row of metrics.csv holds the means over one interval, and
    the first step has a row of its own."""
    logger: list[Component] | Component | None = None
    """Loggers to use in addition to metrics.csv: tensorboard, wandb, mlflow, comet, csv, or a
    Lightning logger given as {class_path: ..., init_args: {...}}."""
    callbacks: list[Component] | Component | None = None
    """Lightning callbacks, such as EarlyStopping, each as {class_path: ..., init_args: {...}}."""
    profiler: Component | None = None
    """Lightning profiler: simple, advanced, pytorch, or {class_path: ..., init_args: {...}}. If
    unset, the run is not profiled."""
    enable_progress_bar: bool = True
    """Whether to show a progress bar during training."""


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions:
    """Checkpoints to resume from. One is also written at the end, and on Ctrl-C."""

    every: int = ranged(500, 1)
    """Number of training steps between checkpoints."""
    keep: int = ranged(2, 1)
    """Number of most recent checkpoints to keep. Older ones are deleted."""
    keep_best: bool = True
    """Whether to also save and keep the checkpoint with the best validation metric."""
    monitor: str | None = None
    """Validation metric that decides the best checkpoint, such as val/accuracy. If higher or lower
    may be better, add :max or :min, as in val/kl:min. If unset, it is val/objective in ppo and
    grpo, val/accuracy for a reward model trained on preferences, and otherwise val/loss."""


@dataclass(frozen=True, kw_only=True)
class AdapterOptions:
    """Parameter-efficient fine-tuning, with the base model's weights frozen."""

    kind: Literal["lora", "state"] | None = None
    """Adapter to train while the model's weights stay frozen: lora, or state for RWKV's initial
    state (state tuning). If unset, all weights are trained, unless adapter.path is set."""
    rank: int = ranged(16, 1)
    """Rank of the LoRA matrices (PEFT's r)."""
    alpha: int = ranged(32, 1)
    """LoRA's scaling parameter. The low-rank update is multiplied by alpha / rank."""
    targets: list[str] = field(default_factory=list)
    """Layers to apply LoRA to, given by the ends of their names, such as att.key. If unset, all
    linear layers in the blocks are adapted."""
    path: str | None = None
    """Saved LoRA adapter to continue training, with its stored rank, alpha and targets. model.base
    must be the model that it was trained on. If unset, no adapter is loaded."""

    @property
    def trained_kind(self) -> str | None:
        """Returns the kind of adapter that the run trains, which is LoRA if `path` is set."""
        return "lora" if self.path else self.kind


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options of a training run. Each method's subclass adds its own group of options."""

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
        "model.quantization",
        "optim.lr",
        "data.batch_size",
        "data.max_tokens",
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
    """Custom loss function that replaces the method's objective, as file.py:name or module:name. If
    unset, the method's own loss is used."""
    output_dir: str | None = None
    """Folder for the checkpoints, logs and final model. If unset, it is runs/COMMAND."""
    overwrite: bool = False
    """Whether to delete and replace an earlier run in output_dir."""
    resume: str | None = None
    """Checkpoint folder to resume training from, or auto for the newest valid checkpoint in
    output_dir, if there is one. If unset, a new run starts."""
    seed: int = ranged(0, 0, 2**32 - 1)
    """Random seed for weight initialisation, data order and sampling. It does not change which
    records are held out for validation."""
    format_version: Literal[1] = 1
    """Version of the config file format. A run stores it in config.yaml; you need not set it."""

    @property
    def minibatches(self) -> int:
        """Returns the number of optimizer updates among which a step's records are divided."""
        return 1

    @property
    def thinking(self) -> bool | None:
        """Returns `sampling.thinking`, or None if the method does not generate."""
        return None

    @property
    def step_limit(self) -> int | None:
        """Returns the method's own limit on steps, which applies beside the trainer's, or None."""
        return None

    @property
    def loss_depends_on_microbatches(self) -> bool:
        """Returns whether a step's gradient depends on which records share a micro-batch."""
        return False

    @property
    def needs_reference_model(self) -> bool:
        """Returns whether a reference model must be available beside the policy during training."""
        return False

    @property
    def offloads_rewards(self) -> bool:
        """Returns whether reward models are on the device only while they score."""
        return False

    @property
    def keeps_last_good_weights(self) -> bool:
        """Returns whether a run keeps a copy of its weights, to save if it passes its KL limit."""
        return False

    def preset_values(self) -> dict[str, Any]:
        """Returns the option values, by dotted name, with which a preset replaces the defaults."""
        return {}

    def check(self) -> None:
        """Raises UserError if the method's options conflict with each other."""

    def reply_lengths(self, thinks: bool) -> dict[str, Any]:
        """Returns, by dotted name, the options that depend on whether the policy thinks."""
        return {}

    def method_defaults(self) -> dict[str, Any]:
        """Returns, by dotted name, the method's defaults that depend on other options."""
        return {}
