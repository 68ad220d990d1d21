"""A model's version and sizes: chosen for a new model, or read from the shapes of its weights."""

import re
from dataclasses import dataclass, field
from typing import Self

from rwkv_rlhf.errors import UserError, some
from rwkv_rlhf.storage.weights import Weights

# In this order: the later RWKV-7 variants hold all of its keys too.
_MARKS = {
    r"\.qkv\.": "7b",
    r"ffn\.s_emb": "7a",
    r"ffn\.enn\.": "8",
    r"att\.r_k": "7",
    r"att\.time_maa_x": "6",
    r"att\.(gate|ln_x)\.": "5",
    r"att\.time_first": "4",
}


@dataclass(frozen=True)
class Architecture:
    version: int
    vocab_size: int
    layers: int
    width: int
    ffn_width: int
    head_size: int | None = None
    ranks: dict[str, int] = field(default_factory=dict)  # of the low-rank pairs, by their name
    tuned_state: bool = False  # whether it starts from a learned state

    def __str__(self) -> str:
        return f"RWKV-{self.version}, {self.layers} layers of width {self.width}"

    @property
    def heads(self) -> int:
        return self.width // (self.head_size or self.width)

    @classmethod
    def new(
        cls,
        vocab_size: int,
        version: int = 7,
        layers: int = 2,
        width: int = 128,
        head_size: int = 64,
    ) -> Self:
        """With the proportions of the released models."""
        if version == 4:
            return cls(version, vocab_size, layers, width, 4 * width)
        if width % head_size:
            raise UserError(
                f"model.width ({width}) must be a multiple of model.head_size ({head_size})."
            )
        root = width**0.5
        wanted = {"w": 1.8 * root, "a": 1.8 * root, "v": 1.3 * root, "g": 0.6 * width**0.8}
        ranks = {name: 32 * max(1, round(size / 32)) for name, size in wanted.items()}
        return cls(version, vocab_size, layers, width, 4 * width, head_size, ranks)

    @classmethod
    def infer(cls, weights: Weights) -> Self:
        """From weights under BlinkDL's names."""
        names = "\n".join(weights)
        version = next((name for mark, name in _MARKS.items() if re.search(mark, names)), None)
        if version is None:
            raise UserError(f"these are not RWKV weights. The keys are: {some(list(weights))}")
        if version not in ("4", "7"):
            raise UserError(f"this is RWKV-{version}. Versions 4 and 7 are supported.")

        def size(name: str, axis: int) -> int:
            if name not in weights or weights[name].ndim != 2:
                raise UserError(f"the matrix {name} is missing.")
            return weights[name].shape[axis]

        layers = len(set(re.findall(r"^blocks\.(\d+)\.", names, re.MULTILINE)))
        common = (layers, size("emb.weight", 1), size("blocks.0.ffn.key.weight", 0))
        if version == "4":
            return cls(4, size("emb.weight", 0), *common)
        ranks = {
            x: size(f"blocks.{layers - 1}.att.{x}1", 1) for x in ("wavg" if layers > 1 else "wag")
        }
        return cls(
            7,
            size("emb.weight", 0),
            *common,
            size("blocks.0.att.r_k", 1),
            ranks,
            "time_state" in names,
        )
