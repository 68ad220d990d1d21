"""Converts RWKV parameter names between the layouts of BlinkDL, transformers, fla and rwkv-rs.

It also checks a state dict against a model.
"""

import re
from collections.abc import Container
from dataclasses import replace
from pathlib import Path
from typing import Literal

from torch import Tensor, nn

from rwkv_rlhf.errors import UserError, join_first
from rwkv_rlhf.models.architecture import Architecture
from rwkv_rlhf.storage.model_folder import read_config
from rwkv_rlhf.storage.weights import Weights, read_weights
from rwkv_rlhf.support.json_files import read_json

Layout = Literal["blinkdl", "transformers", "fla"]

_PROJECTIONS = {f"att.{x}": f"att.{x[0]}_proj" for x in ("receptance", "key", "value", "output")}
# For each layout, maps dot-separated parts of BlinkDL's keys to that layout's names.
_NAMES: dict[str, dict[str, str]] = {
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
        **_PROJECTIONS,
        **{f"{letter}0": f"{letter}_lora.lora.2.bias" for letter in "wav"},
        **{f"{letter}1": f"{letter}_lora.lora.0.weight" for letter in "wavg"},
        **{f"{letter}2": f"{letter}_lora.lora.2.weight" for letter in "wavg"},
        "att": "attn",
    },
    "rwkv-rs": {
        "emb": "model.embed_tokens",
        "blocks.0.ln0": "model.embedding_norm",
        "ln_out": "model.norm",
        "head": "lm_head",
        "blocks": "model.layers",
        "ln1": "input_layernorm",
        "ln2": "post_attention_layernorm",
        "ln_x": "g_norm",
        **_PROJECTIONS,
        "ffn.key": "ffn.up_proj",
        "ffn.value": "ffn.down_proj",
        "att": "linear_attn",
        "ffn": "mlp",
    },
}
_PREFIXES = re.compile(r"^(_forward_module\.)?(rwkv7?\.)*")
_LOW_RANK = re.compile(r"\.[wavg][12]$")  # which fla holds transposed
# The first layer has no earlier value to mix in. Released RWKV-7 files hold these all the same.
_NEVER_READ = re.compile(r"blocks\.0\.att\.v[012]")
REWARD_KEYS = ("prompt_embed", "response_embed", "padding_embed", "pred_reward.weight")
VISION = "vision."  # the prefix of the image encoder's and the projector's keys


def _layout_of(weights: Weights) -> str:
    """Returns the key of `_NAMES` for these weights. BlinkDL's names need no table of their own."""
    if any("_lora.lora." in name for name in weights):
        return "fla"
    return "rwkv-rs" if any(".linear_attn.r_k" in name for name in weights) else "transformers"


def infer_architecture(stored: Weights, path: Path) -> Architecture:
    """Returns the architecture of the state dict `stored`, which was read from `path`.

    The few settings that the weights do not show come from the folder's `config.json`.
    """
    shape = Architecture.infer(backbone_weights(stored))
    if _layout_of(stored) == "fla":
        shape = replace(shape, head_norm_eps=(shape.head_size or 64) / 1e5)
    config = read_json(path / "config.json") if (path / "config.json").is_file() else {}
    ours = read_config(path).get("architecture", {})
    if config.get("architecture_version") and config.get("layer_norm_epsilon", 1e-5) != 1e-5:
        raise UserError("its layer_norm_epsilon is not 1e-5, the only one that is supported.")
    eps = ours.get("head_norm_eps", config.get("group_norm_epsilon", shape.head_norm_eps))
    is_folded = ours.get("folded_ln0", config.get("embedding_layer_norm_fused", False))
    return replace(shape, head_norm_eps=eps, folded_ln0=is_folded)


def backbone_weights(weights: Weights) -> Weights:
    """Extracts the language model's tensors from a state dict, renamed to BlinkDL's names.

    The state dict may be in any supported layout, and may be a reward model's.
    """
    layout, renamed = _layout_of(weights), Weights()
    fla = layout == "fla"
    for name, tensor in weights.items():
        if (name := _PREFIXES.sub("", name)).startswith(VISION):
            continue
        for ours, theirs in reversed(_NAMES[layout].items()):
            name = _swapped(name, theirs, ours)
        name = name.removeprefix("model.")  # of state files, and of rwkv-rs's earlier folders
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
