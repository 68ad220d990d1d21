"""Applies a command's options to a model's chat format."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.run import ChatFormatOptions, DataOptions, Template
from rwkv_rlhf.text.messages import Text
from rwkv_rlhf.text.templates.chat_format import LATEST_TEMPLATE_VERSION, ChatFormat


def with_template(chat_format: ChatFormat, template: Template | None) -> ChatFormat:
    """Returns the format with the template that the user chose, or unchanged if they chose none.

    `bot` replaces a Jinja template that an earlier run stored, but not a Hugging Face model's own.
    """
    if template != "bot":
        return chat_format.with_settings(template=template)
    if chat_format.tokenizer.chat_template:
        raise UserError("The template bot is RWKV's, and this model has its own. Choose chat.")
    return replace(chat_format, template=template, jinja=None)


def with_chat_options(
    chat_format: ChatFormat, options: ChatFormatOptions, thinking: bool | None
) -> ChatFormat:
    """Applies the chat options to a model's format. Unset options keep the model's values.

    Raises UserError if a given Jinja template cannot be read or does not render the messages.
    """
    chat_format = with_template(chat_format, options.template).with_settings(
        drop_earlier_reasoning=options.drop_earlier_reasoning, thinking=thinking
    )
    if not options.chat_template:
        return chat_format
    if options.template == "bot":
        raise UserError("The template bot and a chat_template each set the format. Give only one.")
    try:
        source = Path(options.chat_template).expanduser().read_text(encoding="utf-8-sig")
        chat_format = replace(chat_format, template="chat", jinja=source)
        asked = chat_format.encode_prompt("Hello?", with_roles=True)
    except (OSError, UnicodeError, UserError) as error:
        raise UserError(f"Cannot use the chat template {options.chat_template}: {error}") from error
    if not source or "Hello?" not in chat_format.tokenizer.decode(asked):
        raise UserError(
            f"{options.chat_template} is not a chat template: it does not show `messages`."
        )
    return chat_format


def for_training(
    chat_format: ChatFormat, options: DataOptions, generates: bool, thinking: bool | None
) -> ChatFormat:
    """Returns a model's chat format with a training run's data options applied.

    Unless the method `generates` replies, the thinking switch is cleared, since the model then
    learns from its data when to think.
    """
    version = options.template_version or LATEST_TEMPLATE_VERSION
    chat_format = with_chat_options(replace(chat_format, version=version), options, thinking)
    return chat_format if generates else replace(chat_format, thinking=None)


def for_generation(
    chat_format: ChatFormat, prompts: Iterable[Text], thinking: bool | None
) -> ChatFormat:
    """Returns the chat format for generating from these prompts outside training.

    As in a training run, it is a chat if any prompt is a list of messages.
    """
    has_roles = not all(isinstance(prompt, str) for prompt in prompts)
    chat_format = chat_format.with_settings(thinking=thinking).resolve(None, has_roles)
    if thinking is not None and not chat_format.is_chat:
        raise UserError("Thinking needs a chat. Give the prompts as messages.")
    return chat_format
