"""Brings other tools' checkpoints to BlinkDL's names, and checks weights against a model."""

import re
from collections.abc import Container

from torch import nn

from rwkv_rlhf.errors import UserError, some
from rwkv_rlhf.storage.weights import Weights

_FROM_TRANSFORMERS = {
    "embeddings": "emb",
    "pre_ln": "ln0",
    "attention": "att",
    "feed_forward": "ffn",
    "time_mix_key": "time_mix_k",
    "time_mix_value": "time_mix_v",
    "time_mix_receptance": "time_mix_r",
}
# The first layer has no earlier value to mix in. Released RWKV-7 files hold these all the same.
_NEVER_READ = re.compile(r"blocks\.0\.att\.v[012]")
REWARD_KEYS = ("prompt_embed", "response_embed", "padding_embed", "pred_reward.weight")


def backbone_weights(weights: Weights) -> Weights:
    """The language model's tensors under BlinkDL's names, from a reward model's too."""
    renamed = {}
    for name, tensor in weights.items():
        parts = name.removeprefix("_forward_module.").removeprefix("rwkv.").split(".")
        name = ".".join(_FROM_TRANSFORMERS.get(part, part) for part in parts)
        if name not in REWARD_KEYS and not _NEVER_READ.fullmatch(name):
            renamed[name] = tensor
    return renamed


def fitted(weights: Weights, model: nn.Module, only: Container[str] | None = None) -> Weights:
    """The weights in the model's shapes. Every key must be known, and none missing."""
    shapes = {
        name: x.shape for name, x in model.state_dict().items() if only is None or name in only
    }
    misfits = [
        f"{name} is {list(x.shape)} and should be {list(shapes[name])}"
        for name, x in weights.items()
        if name in shapes and x.squeeze().shape != tuple(n for n in shapes[name] if n != 1)
    ]
    problems = {
        "missing keys": [name for name in shapes if name not in weights],
        "unknown keys": [name for name in weights if name not in shapes],
        "wrong shapes": misfits,
        "not floating point": [name for name, x in weights.items() if not x.is_floating_point()],
    }
    if found := [f"{kind}: {some(names)}" for kind, names in problems.items() if names]:
        raise UserError("; ".join(found) + ".")
    return {name: weights[name].reshape(shape) for name, shape in shapes.items()}
