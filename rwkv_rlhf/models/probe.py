"""Runs a model on a fixed text, to measure how much saving or rounding changes its outputs."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rwkv_rlhf.models.base import Backbone
from rwkv_rlhf.models.parameters import layer_units
from rwkv_rlhf.packing import pack_rows

# Model folders store logits for this text, so it must never change. It holds no user data.
_TEXT = "User: What is 12 + 30, and why?\n\nAssistant: It is 42, because"
_POSITIONS, _STORED_LOGITS = 8, 256


def probe_logits(model: Backbone) -> Tensor:
    """Returns the model's logits for the last tokens of a fixed text, as [positions, vocab]."""
    tokenizer = model.chat_format.tokenizer
    tokens = torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode(_TEXT)]], device=model.device)
    logits: Tensor = model.head(model.hidden_states(pack_rows(tokens))[0][-_POSITIONS:])
    return logits


def thin_out(logits: Tensor) -> Tensor:
    """Returns an evenly spaced sample of the logits, small enough to store in `config.json`."""
    flat = logits.flatten()
    return flat[:: len(flat) // _STORED_LOGITS + 1]


@contextmanager
def computing_in_fp32(
    model: nn.Module,
    rounded_to: torch.dtype = torch.float32,
    weights: Mapping[str, Tensor] | None = None,
) -> Iterator[None]:
    """Runs a model of any dtype in fp32, with its weights first rounded to `rounded_to`.

    Each layer is converted only while it runs, so a memory-mapped model needs little memory.
    If `weights` are given, each layer reads its own from them.
    """

    def convert(parameters: list[nn.Parameter], undo: ExitStack) -> None:
        for parameter in parameters:
            undo.callback(setattr, parameter, "data", parameter.data)
            value = parameter.data if weights is None else weights[names[parameter]]
            parameter.data = value.to(rounded_to).float()

    def before_layer(layer: nn.Module, _: Any) -> None:
        convert(list(layer.parameters()), layer_undo)

    layer_undo, names = ExitStack(), {x: name for name, x in model.named_parameters()}
    with torch.no_grad(), torch.autocast("cpu", enabled=False), ExitStack() as undo, layer_undo:
        layers = layer_units(model)
        within_layers = {id(parameter) for layer in layers for parameter in layer.parameters()}
        convert(
            [parameter for parameter in model.parameters() if id(parameter) not in within_layers],
            undo,
        )
        for layer in layers:
            undo.enter_context(layer.register_forward_pre_hook(before_layer))
            undo.enter_context(layer.register_forward_hook(lambda *_: layer_undo.close()))
        yield
