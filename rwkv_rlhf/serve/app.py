"""The application for one model."""

import torch
from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from rwkv_rlhf.errors import UserError, join_first
from rwkv_rlhf.generation import Engine
from rwkv_rlhf.generation.loading import open_language_model, place_language_model
from rwkv_rlhf.models.device import best_device
from rwkv_rlhf.models.parameters import materialize
from rwkv_rlhf.models.reward_model import RewardModel
from rwkv_rlhf.options.commands import ServeOptions
from rwkv_rlhf.serve.chat_routes import chat_routes
from rwkv_rlhf.serve.generation_queue import GenerationQueue
from rwkv_rlhf.serve.guard import Guard, error_response
from rwkv_rlhf.serve.reward_routes import reward_routes
from rwkv_rlhf.serve.scoring_queue import ScoringQueue
from rwkv_rlhf.storage.model_folder import is_reward_model


def build_app(options: ServeOptions, key: str) -> FastAPI:
    """Loads the model. Its kind decides the routes."""
    app = FastAPI(title="rwkv_rlhf", docs_url=None, redoc_url=None)  # those load from elsewhere
    name = options.name or options.model
    app.include_router(_routes(options, name))
    app.add_middleware(Guard, key, options.max_body_bytes, options.max_queue)
    for kind in (UserError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/v1/models")
    async def models() -> dict[str, object]:
        model = {"id": name, "object": "model", "created": 0, "owned_by": "rwkv_rlhf"}
        return {"object": "list", "data": [model]}

    return app


def _routes(options: ServeOptions, name: str) -> APIRouter:
    device, trusted = best_device(options.device), options.trust_remote_code
    if not is_reward_model(options.model):
        policy = open_language_model(options.model, options.tokenizer, options.state, trusted)
        engine = Engine(place_language_model(policy, device, options.dtype), options.generation)
        return chat_routes(GenerationQueue(engine), name, options.max_tokens)
    if options.state or options.tokenizer:
        raise UserError(f"--state and --tokenizer are for a policy, and {name} is a reward model.")
    dtype = torch.float32 if options.dtype == "auto" else getattr(torch, options.dtype)
    model = materialize(
        RewardModel.load_mmap(options.model, trust_remote_code=trusted), device, dtype
    )
    return reward_routes(ScoringQueue(model, options.max_tokens), name)


async def _explain(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, UserError):
        return error_response(422, str(error))
    if isinstance(error, RequestValidationError):
        if "json" not in request.headers.get("Content-Type", ""):
            return error_response(422, "Send JSON, with `Content-Type: application/json`.")
        faults = [f"{'.'.join(map(str, x['loc']))}: {x['msg']}" for x in error.errors()]
        return error_response(422, join_first(faults, separator="; "))
    if isinstance(error, HTTPException):
        routes = ", ".join(request.app.openapi()["paths"])
        return error_response(error.status_code, f"{error.detail}. This server has: {routes}.")
    return error_response(500, f"The server failed with {type(error).__name__}. Its log has more.")
