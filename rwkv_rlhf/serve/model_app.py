"""Builds the web application of the `serve` command, for one language model or reward model."""

from fastapi import APIRouter, FastAPI

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.generation import Engine
from rwkv_rlhf.generation.loading import load_policy
from rwkv_rlhf.models.device import best_device
from rwkv_rlhf.models.frozen import place_frozen
from rwkv_rlhf.models.reward.model import RewardModel
from rwkv_rlhf.options.commands import ServeOptions
from rwkv_rlhf.options.run import ChatFormatOptions
from rwkv_rlhf.serve.app import build_app
from rwkv_rlhf.serve.chat_routes import chat_routes
from rwkv_rlhf.serve.generation_queue import GenerationQueue
from rwkv_rlhf.serve.reward_routes import reward_routes
from rwkv_rlhf.serve.scoring_queue import ScoringQueue
from rwkv_rlhf.storage.model_folder import is_reward_model


def build_model_app(options: ServeOptions, key: str) -> FastAPI:
    """Loads the model, and returns an app with chat routes or, for a reward model, scoring
    routes."""
    name = options.name or options.model
    router = _routes(options, name)

    @router.get("/v1/models")
    async def models() -> dict[str, object]:
        model = {"id": name, "object": "model", "created": 0, "owned_by": "rwkv_rlhf"}
        return {"object": "list", "data": [model]}

    return build_app(router, key, options.max_body_bytes, options.max_queue)


def _routes(options: ServeOptions, name: str) -> APIRouter:
    device, trusted = best_device(options.device), options.trust_remote_code
    if not is_reward_model(options.model):
        policy = load_policy(
            options.model,
            device,
            options.dtype,
            tokenizer=options.tokenizer,
            state=options.state,
            trust_remote_code=trusted,
            chat_options=ChatFormatOptions(template=options.template),
        )
        engine = Engine(policy, options.generation)
        return chat_routes(GenerationQueue(engine), name, options.max_tokens)
    if options.state or options.tokenizer or options.template:
        raise UserError(
            f"--template, --state and --tokenizer are for a policy, and {name} is a reward model."
        )
    model = RewardModel.load_mmap(options.model, trust_remote_code=trusted)
    place_frozen(model, device, options.dtype)
    return reward_routes(ScoringQueue(model, options.max_tokens), name)
