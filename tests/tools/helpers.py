"""A model that follows a script, through the real engine."""

import torch

from rwkv_rlhf.generation import Engine
from rwkv_rlhf.generation.text_generation import build_request, generate_replies
from rwkv_rlhf.options.generation import SamplingOptions
from rwkv_rlhf.options.tools import ToolOptions
from rwkv_rlhf.support.imports import PythonObject
from rwkv_rlhf.tools import Toolset
from tests.generation.helpers import script
from tests.helpers import tiny_rwkv

NEXT, END = "\n\nUser:", "\n\n\0"


def add(a: int, b: int = 1) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def call(name, arguments):
    return f' ```json\n{{"name":"{name}","arguments":{arguments}}}\n```'


def toolset_of(*functions, environment=None, **options):
    specs = list(map(PythonObject, functions))
    environment = environment and PythonObject(environment)
    return Toolset(ToolOptions(functions=specs, environment=environment, **options))


def episodes_of(engine, toolset, prompts=("q",), samples=1, columns=None, **sampling):
    chat_format = toolset.add_to(engine.model.chat_format.with_settings(version=2))
    requests = [
        build_request(chat_format, prompt, [index], samples, columns)
        for index, prompt in enumerate(prompts)
    ]
    options = SamplingOptions(**{"max_new_tokens": 600} | sampling)
    generate_replies(engine, requests, options, chat_format, toolset)
    return [episode for request in requests for episode in request.replies]


def scripted_episode(monkeypatch, toolset, said, **options):
    script(monkeypatch, said.encode())
    with torch.no_grad():
        (episode,) = episodes_of(Engine(tiny_rwkv(layers=1)), toolset, **options)
    return episode
