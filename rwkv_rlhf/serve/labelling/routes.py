"""The routes of the labelling page: its static files, and the API that it calls.

The queue and the database are used only on the event loop, and so by one request at a time.
"""

import asyncio
import json
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, FastAPI
from pydantic import BaseModel, Field, StringConstraints
from starlette.requests import Request
from starlette.responses import FileResponse, Response, StreamingResponse

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.serve.app import build_app
from rwkv_rlhf.serve.labelling.queue import Choice, Labeller, LabelQueue
from rwkv_rlhf.serve.labelling.rendering import render_turn, stored_turns
from rwkv_rlhf.text.image_marks import images_in
from rwkv_rlhf.text.messages import Turns

_FILES = {"/": "page.html"} | {f"/{x}": x for x in ("page.css", "page.js", "page.turns.js")}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}
_MAX_BODY_BYTES, _MAX_QUEUE = 2**17, 256
_MAX_JPEG_SIDE = 65_500


class Person(BaseModel):
    """The body of a request that only names the labeller."""

    labeller: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=80)]


class Action(Person):
    """The body of a request that changes the answers.

    It is applied only if `actions` is the labeller's count of answers and undos so far. So a
    request that is sent twice counts once, and one from an outdated tab does not count.
    """

    actions: int


class AboutPair(Person):
    """The body of a request about one pair."""

    pair: Annotated[int, Field(ge=0, lt=2**63)]
    digest: str  # after a server restart, the id alone could refer to another database


class Label(Action, AboutPair):
    """The body of a request that submits a labeller's answer for one pair."""

    choice: Choice
    comment: Annotated[str, StringConstraints(strip_whitespace=True)] = ""


class ImageRequest(AboutPair):
    """The body of a request for an image at its full size, by its place on the page."""

    index: Annotated[int, Field(ge=0)]


def build_label_app(queue: LabelQueue, key: str) -> FastAPI:
    """Returns the web application of the labelling page.

    To avoid biasing labellers, a pair is shown without scores or the replies' original order.
    """
    router = APIRouter()

    async def page_file(request: Request) -> Response:
        return FileResponse(Path(__file__).with_name(_FILES[request.url.path]), headers=_HEADERS)

    for path in _FILES:
        router.add_api_route(path, page_file, include_in_schema=False)

    @router.post("/label/next")
    async def next_pair(body: Person) -> dict[str, Any]:
        return await _view(queue, queue.labeller(body.labeller))

    @router.post("/label/answer")
    async def answer(body: Label) -> dict[str, Any]:
        labeller = _check_pair(queue, body)
        if is_applied := body.actions == labeller.actions:
            queue.answer(labeller, body.pair, body.choice, body.comment)
        return await _view(queue, labeller) | {"applied": is_applied}

    @router.post("/label/undo")
    async def undo(body: Action) -> dict[str, Any]:
        labeller = queue.labeller(body.labeller)
        if is_applied := body.actions == labeller.actions:
            queue.undo(labeller)
        return await _view(queue, labeller) | {"applied": is_applied}

    @router.post("/label/image")
    async def image(body: ImageRequest) -> dict[str, str]:
        images = [*images_in(*_sides(queue, _check_pair(queue, body), body.pair).values())]
        if body.index >= len(images):
            raise UserError(f"This pair has {len(images)} images.")
        return {"image": await asyncio.to_thread(images[body.index].as_data_uri, _MAX_JPEG_SIDE)}

    @router.get("/label/export")
    async def export() -> Response:
        async def lines() -> AsyncIterator[str]:
            for row in queue.database.rows():
                yield json.dumps(row, ensure_ascii=False) + "\n"

        return StreamingResponse(lines(), media_type="application/jsonl")

    return build_app(router, key, _MAX_BODY_BYTES, _MAX_QUEUE, public=_FILES)


def _check_pair(queue: LabelQueue, body: AboutPair) -> Labeller:
    """Returns the request's labeller. Raises UserError if its pair is from another database."""
    if queue.database.pair(body.pair).digest != body.digest:
        raise UserError("This pair is not in the server's database. Reload the page.")
    return queue.labeller(body.labeller)


async def _view(queue: LabelQueue, labeller: Labeller) -> dict[str, Any]:
    """Returns all that the page shows to a labeller: their progress, and their next pair."""
    pair_id, (agreed, compared) = queue.next_pair(labeller), queue.agreement()
    view: dict[str, Any] = {"labeller": labeller.name, "actions": labeller.actions, "pair": pair_id}
    view |= {"done": len(labeller.standing), "remaining": len(queue.pairs_left(labeller))}
    view |= {"agreed": agreed, "compared": compared}
    if pair_id is None:
        return view
    view["digest"] = queue.database.pair(pair_id).digest
    if earlier := labeller.history.get(pair_id):
        view |= {"choice": labeller.earlier_choice(pair_id), "comment": earlier.comment}
    for side, turns in _sides(queue, labeller, pair_id).items():
        view[side] = [await asyncio.to_thread(render_turn, turn) for turn in turns]
    return view


def _sides(queue: LabelQueue, labeller: Labeller, pair_id: int) -> dict[str, Turns]:
    """Returns a pair's prompt, and its left and its right reply, as this labeller sees them."""
    prompt, left, right = queue.database.with_inline_images(queue.database.pair(pair_id))
    if not labeller.sees_first_on_left(pair_id):
        left, right = right, left
    replies = {"left": stored_turns(left, "assistant"), "right": stored_turns(right, "assistant")}
    return {"prompt": stored_turns(prompt, "user")} | replies
