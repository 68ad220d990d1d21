"""What the methods know of a language model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from beartype import beartype
from torch import Tensor, nn

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models.adapters import Adapter
from rwkv_rlhf.models.architecture import Architecture
from rwkv_rlhf.models.compilation import BlockCompiler
from rwkv_rlhf.models.heads import LanguageHead
from rwkv_rlhf.models.rwkv.weight_names import vision_weights
from rwkv_rlhf.models.vision.model import Vision
from rwkv_rlhf.packing import PackedBatch, pack_rows
from rwkv_rlhf.storage.model_folder import ADAPTER, model_files, read_config, writing_model
from rwkv_rlhf.storage.weights import Weights
from rwkv_rlhf.text import ChatFormat, ExtendedTokenizer, Tokenizer

State = Any
"""What a backbone remembers of some texts, a row for each. Its layout is that backbone's own."""


class Backbone(nn.Module, ABC):
    """A language model that computes a `PackedBatch`, with its chat format."""

    emb: nn.Embedding
    head: LanguageHead
    blocks: nn.ModuleList

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self._chat_format: ChatFormat | None = None
        self.vision: Vision | None = None
        self.adapter: Adapter | None = None
        self.activation_checkpointing = False
        self.remote_code_files: dict[str, bytes] = {}  # that its folder needs, beside ours
        # `probe_logits` before this run, thinned out. By them `export` tells what rounding loses.
        self.starting_logits: list[float] | None = None

    @abstractmethod
    def hidden_states(
        self, batch: PackedBatch, state: State | None = None, extra: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """Each token's last hidden vector, and each segment's final state.

        `state` has a row for each root. `extra`, [tokens, width], is added to the embeddings.
        """

    @abstractmethod
    def prepare_kernel(self, dtype: torch.dtype, device: torch.device) -> str:
        """Builds what mixes the tokens there, and describes it."""

    def embed(self, batch: PackedBatch, extra: Tensor | None) -> Tensor:
        """[tokens, width]: what the first block reads."""
        x: Tensor = self.emb(batch.tokens)
        x = self.vision.fill(x, batch.images) if self.vision else x
        return x if extra is None else x + extra.to(x.dtype)

    def attach_vision(self, vision: Vision) -> None:
        """From now on, its prompts may hold images."""
        self.vision = vision
        if self.has_tokenizer:
            self.chat_format = self.chat_format

    def load_vision(self, path: Path, stored: Weights) -> None:
        """Whatever of it the model folder holds, whose weights those are."""
        settings, weights = read_config(path).get("vision"), vision_weights(stored)
        try:
            if settings:
                self.attach_vision(Vision.from_stored(settings, weights, self.architecture.width))
            elif weights:
                raise UserError("only a model folder says how to read its vision encoder")
        except UserError as error:
            raise UserError(f"Cannot load {path}: {str(error).rstrip('.')}.") from error

    def transformers_config(self) -> dict[str, Any]:
        """What another library needs in `config.json` to read our model folder."""
        return {}

    def autocast_weight_names(self) -> set[str]:
        """The parameters that autocast casts in every pass."""
        layers = (name for name, module in self.named_modules() if isinstance(module, nn.Linear))
        return {f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")}

    def compile_blocks(self) -> None:
        """With `torch.compile`, for batches of any size."""
        BlockCompiler().compile(self.blocks)

    @beartype
    def save_pretrained(self, folder: str | Path) -> None:
        """Writes a model folder. It may replace an earlier one, but nothing else."""
        self.write(Path(folder), self.state_dict())

    def write(self, folder: Path, weights: Weights, **config: object) -> None:
        """`weights` are this model's, or those of one that holds it."""
        merged = self.merge_weights(weights)
        with writing_model(folder, merged, self.model_files(merged, **config)) as staged:
            if self.adapter:
                chat_format = self.chat_format.as_stored() if self.has_tokenizer else {}
                self.adapter.write(staged / ADAPTER, weights, chat_format | config)

    def model_files(self, weight_names: Iterable[str], **config: object) -> dict[str, bytes]:
        """The files of a model folder with those weights, all but the weights themselves."""
        tuned_state = any("time_state" in name for name in weight_names)
        architecture = replace(self.architecture, tuned_state=tuned_state).as_stored()
        config = self.transformers_config() | {"architecture": architecture} | config
        config |= {"vision": self.vision.as_stored()} if self.vision else {}
        config |= {"starting_logits": self.starting_logits} if self.starting_logits else {}
        return model_files(self._chat_format, config) | self.remote_code_files

    def merge_weights(self, weights: Weights) -> Weights:
        """With any adapter merged in."""
        return self.adapter.merge_weights(weights) if self.adapter else weights

    def load_tuned_state(self, source: str | Path) -> None:
        """Takes its initial state from a file that holds only that, as state tuning writes it."""
        raise UserError(f"{source} is a state for RWKV, and the model is {self.architecture}.")

    def add_tokens(self, texts: Sequence[str]) -> None:
        """New tokens start as the mean of the old, so they take almost no probability."""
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
        """Keeps the template. Raises UserError if the tokenizer is larger than the model."""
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
        """Of the weights."""
        return self.emb.weight.device

    @property
    def has_tokenizer(self) -> bool:
        """False for bare weights whose vocabulary does not tell which tokenizer they need."""
        return self._chat_format is not None

    @property
    def chat_format(self) -> ChatFormat:
        """The tokenizer and the template. Raises if the model has no tokenizer."""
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

    @beartype
    def forward(self, tokens: Tensor) -> Tensor:
        """[batch, time] -> [batch, time, vocab]"""
        self.check_tokens(tokens)
        logits: Tensor = self.head(self.hidden_states(pack_rows(tokens))[0])
        return logits.view(*tokens.shape, -1)

    def check_tokens(self, tokens: Tensor) -> None:
        """Raises UserError unless they are [batch, time] ids within the vocabulary."""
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
