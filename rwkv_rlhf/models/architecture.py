"""A model's version and sizes: chosen for a new model, or read from the shapes of its weights."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, Self

from rwkv_rlhf.errors import UserError, join_first
from rwkv_rlhf.storage.weights import Weights

# A key pattern for each version. The order matters, as RWKV-7's variants also have all its keys.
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
    """A model's version and sizes."""

    version: int
    vocab_size: int
    layers: int
    width: int
    ffn_width: int
    head_size: int | None = None
    ranks: dict[str, int] = field(default_factory=dict)  # of the low-rank projections, by name
    tuned_state: bool = False  # whether it starts from a learned state
    revision: int | None = None  # of RWKV-5
    log_bonus: bool = False  # early RWKV-5 holds its bonus as a logarithm, under another name
    head_norm_eps: float = 64e-5
    family: str = "RWKV"  # any other family has version 0
    folded_ln0: bool = False  # whether the embeddings are stored with their LayerNorm applied

    def __str__(self) -> str:
        version = f"-{self.version}" + ("" if self.revision is None else f".{self.revision}")
        name = self.family + version if self.version else self.family
        return f"{name}, {self.layers} layers of width {self.width}"

    @property
    def state_bytes(self) -> int:
        """An upper bound on one sequence's state. A transformer's is taken at 1,024 tokens."""
        vectors = 2 + (self.head_size or 2) if self.version else 1024
        return 4 * self.layers * self.width * vectors

    def as_stored(self) -> dict[str, Any]:
        """Returns the fields as a dict, as model folders and checkpoints store them.

        Resuming a run compares these keys, so never rename one.
        """
        return {
            "version": self.version,
            "vocab_size": self.vocab_size,
            "layers": self.layers,
            "width": self.width,
            "ffn_width": self.ffn_width,
            "head_size": self.head_size,
            "ranks": self.ranks,
            "tuned_state": self.tuned_state,
            "revision": self.revision,
            "log_bonus": self.log_bonus,
            "head_norm_eps": self.head_norm_eps,
            "family": self.family,
            **({"folded_ln0": True} if self.folded_ln0 else {}),
        }

    @property
    def heads(self) -> int:
        """The number of heads in a layer. RWKV-4 has no heads, and counts as having one."""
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
        """Returns an architecture for a new model, with the released RWKV models' proportions."""
        if version == 4:
            return cls(version, vocab_size, layers, width, 4 * width)
        if width % head_size:
            raise UserError(
                f"model.width ({width}) must be a multiple of model.head_size ({head_size})."
            )
        if version in (5, 6):
            sizes = (vocab_size, layers, width, 32 * max(round(3.5 * width / 32), 1), head_size)
            return (
                cls(5, *sizes, revision=2)
                if version == 5
                else cls(6, *sizes, {"mix": 32, "decay": 64})
            )
        root = width**0.5
        wanted = {"w": 1.8 * root, "a": 1.8 * root, "v": 1.3 * root, "g": 0.6 * width**0.8}
        ranks = {name: 32 * max(1, round(size / 32)) for name, size in wanted.items()}
        return cls(version, vocab_size, layers, width, 4 * width, head_size, ranks)

    @classmethod
    def infer(cls, weights: Weights) -> Self:
        """Infers the RWKV version and sizes from a state dict with BlinkDL's parameter names."""
        names = "\n".join(weights)
        version = next((name for mark, name in _MARKS.items() if re.search(mark, names)), None)
        if version is None:
            raise UserError(
                f"these are not RWKV weights. The keys are: {join_first(list(weights))}"
            )
        if version not in ("4", "5", "6", "7"):
            raise UserError(f"this is RWKV-{version}. Versions 4 to 7 are supported.")

        def size(name: str, axis: int) -> int:
            if name not in weights or weights[name].ndim <= axis:
                raise UserError(f"the tensor {name} is missing, or has too few axes.")
            return weights[name].shape[axis]

        layers = len(set(re.findall(r"^blocks\.(\d+)\.", names, re.MULTILINE)))
        vocab_size, width, att = size("emb.weight", 0), size("emb.weight", 1), "blocks.0.att."
        shape = cls(int(version), vocab_size, layers, width, size("blocks.0.ffn.key.weight", 0))
        if version == "4":
            return shape
        heads = size(att + {"5": "time_decay", "6": "time_faaaa", "7": "r_k"}[version], 0)
        if width % heads:
            raise UserError(f"its {heads} heads do not divide its width, {width}.")
        shape = replace(shape, head_size=width // heads, tuned_state="time_state" in names)
        if version == "5":
            revision = (
                2 if weights[f"{att}time_decay"].numel() > heads else int("att.gate." in names)
            )
            return replace(shape, revision=revision, log_bonus="time_first" in names)
        if version == "6":
            ranks = {"mix": size(f"{att}time_maa_w2", 1), "decay": size(f"{att}time_decay_w2", 0)}
        else:
            last = f"blocks.{layers - 1}.att."
            ranks = {
                letter: size(f"{last}{letter}1", 1) for letter in ("wavg" if layers > 1 else "wag")
            }
        return replace(shape, ranks=ranks)
