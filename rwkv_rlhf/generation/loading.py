"""Loads a language model to generate from."""

import torch

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models import Backbone, load_backbone_mmap
from rwkv_rlhf.models.factory import assume_chat_if_world
from rwkv_rlhf.models.parameters import materialize
from rwkv_rlhf.options.run import Template
from rwkv_rlhf.storage.model_folder import refuse_reward_model
from rwkv_rlhf.text.templates.chat_format import LATEST_TEMPLATE_VERSION

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def open_language_model(
    source: str,
    tokenizer: str | None = None,
    state: str | None = None,
    trust_remote_code: bool = False,
    template: Template | None = None,
) -> Backbone:
    """Its weights stay in their file. `template` is for a model that stores none."""
    refuse_reward_model(source)
    model = load_backbone_mmap(source, tokenizer, trust_remote_code)
    if state:
        model.load_tuned_state(state)
    if not model.chat_format.template:  # so no run has chosen a version either
        model.chat_format = model.chat_format.with_settings(
            template=template, version=LATEST_TEMPLATE_VERSION
        )
    assume_chat_if_world(model, source)
    return model


def place_language_model(
    model: Backbone, device: torch.device, dtype: str | torch.dtype
) -> Backbone:
    """`auto` is the file's dtype on a GPU, and float32 on a CPU, where half precision is slow."""
    if dtype == "auto":
        dtype = torch.float32 if device.type == "cpu" else model.head.weight.dtype
    chosen = _DTYPES.get(str(dtype).removeprefix("torch."))
    if chosen is None:
        raise UserError(f"dtype cannot be {dtype}. It takes: auto, {', '.join(_DTYPES)}.")
    return materialize(model, device, chosen).eval().requires_grad_(False)
