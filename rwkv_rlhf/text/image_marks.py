"""Handles the `<image>` marks that place images in a message, and turns them into tokens."""

import re
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.support.image_tokens import placeholder_tokens
from rwkv_rlhf.support.images import Image
from rwkv_rlhf.text.messages import Message, Text, Turns
from rwkv_rlhf.text.tokenizers import Tokenizer

MARK = "<image>"
# A stand-in survives a chat template. Users cannot type one, as lone surrogates are refused.
_STAND_IN = re.compile("\ud800(\\d+) (\\d+)\ud800")


def images_in(*texts: Text) -> Iterator[Image]:
    """Yields the images in the messages of the given texts, in order."""
    turns = (turn for text in texts if not isinstance(text, str) for turn in text)
    return (image for turn in turns for image in turn.images)


def images_by_digest(*texts: Text) -> dict[int, Image]:
    """Returns the texts' images by digest, which is how placeholder tokens refer to them.

    Raises UserError for an image that cannot be read.
    """
    return {image.digest: image for image in images_in(*texts)}


def map_images(text: Text, change: Callable[[Image], Image]) -> Text:
    """Returns the text with the function `change` applied to each of its images."""
    if isinstance(text, str) or not any(turn.images for turn in text):
        return text
    return tuple(turn._replace(images=tuple(map(change, turn.images))) for turn in text)


def locate_images(text: Text, folder: Path = Path()) -> Text:
    """Resolves the text's image paths against `folder`, and allows those files to be opened.

    Use it only for text from the user's own files or code, and never for a request to the server.
    """
    return map_images(text, lambda image: image.located(folder))


def with_images(turn: Message, images: tuple[Image, ...]) -> Message:
    """Attaches images to a message. If it has no `<image>` marks, they are added at its start.

    Raises UserError if the numbers of marks and images differ.
    """
    if not (marks := turn.content.count(MARK)):
        return turn._replace(content=MARK * len(images) + turn.content, images=images)
    if marks != len(images):
        raise UserError(f"a message has {marks} {MARK} mark(s) for {len(images)} image(s)")
    return turn._replace(images=images)


def with_stand_ins(turns: Turns, tokens_per_image: int) -> Turns:
    """Replaces each image with a stand-in string, which `encode_with_images` turns into tokens."""
    if not any(turn.images for turn in turns):
        return turns
    if not tokens_per_image:
        raise UserError(
            "it has an image, and the model has no vision encoder. Train it with --model.vision"
        )

    def replaced(turn: Message) -> Message:
        text = turn.content
        for image in turn.images:
            text = text.replace(MARK, f"\ud800{image.digest} {tokens_per_image}\ud800", 1)
        return turn._replace(content=text, images=())

    return tuple(map(replaced, turns))


def encode_with_images(text: str, encode: Callable[[str], list[int]]) -> list[int]:
    """Tokenises text with `encode`, turning each image's stand-in into placeholder tokens."""
    first, *rest = _STAND_IN.split(text) if "\ud800" in text else [text]
    tokens = encode(first)
    for digest, count, words in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        tokens = [*tokens, *placeholder_tokens(int(digest), int(count)), *encode(words)]
    return tokens


def decode_with_marks(tokens: list[int], tokenizer: Tokenizer) -> str:
    """Decodes tokens, writing `<image>` for each run of an image's placeholder tokens."""
    runs = groupby(tokens, lambda token: token < 0)
    return "".join(MARK if is_image else tokenizer.decode(list(run)) for is_image, run in runs)
