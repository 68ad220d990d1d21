"""The `rwkv-rlhf chat` command, an interactive chat with a model in the terminal."""

import secrets
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rwkv_rlhf import console
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.generation import Engine, Request
from rwkv_rlhf.generation.conversation import Conversation
from rwkv_rlhf.generation.loading import load_policy
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.device import best_device
from rwkv_rlhf.options.commands import ChatOptions
from rwkv_rlhf.support.images import Image, as_image
from rwkv_rlhf.text import Message
from rwkv_rlhf.text.image_marks import MARK, with_images
from rwkv_rlhf.text.tool_json import read_tools
from rwkv_rlhf.tools import Toolset, load_toolset

if TYPE_CHECKING:
    from rwkv_rlhf.rewards.weighted import WeightedReward


def chat(options: ChatOptions) -> None:
    """Reads messages from stdin and prints the model's replies, until the input ends."""
    toolset = load_toolset(options.tools, [])
    reward, device = _load_reward(options, toolset), best_device(options.device)
    sampling, tools = options.sampling, _read_tools(options.tools.definitions)
    model = load_policy(
        options.model,
        device,
        options.dtype,
        tokenizer=options.tokenizer,
        state=options.state,
        trust_remote_code=options.trust_remote_code,
        chat_options=options,
        toolset=toolset,
    )
    chat_format = model.chat_format.with_settings(thinking=sampling.thinking)
    model.chat_format = chat_format.resolve(chat_format.template, has_roles=True)
    if not model.chat_format.is_chat and (tools or sampling.thinking is not None):
        raise UserError(
            f"Tools and thinking need a chat, and {options.model} was trained on plain text."
        )
    engine = Engine(model, options.generation, max_replies=options.best_of)

    def judge(request: Request) -> list[float]:
        assert reward
        return reward([request], chat_format.tokenizer).tolist()

    def begin() -> Conversation:
        seed = secrets.randbits(32) if options.seed is None else options.seed
        return Conversation(engine, sampling, options.system, seed, tools, toolset)

    if typed := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` its editing keys)
        console.info("/reset forgets the conversation, Ctrl-C ends a reply, and Ctrl-D leaves.")
    if not model.chat_format.is_chat:
        console.info("This model was trained on plain text, so it continues what you write.")
    if typed and model.vision:
        console.info("/image PATH adds an image to your next message.")
    conversation, images = begin(), tuple[Image, ...]()
    with suppress(EOFError):
        while True:
            line = input("\n> " if typed else "").encode(errors="replace").decode()
            command, _, result = line.partition(" ")
            message = Message("tool", result) if command == "/tool" else Message("user", line)
            if command == "/image":
                images += _read_image(result, model)
                continue
            if images and command != "/tool" and line.strip():
                message, images = with_images(Message("user", line.replace(MARK, "")), images), ()
            if line.strip() == "/reset":
                conversation = begin()
            elif line.strip() and reward:
                with suppress(KeyboardInterrupt):
                    best = conversation.best_reply(message, options.best_of, judge)
                    print(console.escape_controls(best), flush=True)
            elif line.strip():
                with (
                    suppress(KeyboardInterrupt),
                    closing(conversation.stream_reply(message)) as pieces,
                ):
                    for piece in pieces:
                        print(console.escape_controls(piece), end="", flush=True)
                print(flush=True)


def _read_image(path: str, model: Backbone) -> tuple[Image, ...]:
    """Loads the image for `/image PATH`. If that fails, prints why and returns an empty tuple."""
    try:
        image = as_image(path.strip().strip("'\"")).located(Path())
        model.chat_format.encode_prompt((Message("user", MARK, images=(image,)),), with_roles=True)
    except UserError as error:
        console.info(f"The image was not added: {error}.", "yellow")
        return ()
    return (image,)


def _read_tools(path: str | None) -> str:
    try:
        return read_tools(Path(path).expanduser().read_text(encoding="utf-8-sig")) if path else ""
    except (OSError, UnicodeError, UserError) as error:
        raise UserError(f"Cannot read the tools in {path}: {error}") from error


def _load_reward(options: ChatOptions, toolset: Toolset | None) -> "WeightedReward | None":
    if options.best_of == 1:
        if options.reward.is_given:
            raise UserError("A reward picks among several replies. Say how many with --best_of N.")
        return None
    from rwkv_rlhf.rewards.weighted import WeightedReward  # which imports Lightning

    reward = WeightedReward(options.reward, [], options.trust_remote_code, toolset)
    reward.to(best_device(options.device), options.dtype)
    return reward
