"""Builds the web application of the `serve` command, for one language model or reward model."""

import asyncio

from fastapi import APIRouter, FastAPI

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.generation import Engine
from rwkv_rlhf.generation.loading import load_policy
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.device import best_device
from rwkv_rlhf.models.frozen import place_frozen
from rwkv_rlhf.models.reward.model import RewardModel
from rwkv_rlhf.options.commands import ServeOptions
from rwkv_rlhf.options.run import ChatFormatOptions
from rwkv_rlhf.serve.app import build_app
from rwkv_rlhf.serve.chat.queue import GenerationQueue
from rwkv_rlhf.serve.chat.routes import chat_routes
from rwkv_rlhf.serve.reward.queue import ScoringQueue
from rwkv_rlhf.serve.reward.routes import reward_routes
from rwkv_rlhf.storage.model_folder import is_reward_model
from rwkv_rlhf.support.images import as_image
from rwkv_rlhf.text import Message, Text
from rwkv_rlhf.text.image_marks import with_images

TEXT_BODY_BYTES, IMAGE_BODY_BYTES = 2**20, 2**25  # the defaults of `max_body_bytes`


def build_model_app(options: ServeOptions, key: str) -> FastAPI:
    """Returns an app with chat routes or, for a reward model, with scoring routes.

    It loads the model and runs it once, so that no client waits for a kernel to be built.
    """
    name = options.name or options.model
    queue: ScoringQueue | GenerationQueue
    if is_reward_model(options.model):
        queue = ScoringQueue(_load_reward_model(options), options.max_tokens)
        model, router, invalid_status = queue.model.rwkv, reward_routes(queue, name), 422
    else:
        queue = GenerationQueue(Engine(model := _load_policy(options), options.generation))
        router, invalid_status = chat_routes(queue, name, options.max_tokens), 400  # as OpenAI
    for prompt in _warm_up_prompts(model):
        asyncio.run(queue.warm_up(prompt))
    _add_model_list(router, name)
    body_bytes = options.max_body_bytes or (IMAGE_BODY_BYTES if model.vision else TEXT_BODY_BYTES)
    return build_app(router, key, body_bytes, options.max_queue, invalid_status=invalid_status)


def _add_model_list(router: APIRouter, name: str) -> None:
    @router.get("/v1/models")
    async def models() -> dict[str, object]:
        model = {"id": name, "object": "model", "created": 0, "owned_by": "rwkv_rlhf"}
        return {"object": "list", "data": [model]}


def _load_policy(options: ServeOptions) -> Backbone:
    return load_policy(
        options.model,
        best_device(options.device),
        options.dtype,
        tokenizer=options.tokenizer,
        state=options.state,
        trust_remote_code=options.trust_remote_code,
        chat_options=ChatFormatOptions(template=options.template),
    )


def _load_reward_model(options: ServeOptions) -> RewardModel:
    if options.state or options.tokenizer or options.template:
        raise UserError(
            f"--template, --state and --tokenizer are for a policy, and {options.model} is a "
            "reward model."
        )
    model = RewardModel.load_mmap(options.model, trust_remote_code=options.trust_remote_code)
    place_frozen(model, best_device(options.device), options.dtype)
    return model


def _warm_up_prompts(model: Backbone) -> list[Text]:
    """Returns a short and a long prompt, which may use different kernels, and any with an image."""
    prompts: list[Text] = ["Hello.", "One, two. " * 50]
    if model.vision:
        import PIL.Image

        blank = as_image(PIL.Image.new("RGB", (8, 8)))
        prompts.append((with_images(Message("user", "Hello."), (blank,)),))
    return prompts
