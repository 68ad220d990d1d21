"""Attaches the images in a row's `images` column to the `<image>` marks in its messages."""

from collections.abc import Iterator
from pathlib import Path

from rwkv_rlhf.data.files.cells import parse_cell
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.schemas.fields import Fields
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.support.images import Image, as_image
from rwkv_rlhf.text import Message, Text
from rwkv_rlhf.text.image_marks import MARK, images_in, locate_images, with_images
from rwkv_rlhf.text.messages import as_messages


def attach_images(record: Record, row: Fields, folder: Path) -> Record:
    """Returns the record with the row's images attached, and paths resolved against `folder`.

    No image file is opened. Raises UserError if the numbers of marks and images differ.
    """
    if "images" in row.names:
        record = _with_column(record, _read_column(row))
    if not record.has_images:
        return record
    prompt, *responses = (locate_images(x, folder) for x in (record.prompt, *record.responses))
    return record._replace(prompt=prompt, responses=tuple(responses))


def _read_column(row: Fields) -> list[Image]:
    value = row.get("images")
    value = parse_cell(value) if isinstance(value, str) and value.startswith(("[", "{")) else value
    return list(map(as_image, value if isinstance(value, list) else [value] if value else []))


def _with_column(record: Record, images: list[Image]) -> Record:
    """Gives the images first to the prompt's marks, and the rest to the marks of each response."""
    prompt = as_messages(record.prompt, "user") if record.prompt else ()
    totals = {_open_marks(prompt) + _open_marks(x) for x in record.responses or [()]}
    if totals == {0}:
        if not images or any(images_in(prompt, *record.responses)):
            return record
        first = next((at for at, turn in enumerate(prompt) if turn.role == "user"), None)
        if first is None:  # such as a caption
            prompt, first = (*prompt, Message("user", "")), len(prompt)
        shown = (*prompt[:first], with_images(prompt[first], tuple(images)), *prompt[first + 1 :])
        return record._replace(prompt=shown, document=False)
    if wrong := totals - {len(images)}:
        raise UserError(f"it has {min(wrong)} {MARK} mark(s) for {len(images)} image(s)")
    later = images[_open_marks(prompt) :]
    responses = tuple(_filled(response, iter(later)) for response in record.responses)
    return record._replace(prompt=_filled(prompt, iter(images)), responses=responses)


def _open_marks(text: Text) -> int:
    """Counts the `<image>` marks in user turns that have no image yet. A string has none."""
    turns = as_messages(text, "assistant")
    marks = sum(turn.content.count(MARK) for turn in turns if turn.role == "user")
    return marks - sum(bool(image.source) for image in images_in(turns))


def _filled(text: Text, images: Iterator[Image]) -> Text:
    def fill(turn: Message) -> Message:
        own = turn.images or [Image("")] * turn.content.count(MARK)
        return turn._replace(images=tuple(x if x.source else next(images) for x in own))

    return (
        text if isinstance(text, str) else tuple(fill(x) if x.role == "user" else x for x in text)
    )
