"""The RWKV language model, as one class for versions 4 to 7."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.kernels import choose_backend
from rwkv_rlhf.models.architecture import Architecture
from rwkv_rlhf.models.base import Backbone
from rwkv_rlhf.models.heads import LanguageHead
from rwkv_rlhf.models.merged_adapter import read_model_weights
from rwkv_rlhf.models.parameters import materialize
from rwkv_rlhf.models.rwkv import v4, v5, v6, v7
from rwkv_rlhf.models.rwkv.layers import Block, Depth, LayerState, MatrixMixer, orthogonal
from rwkv_rlhf.models.rwkv.weight_names import backbone_weights, infer_architecture, match_weights
from rwkv_rlhf.packing import PackedBatch
from rwkv_rlhf.storage.locate import locate
from rwkv_rlhf.storage.model_folder import load_tokenizer, read_chat_format
from rwkv_rlhf.storage.weights import Weights, read_weights
from rwkv_rlhf.support.arguments import checked

_VERSIONS = {4: v4, 5: v5, 6: v6, 7: v7}
# Weights that stay in fp32: those of the residual stream, of an exponent, or of the state.
_READ_IN_FP32 = re.compile(r"^emb\.|^vision\.|ln0\.|^ln_out\.|time_decay$|time_first|time_state")

State = list[LayerState]


class RWKV(Backbone):
    """An RWKV language model, with BlinkDL's parameter names."""

    has_fixed_state = True

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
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
                first=layer == 0 and not architecture.folded_ln0,
            )
            for layer in range(layers)
        )
        self.ln_out = nn.LayerNorm(width)
        self.head = LanguageHead(width, vocab_size, bias=False, device="meta")
        gain = 0.5 * math.sqrt(max(vocab_size / width, 1))
        self.head.weight = orthogonal(vocab_size, width, gain)

    @classmethod
    @checked
    def from_pretrained(
        cls, source: str | Path, *, tokenizer: str | None = None, state: str | Path | None = None
    ) -> "RWKV":
        """Loads a file, a folder, a hub id, or a hub id and file, in fp32 on the CPU.

        The version and sizes are inferred. So is the tokenizer, unless you name one: world,
        bytes, or the path or hub id of a `tokenizer.json`. `state` names a file from state tuning,
        which sets the model's initial recurrent state.
        """
        model = cls.load_mmap(source, tokenizer)
        if state:
            model.load_tuned_state(state)
        return materialize(model)

    @classmethod
    def load_mmap(cls, source: str | Path, tokenizer: str | None = None) -> "RWKV":
        """Loads an RWKV model with its weights memory-mapped from their file.

        The weights keep the file's dtype, and take no memory until they are copied.
        """
        path = locate(source)
        stored = read_model_weights(path, cls.load_mmap)
        weights = backbone_weights(stored)
        if weights and all(name.endswith(".time_state") for name in weights):
            raise UserError(
                f"{source} holds only a tuned state. Name its base as the model, and this file in "
                "--model.state; or --state for chat and export, or state= in Python."
            )
        try:
            shape = infer_architecture(stored, path)
            if shape.folded_ln0:  # a file may still hold it
                weights = {name: x for name, x in weights.items() if ".ln0." not in name}
            with torch.device("meta"):
                model = cls(shape)
            weights = match_weights(weights, model)
        except UserError as error:
            raise UserError(f"Cannot load {source}: {error}") from error
        model.load_state_dict(weights, assign=True)
        model.load_vision(path, stored)
        model.load_training_record(path)
        if chat_format := read_chat_format(path, model.architecture.vocab_size):
            model.chat_format = chat_format
        if tokenizer or chat_format:
            model.use_tokenizer(
                load_tokenizer(tokenizer) if tokenizer else model.chat_format.tokenizer
            )
        return model

    def load_tuned_state(self, source: str | Path) -> None:
        shape = self.architecture
        if not shape.head_size:
            raise UserError(f"A tuned state needs RWKV-5 or later, and the model is {shape}.")
        stored = backbone_weights(read_weights(locate(source)))
        for mixer in (module for module in self.modules() if isinstance(module, MatrixMixer)):
            mixer.time_state = nn.Parameter(
                torch.empty(shape.heads, shape.head_size, shape.head_size)
            )
        names = {f"blocks.{layer}.att.time_state" for layer in range(shape.layers)}
        try:
            states = match_weights(stored, self, names)
        except UserError as error:
            raise UserError(f"{source} is not a state for {shape}: {error}") from error
        self.load_state_dict(states, strict=False, assign=True)
        self.architecture = replace(shape, tuned_state=True)

    def hidden_states(
        self, batch: PackedBatch, state: State | None = None, extra: Tensor | None = None
    ) -> tuple[Tensor, State]:
        x = self.embed(batch, extra)
        v_first, finals = None, []
        fresh = not state if batch.fresh_roots is None else batch.fresh_roots
        for block, initial in zip(self.blocks, state or self._empty(batch.roots, x), strict=True):
            if self.activation_checkpointing and torch.is_grad_enabled():
                # Reentrant checkpointing silently loses gradients when the embedding is frozen.
                x, v_first, final = checkpoint(
                    block, x, v_first, batch, initial, fresh, use_reentrant=False
                )
            else:
                x, v_first, final = block(x, v_first, batch, initial, fresh)
            finals.append(final)
        return self.ln_out(x), finals

    def split_state(self, state: State, rows: Sequence[int]) -> list[LayerState]:
        """Returns each row's state as one `LayerState`, whose tensors have a leading layer axis."""
        fields = [[layer.unbind() for layer in layers] for layers in zip(*state, strict=True)]
        return [
            LayerState._make(torch.stack([layer[row] for layer in layers]) for layers in fields)
            for row in rows
        ]

    def continue_from(
        self, batch: PackedBatch, starts: Sequence[LayerState | None]
    ) -> tuple[PackedBatch, State | None]:
        like, is_training = next(filter(None, starts), None), torch.is_grad_enabled()
        if not (like or is_training):
            return batch, None
        # In training, every chunk gets a mask and a state that needs a gradient. All then have one
        # graph, which compiles once, and in which sharded ranks gather weights in the same order.
        if is_training or not all(starts):
            shift = like.att_shift if like else torch.empty(0, device=self.device)
            (empty,) = self.split_state(self._empty(1, shift), [0])
            empty = LayerState._make(tensor.requires_grad_(is_training) for tensor in empty)
            fresh = torch.tensor([start is None for start in starts])
            batch = batch._replace(fresh_roots=fresh.to(self.device, non_blocking=True))
            starts = [start or empty for start in starts]
        stacked = (torch.stack(tensors, 1) for tensors in zip(*starts, strict=True))
        return batch, [LayerState._make(layer) for layer in zip(*stacked, strict=True)]

    def unread_weights(self, dtype: torch.dtype) -> Weights:
        """Returns zero tensors for `v0`, `v1` and `v2` of RWKV-7's first layer.

        The model never uses them, but other tools expect them in an exported file. Other versions
        return nothing.
        """
        if self.architecture.version != 7:
            return {}
        width, rank = self.architecture.width, self.architecture.ranks.get("v", 32)
        shapes = {"v0": (1, 1, width), "v1": (width, rank), "v2": (rank, width)}
        return {f"blocks.0.att.{x}": torch.zeros(size, dtype=dtype) for x, size in shapes.items()}

    def autocast_weight_names(self) -> set[str]:
        return {name for name, _ in self.named_parameters() if not _READ_IN_FP32.search(name)}

    def prepare_kernel(self, dtype: torch.dtype, device: torch.device) -> str:
        shape = self.architecture
        operator = 6 if shape.version == 5 else shape.version
        return choose_backend(operator, shape.width // shape.heads, dtype, device).description

    def _empty(self, roots: int, like: Tensor) -> State:
        shape = self.architecture
        if shape.head_size:
            wkv = torch.zeros(shape.heads, shape.head_size, shape.head_size, device=like.device)
        else:  # RWKV-4: a running mean of 0, with a log-weight of nearly -inf
            wkv = torch.zeros(2, shape.width, device=like.device)
            wkv[1] = -1e30
        shift = like.new_zeros(roots, shape.width)
        # Laid out as any other state is, so that a compiled block needs no graph of its own for it.
        wkv = wkv.repeat(roots, *[1] * wkv.ndim)
        return [LayerState(shift, wkv, shift.clone())] * len(self.blocks)
