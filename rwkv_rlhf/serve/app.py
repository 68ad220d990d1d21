"""Builds the FastAPI app that every server uses: request guard, health check and error replies."""

from collections.abc import Collection

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from rwkv_rlhf.errors import UserError, join_first
from rwkv_rlhf.serve.guard import Guard, error_response, server_error_response


def build_app(
    router: APIRouter, key: str, max_body_bytes: int, max_queue: int, public: Collection[str] = ()
) -> FastAPI:
    """Returns a FastAPI app with the router's routes, `/health`, an API key check and limits.

    Paths in `public` need no key, so they must expose no user data.
    """
    app = FastAPI(title="rwkv_rlhf", docs_url=None, redoc_url=None)  # these pages load from a CDN
    app.include_router(router)
    app.add_middleware(Guard, key, max_body_bytes, max_queue, {"/health", *public})
    for kind in (UserError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    return app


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
    return server_error_response(error)
