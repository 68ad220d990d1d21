"""Converts RWKV parameter names between BlinkDL's, transformers' and fla's layouts.

It also checks a state dict against a model.
"""

import re
from collections.abc import Container
from pathlib import Path
from typing import Literal

from torch import Tensor, nn

from rwkv_rlhf.errors import UserError, join_first
from rwkv_rlhf.storage.weights import Weights, read_weights

Layout = Literal["blinkdl", "transformers", "fla"]

# For each layout, maps dot-separated parts of BlinkDL's keys to that layout's names.
_NAMES: dict[Layout, dict[str, str]] = {
    "transformers": {
        "emb": "embeddings",
        "ln0": "pre_ln",
        "att": "attention",
        "ffn": "feed_forward",
        **{
            f"time_mix_{name[0]}": f"time_mix_{name}"
            for name in ("key", "value", "receptance", "gate")
        },
    },
    "fla": {
        "emb": "model.embeddings",
        "ln_out": "model.norm",
        "head": "lm_head",
        "blocks": "model.layers",
        "ln0": "pre_norm",
        "ln1": "attn_norm",
        "ln2": "ffn_norm",
        "ln_x": "g_norm",
        **{
            f"att.{name}": f"att.{name[0]}_proj"
            for name in ("receptance", "key", "value", "output")
        },
        **{f"{letter}0": f"{letter}_lora.lora.2.bias" for letter in "wav"},
        **{f"{letter}1": f"{letter}_lora.lora.0.weight" for letter in "wavg"},
        **{f"{letter}2": f"{letter}_lora.lora.2.weight" for letter in "wavg"},
        "att": "attn",
    },
}
_PREFIXES = re.compile(r"^(_forward_module\.)?(rwkv7?\.)*")
_LOW_RANK = re.compile(r"\.[wavg][12]$")  # which fla holds transposed
# The first layer has no earlier value to mix in. Released RWKV-7 files hold these all the same.
_NEVER_READ = re.compile(r"blocks\.0\.att\.v[012]")
REWARD_KEYS = ("prompt_embed", "response_embed", "padding_embed", "pred_reward.weight")
VISION = "vision."  # the prefix of the image encoder's and the projector's keys


def is_fla(weights: Weights) -> bool:
    """Returns whether the state dict uses flash-linear-attention's parameter names."""
    return any("_lora.lora." in name for name in weights)


def backbone_weights(weights: Weights) -> Weights:
    """Extracts the language model's tensors from a state dict, renamed to BlinkDL's names.

    The state dict may be in any supported layout, and may be a reward model's.
    """
    fla, renamed = is_fla(weights), Weights()
    for name, tensor in weights.items():
        if (name := _PREFIXES.sub("", name)).startswith(VISION):
            continue
        for ours, theirs in reversed(_NAMES["fla" if fla else "transformers"].items()):
            name = _swapped(name, theirs, ours)
        if fla and name.endswith(".att.x_x"):  # older fla stacks the six mixes
            renamed |= {
                name[:-1] + letter: row for letter, row in zip("rwkvag", tensor, strict=False)
            }
        elif name not in REWARD_KEYS and not _NEVER_READ.fullmatch(name):
            renamed[name] = tensor.T if fla and _LOW_RANK.search(name) else tensor
    return renamed


def vision_weights(weights: Weights) -> Weights:
    """Extracts any image encoder's and projector's tensors from a state dict.

    The state dict may be a language model's or a reward model's.
    """
    named = {_PREFIXES.sub("", name): tensor for name, tensor in weights.items()}
    return {name: tensor for name, tensor in named.items() if name.startswith(VISION)}


def reward_weights(weights: Weights) -> Weights:
    """Extracts the reward head and the token-kind embeddings from a state dict."""
    named = {name.removeprefix("_forward_module."): tensor for name, tensor in weights.items()}
    return {name: named[name] for name in REWARD_KEYS if name in named}


def count_reward_heads(path: Path) -> int:
    """Returns the number of outputs of the reward head saved at `path`, or 0 if it has none."""
    weight = reward_weights(read_weights(path)).get("pred_reward.weight")
    return 0 if weight is None else weight.numel() // weight.shape[-1]


def to_layout(weights: Weights, layout: Layout) -> Weights:
    """Converts a state dict from BlinkDL's names and shapes to those of `layout`."""

    def converted(name: str, x: Tensor) -> tuple[str, Tensor]:
        if layout == "fla" and _LOW_RANK.search(name):
            x = x.T
        elif layout == "fla" and x.ndim == 3 and "att.x_" not in name:
            x = x.flatten()
        elif layout == "transformers" and name != "head.weight":
            name = f"rwkv.{name}"
        for ours, theirs in _NAMES.get(layout, {}).items():
            name = _swapped(name, ours, theirs)
        return name, x.contiguous()

    return dict(converted(*item) for item in weights.items())


def _swapped(name: str, old: str, new: str) -> str:
    return f".{name}.".replace(f".{old}.", f".{new}.")[1:-1]


def match_weights(
    weights: Weights, model: nn.Module, only: Container[str] | None = None
) -> Weights:
    """Checks a state dict against the model, and returns it reshaped to the model's shapes.

    Raises UserError for missing or unknown keys, wrong shapes, or tensors that are not floating
    point. `only` limits the expected keys.
    """
    shapes = {
        name: tensor.shape
        for name, tensor in model.state_dict().items()
        if only is None or name in only
    }
    misfits = [
        f"{name} is {list(tensor.shape)} and should be {list(shapes[name])}"
        for name, tensor in weights.items()
        if name in shapes and tensor.squeeze().shape != tuple(n for n in shapes[name] if n != 1)
    ]
    problems = {
        "missing keys": [name for name in shapes if name not in weights],
        "unknown keys": [name for name in weights if name not in shapes],
        "wrong shapes": misfits,
        "not floating point": [
            name for name, tensor in weights.items() if not tensor.is_floating_point()
        ],
    }
    if found := [f"{kind}: {join_first(names)}" for kind, names in problems.items() if names]:
        raise UserError("; ".join(found) + ".")
    return {name: weights[name].reshape(shape) for name, shape in shapes.items()}
