"""The interface through which training methods and generation use a language model."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from rwkv_rlhf.distributed.sharding import is_sharded
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models.adapters import Adapter
from rwkv_rlhf.models.architecture import Architecture
from rwkv_rlhf.models.compilation import BlockCompiler
from rwkv_rlhf.models.heads import LanguageHead
from rwkv_rlhf.models.merged_adapter import MergedAdapter
from rwkv_rlhf.models.rwkv.weight_names import REWARD_KEYS, vision_weights
from rwkv_rlhf.models.vision.model import Vision
from rwkv_rlhf.packing import PackedBatch, pack_rows
from rwkv_rlhf.storage.model_folder import (
    ADAPTER,
    WEIGHTS,
    WEIGHTS_BESIDE_BASE,
    model_files,
    read_config,
    writing_model,
)
from rwkv_rlhf.storage.weights import Weights
from rwkv_rlhf.support.arguments import checked
from rwkv_rlhf.text import ChatFormat, ExtendedTokenizer, Tokenizer

State = Any
"""A backbone's recurrent state or key-value cache, with one row for each sequence."""


class Chunking(NamedTuple):
    """Says how a model's batches are cut into chunks."""

    max_tokens: int | None = None  # in one pass; None cuts nothing
    in_lockstep: bool = False  # whether each pass has collectives, so all ranks need as many


class Backbone(nn.Module, ABC):
    """The base class of language models that run on a `PackedBatch`.

    It also holds the model's chat format, and any adapter or vision encoder.
    """

    emb: nn.Embedding
    head: LanguageHead
    blocks: nn.ModuleList
    has_fixed_state: ClassVar[bool]  # whose size does not grow, so that training can cut a batch

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self._chat_format: ChatFormat | None = None
        self.vision: Vision | None = None
        self.adapter: Adapter | None = None
        self.merged_adapter: MergedAdapter | None = None  # of earlier runs, within the weights
        self.lacks_its_adapter = False  # whether its folder has lost the files that describe that
        self.trained_in: str | None = None  # the name of the dtype in which its last run computed
        self.origin: tuple[str, str] | None = None  # a run's `model.base`, and its digest
        self.activation_checkpointing = False
        self.chunking = Chunking()
        self.remote_code_files: dict[str, bytes] = {}  # custom model code, saved with the model
        # A sample of `probe_logits` from before training. `export` uses it to measure how much of
        # the trained change is lost to rounding.
        self.starting_logits: list[float] | None = None

    @abstractmethod
    def hidden_states(
        self, batch: PackedBatch, state: State | None = None, extra: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """Returns each token's last-layer hidden state, and each segment's final state.

        `state` is the initial state, with one row for each root of the batch. `extra`, of shape
        [tokens, width], is added to the input embeddings.
        """

    @abstractmethod
    def split_state(self, state: State, rows: Sequence[int]) -> list[State]:
        """Returns the states of single segments, each copied out of a batch's final state."""

    @abstractmethod
    def continue_from(
        self, batch: PackedBatch, starts: Sequence[State | None]
    ) -> tuple[PackedBatch, State | None]:
        """Returns the arguments of `hidden_states` with which each root continues from its start.

        A start is a result of `split_state`, or None for a root that begins a text.
        """

    @abstractmethod
    def prepare_kernel(self, dtype: torch.dtype, device: torch.device) -> str:
        """Builds the WKV or attention kernel for a dtype and device, and describes it in words."""

    def embed(self, batch: PackedBatch, extra: Tensor | None) -> Tensor:
        """Returns the input embeddings, [tokens, width], including any images and `extra`."""
        x: Tensor = self.emb(batch.tokens)
        if torch.is_autocast_enabled(x.device.type) and not is_sharded(self.emb.weight):
            x = x.float()  # the residual stream stays in fp32, though a frozen table is not
        x = self.vision.fill(x, batch.images) if self.vision else x
        return x if extra is None else x + extra.to(x.dtype)

    def attach_vision(self, vision: Vision) -> None:
        """Attaches a vision encoder and projector, so that prompts may contain images."""
        self.vision = vision
        if self.has_tokenizer:
            self.chat_format = self.chat_format

    def load_training_record(self, path: Path) -> None:
        """Notes a model folder's training precision, and any LoRA updates that its weights hold."""
        config, self.merged_adapter = read_config(path), MergedAdapter.read(path)
        self.lacks_its_adapter = config.get("adapter") == "lora" and not self.merged_adapter
        self.trained_in = config.get("trained_in")

    def load_vision(self, path: Path, stored: Weights) -> None:
        """Attaches the vision encoder saved in the model folder `path`, if there is one.

        `stored` is the folder's state dict.
        """
        settings, weights = read_config(path).get("vision"), vision_weights(stored)
        try:
            if settings:
                self.attach_vision(Vision.from_stored(settings, weights, self.architecture.width))
            elif weights:
                raise UserError("it has a vision encoder, which only a model folder can describe")
        except UserError as error:
            raise UserError(f"Cannot load {path}: {str(error).rstrip('.')}.") from error

    def transformers_config(self) -> dict[str, Any]:
        """Returns the `config.json` entries that transformers needs to load the saved model."""
        return {}

    def autocast_weight_names(self) -> set[str]:
        """Returns the names of the parameters that are cast to half precision under autocast."""
        layers = (name for name, module in self.named_modules() if isinstance(module, nn.Linear))
        return {f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")}

    def compile_blocks(self) -> None:
        """Compiles the model's blocks in place with `torch.compile`, for batches of any size."""
        BlockCompiler().compile(self.blocks)

    @checked
    def save_pretrained(self, folder: str | Path) -> None:
        """Saves the model to `folder`, replacing an earlier model there but never other files."""
        self.write(Path(folder), self.state_dict())

    def write(
        self, folder: Path, weights: Mapping[str, Tensor], with_base: bool = True, **config: object
    ) -> None:
        """Saves a model folder with the given weights, merging in any adapter.

        `weights` is the state dict of this model, or of a reward model that wraps it. `config` adds
        entries to `config.json`. Without `with_base`, the folder only names the base, and `weights`
        need only hold the tensors that `differs_from_base` accepts.
        """
        merged, about = self.merge_weights(weights), dict[str, object]()
        if self.adapter:
            about["adapter"] = self.adapter.kind
        if not with_base:
            assert self.origin
            source, digest = self.origin
            relative = os.path.relpath(source, folder)
            about["base"] = {"source": source, "relative_path": relative, "digest": digest}
            merged = {name.removeprefix("rwkv."): tensor for name, tensor in merged.items()}
        files = self.model_files(merged, **config, **about)
        with writing_model(
            folder, merged, files, WEIGHTS if with_base else WEIGHTS_BESIDE_BASE
        ) as staged:
            if self.adapter:
                chat_format = self.chat_format.as_stored() if self.has_tokenizer else {}
                self.adapter.write(staged / ADAPTER, weights, chat_format | config)

    def model_files(self, weight_names: Iterable[str], **config: object) -> dict[str, bytes]:
        """Returns the contents of every file of a model folder except the weights, by file name."""
        tuned_state = any("time_state" in name for name in weight_names)
        architecture = replace(self.architecture, tuned_state=tuned_state).as_stored()
        config = self.transformers_config() | {"architecture": architecture} | config
        config |= {"vision": self.vision.as_stored()} if self.vision else {}
        config |= {"starting_logits": self.starting_logits} if self.starting_logits else {}
        config |= {"trained_in": self.trained_in} if self.trained_in else {}
        return model_files(self._chat_format, config) | self.remote_code_files

    def merge_weights(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Returns `weights` with the adapter merged in, or unchanged if there is no adapter."""
        return self.adapter.merge_weights(weights) if self.adapter else weights

    def load_tuned_state(self, source: str | Path) -> None:
        """Loads the model's initial recurrent state from a file that state tuning wrote.

        Only RWKV supports this, and other backbones raise UserError.
        """
        raise UserError(f"{source} is a state for RWKV, and the model is {self.architecture}.")

    def add_tokens(self, texts: Sequence[str]) -> None:
        """Adds tokens to the tokenizer, the embeddings and the language head.

        Each new row starts as the mean of the existing rows, so a new token gets almost no
        probability.
        """
        old = self.chat_format.tokenizer
        new = ExtendedTokenizer(old, texts)
        size = max(new.size, self.architecture.vocab_size)  # spare rows are used first
        for layer in (self.emb, self.head):
            rows = layer.weight.detach()
            fresh = rows[: old.size].mean(0).expand(new.size - old.size, -1)
            layer.weight = nn.Parameter(torch.cat([rows[: old.size], fresh, rows[new.size :]]))
        self.emb.num_embeddings = self.head.out_features = size
        self.architecture = replace(self.architecture, vocab_size=size)
        self.use_tokenizer(new)

    def use_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Replaces the tokenizer, and keeps the chat template.

        Raises UserError if the tokenizer has more tokens than the model's vocabulary.
        """
        if tokenizer.size > self.architecture.vocab_size:
            raise UserError(
                f"The tokenizer ({tokenizer.name}) has {tokenizer.size:,} tokens, and the model "
                f"only {self.architecture.vocab_size:,}. Name the one that it was trained with."
            )
        self.chat_format = (
            replace(self.chat_format, tokenizer=tokenizer)
            if self.has_tokenizer
            else ChatFormat(tokenizer)
        )

    @property
    def device(self) -> torch.device:
        """The device that holds the model's weights."""
        return next(self.emb.parameters()).device  # reading `weight` would make ZeRO-3 gather it

    @property
    def has_tokenizer(self) -> bool:
        """Whether the model has a tokenizer.

        It has none if its weights came without one, and the vocabulary size does not identify one.
        """
        return self._chat_format is not None

    @property
    def chat_format(self) -> ChatFormat:
        """The model's tokenizer and chat template. Raises UserError if it has no tokenizer."""
        if self._chat_format is None:
            raise UserError(
                f"The model came with no tokenizer, and its {self.architecture.vocab_size:,} "
                "tokens do not tell which it is. Name it with --model.tokenizer, or tokenizer= in "
                "Python. Pile models use EleutherAI/gpt-neox-20b."
            )
        return self._chat_format

    @chat_format.setter
    def chat_format(self, chat_format: ChatFormat) -> None:
        image_tokens = self.vision.tokens if self.vision else 0
        if chat_format.image_tokens != image_tokens:
            chat_format = replace(chat_format, image_tokens=image_tokens)
        self._chat_format = chat_format

    @checked
    def forward(self, tokens: Tensor) -> Tensor:
        """Returns logits of shape [batch, time, vocab] for token ids of shape [batch, time]."""
        self.check_tokens(tokens)
        logits: Tensor = self.head(self.hidden_states(pack_rows(tokens))[0])
        return logits.view(*tokens.shape, -1)

    def check_tokens(self, tokens: Tensor) -> None:
        """Raises UserError unless `tokens` holds [batch, time] ids within the vocabulary."""
        if tokens.ndim != 2 or not tokens.numel() or tokens.is_floating_point():
            raise UserError(
                f"Expected token ids of shape [batch, time], and got {tokens.dtype} of shape "
                f"{list(tokens.shape)}."
            )
        low, high = map(int, tokens.aminmax())
        if low < 0 or high >= self.architecture.vocab_size:
            raise UserError(
                f"Token ids run from {low} to {high}, and the model has "
                f"{self.architecture.vocab_size:,}. Is the tokenizer the right one?"
            )


def differs_from_base(name: str, parameter: Tensor) -> bool:
    """Returns whether an adapter run must save the parameter, because its base may lack it."""
    return parameter.requires_grad or name in REWARD_KEYS or name.endswith(".time_state")
