"""One RWKV model for every version."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch
from beartype import beartype
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rwkv_rlhf.backbone import v4, v7
from rwkv_rlhf.backbone.adapters import Adapter
from rwkv_rlhf.backbone.architecture import Architecture
from rwkv_rlhf.backbone.heads import LanguageHead
from rwkv_rlhf.backbone.layers import Block, Depth, LayerState, orthogonal
from rwkv_rlhf.backbone.layouts import backbone_weights, fitted
from rwkv_rlhf.backbone.parameters import owned
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.packing import PackedBatch, pack_rows
from rwkv_rlhf.storage.locate import locate
from rwkv_rlhf.storage.model_folder import ADAPTER, load_tokenizer, read_codec, writing_model
from rwkv_rlhf.storage.weights import Weights, read_weights
from rwkv_rlhf.text import Codec, ExtendedTokenizer, Tokenizer

_VERSIONS = {4: v4, 7: v7}

State = list[LayerState]


class RWKV(nn.Module):
    """An RWKV language model, with BlinkDL's parameter names."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.codec: Codec | None = None
        self.adapter: Adapter | None = None
        self.activation_checkpointing = False

        vocab_size, width, layers = architecture.vocab_size, architecture.width, architecture.layers
        mixers = _VERSIONS[architecture.version]
        # Tiny, so that training soon outweighs the noise. `ln0` brings it back to scale.
        table = torch.empty(vocab_size, width).uniform_(-1e-4, 1e-4)
        self.emb = nn.Embedding.from_pretrained(table, freeze=False)
        self.blocks = nn.ModuleList(
            Block(
                width,
                mixers.TimeMix(architecture, Depth(layer, layers)),
                mixers.ChannelMix(architecture, Depth(layer, layers)),
                first=layer == 0,
            )
            for layer in range(layers)
        )
        self.ln_out = nn.LayerNorm(width)
        self.head = LanguageHead(width, vocab_size, bias=False, device="meta")
        gain = 0.5 * math.sqrt(max(vocab_size / width, 1))
        self.head.weight = orthogonal(vocab_size, width, gain)

    @classmethod
    @beartype
    def from_pretrained(cls, source: str | Path, *, tokenizer: str | None = None) -> "RWKV":
        """Loads a file, a folder, a hub id, or a hub id and file, in fp32 on the CPU.

        The version and sizes are inferred. So is the tokenizer, unless you name one: world,
        bytes, or the path or hub id of a `tokenizer.json`.
        """
        return owned(cls.mapped(source, tokenizer))

    @classmethod
    def mapped(cls, source: str | Path, tokenizer: str | None = None) -> "RWKV":
        """The weights stay in their file, in its dtype, and take no memory until copied."""
        path = locate(source)
        weights = backbone_weights(read_weights(path))
        try:
            with torch.device("meta"):
                model = cls(Architecture.infer(weights))
            weights = fitted(weights, model)
        except UserError as error:
            raise UserError(f"Cannot load {source}: {error}") from error
        model.load_state_dict(weights, assign=True)
        model.codec = read_codec(path, model.architecture.vocab_size)
        if tokenizer or model.codec:
            model.use_tokenizer(load_tokenizer(tokenizer) if tokenizer else model.text.tokenizer)
        return model

    @beartype
    def save_pretrained(self, folder: str | Path) -> None:
        """Writes a model folder. It may replace an earlier one, but nothing else."""
        self.write(Path(folder), self.state_dict())

    def write(self, folder: Path, weights: Weights, **config: object) -> None:
        """`weights` are this model's, or those of one that holds it."""
        merged = self.merged(weights)
        shape = replace(self.architecture, tuned_state=any("time_state" in x for x in merged))
        with writing_model(
            folder, merged, self.codec, {"architecture": asdict(shape)} | config
        ) as at:
            if self.adapter:
                self.adapter.write(
                    at / ADAPTER, weights, self.codec.template if self.codec else None
                )

    def merged(self, weights: Weights) -> Weights:
        return self.adapter.merged(weights) if self.adapter else weights

    def add_tokens(self, texts: Sequence[str]) -> None:
        """New tokens start as the mean of the old, so they take almost no probability."""
        old = self.text.tokenizer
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
        if tokenizer.size > self.architecture.vocab_size:
            raise UserError(
                f"The tokenizer ({tokenizer.name}) has {tokenizer.size:,} tokens, and the model "
                f"only {self.architecture.vocab_size:,}. Name the one that it was trained with."
            )
        self.codec = Codec(tokenizer, self.codec.template if self.codec else None)

    @property
    def device(self) -> torch.device:
        return self.ln_out.weight.device

    @property
    def text(self) -> Codec:
        if self.codec is None:
            raise UserError(
                f"The model came with no tokenizer, and its {self.architecture.vocab_size:,} "
                "tokens do not tell which it is. Name it with --model.tokenizer, or tokenizer= in "
                "Python. Pile models use EleutherAI/gpt-neox-20b."
            )
        return self.codec

    @beartype
    def forward(self, tokens: Tensor) -> Tensor:
        """[batch, time] -> [batch, time, vocab]"""
        self.check_tokens(tokens)
        logits: Tensor = self.head(self.hidden(pack_rows(tokens))[0])
        return logits.view(*tokens.shape, -1)

    def hidden(
        self, batch: PackedBatch, state: State | None = None, extra: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """Each token's last hidden vector, and each segment's final state.

        `state` has a row for each stem. `extra`, [tokens, width], is added to the embeddings.
        """
        x = self.emb(batch.tokens)
        x = x if extra is None else x + extra.to(x.dtype)
        v_first, finals = None, []
        for block, initial in zip(self.blocks, state or self._empty(batch.stems, x), strict=True):
            if self.activation_checkpointing and torch.is_grad_enabled():
                # The reentrant kind loses gradients, in silence, when the embedding is frozen.
                x, v_first, final = checkpoint(
                    block, x, v_first, batch, initial, not state, use_reentrant=False
                )
            else:
                x, v_first, final = block(x, v_first, batch, initial, not state)
            finals.append(final)
        return self.ln_out(x), finals

    @staticmethod
    def select(state: State, rows: Tensor) -> State:
        """Forks the rows that are named twice, and drops those that are not named."""
        return [LayerState._make(x.index_select(0, rows) for x in layer) for layer in state]

    def check_tokens(self, tokens: Tensor) -> None:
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

    def _empty(self, stems: int, like: Tensor) -> State:
        wkv = _VERSIONS[self.architecture.version].empty_state(self.architecture, like.device)
        shift = like.new_zeros(stems, self.architecture.width)
        return [LayerState(shift, wkv.expand(stems, *wkv.shape), shift)] * len(self.blocks)
