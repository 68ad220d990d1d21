"""`rwkv-rlhf chat`"""

import secrets
import sys
from contextlib import closing, suppress
from pathlib import Path

import torch

from rwkv_rlhf import console
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.generation import Engine, Reply
from rwkv_rlhf.generation.conversation import Conversation, Scorer
from rwkv_rlhf.generation.loading import open_language_model, place_language_model
from rwkv_rlhf.models.device import best_device
from rwkv_rlhf.options.tools import ChatOptions
from rwkv_rlhf.text import Message, Text
from rwkv_rlhf.text.settings import with_chat_options
from rwkv_rlhf.text.tools import read_tools


def chat(options: ChatOptions) -> None:
    """`rwkv-rlhf chat`"""
    judge = _judge(options)
    device = best_device(options.device)
    model = open_language_model(
        options.model, options.tokenizer, options.state, options.trust_remote_code
    )
    sampling, tools = options.sampling, _read_tools(options.tools)
    chat_format = with_chat_options(model.chat_format, options, sampling.thinking)
    model.chat_format = chat_format.resolve(chat_format.template, has_roles=True)
    if not model.chat_format.is_chat and (tools or sampling.thinking is not None):
        raise UserError(
            f"Tools and thinking need a chat, and {options.model} was trained on plain text."
        )
    place_language_model(model, device, options.dtype)
    engine = Engine(model, options.generation, max_replies=options.best_of)

    def begin() -> Conversation:
        seed = secrets.randbits(32) if options.seed is None else options.seed
        return Conversation(engine, sampling, options.system, seed, tools)

    if typed := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` its editing keys)
        console.info("/reset forgets the conversation, Ctrl-C ends a reply, and Ctrl-D leaves.")
    if not model.chat_format.is_chat:
        console.info("This model was trained on plain text, so it continues what you write.")
    conversation = begin()
    with suppress(EOFError):
        while True:
            line = input("\n> " if typed else "").encode(errors="replace").decode()
            command, _, result = line.partition(" ")
            message = Message("tool", result) if command == "/tool" else Message("user", line)
            if line.strip() == "/reset":
                conversation = begin()
            elif line.strip() and judge:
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


def _read_tools(path: str | None) -> str:
    try:
        return read_tools(Path(path).expanduser().read_text(encoding="utf-8-sig")) if path else ""
    except (OSError, UnicodeError, UserError) as error:
        raise UserError(f"Cannot read the tools in {path}: {error}") from error


def _judge(options: ChatOptions) -> Scorer | None:
    if options.best_of == 1:
        if options.reward.model or options.reward.function:
            raise UserError("A reward picks among several replies. Say how many with --best_of N.")
        return None
    from rwkv_rlhf.rewards import WeightedReward  # which brings Lightning, and takes seconds
    from rwkv_rlhf.rewards.source import Group

    reward = WeightedReward(options.reward, [], options.trust_remote_code)
    reward.to(best_device(options.device), getattr(torch, options.dtype))

    def judge(prompt: Text, replies: list[Reply]) -> list[float]:
        return reward([Group(Record(prompt, ()), replies)])["score"]

    return judge
