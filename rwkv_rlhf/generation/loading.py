"""Loads a policy to generate from. Every command and `Policy` use this one loader."""

from collections.abc import Sequence

import torch

from rwkv_rlhf.models import Backbone, load_backbone_mmap
from rwkv_rlhf.models.factory import assume_chat_if_world
from rwkv_rlhf.models.frozen import place_frozen
from rwkv_rlhf.options.run import ChatFormatOptions, Template
from rwkv_rlhf.storage.model_folder import refuse_reward_model
from rwkv_rlhf.text import Text
from rwkv_rlhf.text.templates.chat_format import LATEST_TEMPLATE_VERSION
from rwkv_rlhf.text.templates.settings import for_generation, with_chat_options
from rwkv_rlhf.tools import Toolset


def load_policy(
    source: str,
    device: torch.device | None,
    dtype: str | torch.dtype = "auto",
    *,
    tokenizer: str | None = None,
    state: str | None = None,
    trust_remote_code: bool = False,
    default_template: Template | None = None,
    chat_options: ChatFormatOptions | None = None,
    toolset: Toolset | None = None,
    prompts: Sequence[Text] = (),
    thinking: bool | None = None,
) -> Backbone:
    """Returns the frozen model on the device. With no device, its weights stay in their file.

    `default_template` applies to a model that stores no template. If `prompts` are given, they
    decide whether such a model is prompted as a chat, and `thinking` is applied.
    """
    refuse_reward_model(source)
    model = load_backbone_mmap(source, tokenizer, trust_remote_code)
    if state:
        model.load_tuned_state(state)
    if not model.chat_format.template:  # so no run has chosen a version either
        model.chat_format = model.chat_format.with_settings(
            template=default_template, version=LATEST_TEMPLATE_VERSION
        )
    assume_chat_if_world(model, source)
    if chat_options:
        model.chat_format = with_chat_options(model.chat_format, chat_options, None)
    if toolset:
        model.chat_format = toolset.add_to(model.chat_format)
    if prompts:
        model.chat_format = for_generation(model.chat_format, prompts, thinking)
    return model if device is None else place_frozen(model, device, dtype)
