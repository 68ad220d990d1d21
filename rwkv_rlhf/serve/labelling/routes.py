"""The routes of the labelling page: its static files, and the API that it calls.

All handlers run on the event loop, and so one at a time.
"""

import json
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, FastAPI
from pydantic import BaseModel, Field, StringConstraints
from starlette.requests import Request
from starlette.responses import FileResponse, Response

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.serve.app import build_app
from rwkv_rlhf.serve.labelling.queue import Choice, LabelQueue
from rwkv_rlhf.text import as_text
from rwkv_rlhf.text.image_marks import locate_images
from rwkv_rlhf.text.messages import as_messages
from rwkv_rlhf.text.templates.renderer import reasoning_and_answer

_FILES = {"/": "page.html", "/page.css": "page.css", "/page.js": "page.js"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}
_MAX_BODY_BYTES, _MAX_QUEUE = 2**17, 256
_IMAGE_SIDE = 1280  # pixels


class Person(BaseModel):
    """The body of a request that only names the labeller."""

    labeller: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=80)]


class Label(Person):
    """The body of a request that submits a labeller's answer for one pair."""

    pair: Annotated[int, Field(ge=0, lt=2**63)]
    digest: str  # after a server restart, the id alone could refer to another database
    choice: Choice
    comment: Annotated[str, StringConstraints(strip_whitespace=True)] = ""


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
        return _view(queue, body.labeller)

    @router.post("/label/answer")
    async def answer(body: Label) -> dict[str, Any]:
        if not (pair := queue.database.pair(body.pair)) or pair.digest != body.digest:
            raise UserError("This pair is not in the server's database. Reload the page.")
        queue.answer(body.labeller, body.pair, body.choice, body.comment)
        return _view(queue, body.labeller)

    @router.post("/label/undo")
    async def undo(body: Person) -> dict[str, Any]:
        comment = queue.undo(body.labeller)
        return _view(queue, body.labeller) | {"comment": comment}

    @router.get("/label/export")
    async def export() -> Response:
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in queue.database.rows())
        return Response("".join(lines), media_type="application/jsonl")

    return build_app(router, key, _MAX_BODY_BYTES, _MAX_QUEUE, public=_FILES)


def _view(queue: LabelQueue, labeller: str) -> dict[str, Any]:
    pair_id, (agreed, compared) = queue.next_pair(labeller), queue.agreement()
    view = {"pair": pair_id, "agreed": agreed, "compared": compared}
    view |= {"done": queue.count_answers(labeller), "remaining": len(queue.pairs_left(labeller))}
    if pair_id is None or not (pair := queue.database.pair(pair_id)):
        return view
    left, right = pair[1:] if queue.is_first_on_left(pair_id, labeller) else pair[:0:-1]
    sides = {"left": _turns(left, "assistant"), "right": _turns(right, "assistant")}
    return {**view, "digest": pair.digest, "prompt": _turns(pair.prompt, "user"), **sides}


def _turns(stored: Any, role: str) -> list[dict[str, Any]]:
    shown: list[dict[str, Any]] = []
    turns = stored if isinstance(stored, str) else locate_images(as_text(stored))
    for turn in as_messages(turns, role):
        reasoning, words = reasoning_and_answer(turn)
        text = turn._replace(content=words, reasoning_content="").assistant_text()
        shown.append({"role": turn.role, "text": text, "reasoning": reasoning, "tools": turn.tools})
        shown[-1]["images"] = [image.as_data_uri(_IMAGE_SIDE) for image in turn.images]
    return shown
