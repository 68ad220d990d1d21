"""Builds the FastAPI app that every server uses: request guard, health check and error replies."""

from collections.abc import Collection
from functools import partial

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from rwkv_rlhf.errors import UserError, join_first
from rwkv_rlhf.serve.guard import Guard
from rwkv_rlhf.serve.responses import BadField, Overloaded, error_response, server_error_response


def build_app(
    router: APIRouter,
    key: str,
    max_body_bytes: int,
    max_queue: int,
    public: Collection[str] = (),
    invalid_status: int = 422,
) -> FastAPI:
    """Returns a FastAPI app with the router's routes, `/health`, an API key check and limits.

    Paths in `public` need no key, so they must expose no user data. An invalid request gets the
    HTTP status `invalid_status`.
    """
    app = FastAPI(title="rwkv_rlhf", docs_url=None, redoc_url=None)  # these pages load from a CDN
    app.include_router(router)
    app.add_middleware(Guard, key, max_body_bytes, max_queue, {"/health", *public})
    for kind in (UserError, Overloaded, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, partial(_explain, invalid_status))

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    return app


async def _explain(invalid_status: int, request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, BadField):
        return error_response(invalid_status, str(error), error.field, error.code)
    if isinstance(error, UserError):
        return error_response(invalid_status, str(error))
    if isinstance(error, Overloaded):
        return error_response(429, str(error))
    if isinstance(error, RequestValidationError):
        if "json" not in request.headers.get("Content-Type", ""):
            advice = "Send JSON, with `Content-Type: application/json`."
            return error_response(invalid_status, advice)
        faults = [(x["loc"][1:], _cause(x["type"], x["msg"])) for x in error.errors()]
        lines = [f"{'.'.join(map(str, path)) or 'The body'}: {cause}" for path, cause in faults]
        field = next((name for name in faults[0][0][:1] if isinstance(name, str)), None)
        return error_response(invalid_status, join_first(lines, separator="; "), field)
    if isinstance(error, HTTPException):
        routes = ", ".join(request.app.openapi()["paths"])
        return error_response(error.status_code, f"{error.detail}. This server has: {routes}.")
    return server_error_response(error)


def _cause(kind: str, message: str) -> str:
    return "This server does not support that field" if kind == "extra_forbidden" else message
