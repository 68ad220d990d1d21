"""Decodes the images of requests, within limits on memory, and shrinks them to the model's size."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.serve.responses import Overloaded
from rwkv_rlhf.support.images import Image, as_image
from rwkv_rlhf.text.image_marks import images_in, map_images

MAX_REQUEST_PIXELS = 50_000_000
SMALL_REQUEST_PIXELS = 4_000_000
MAX_WAITING_PIXELS = 500_000_000  # of the requests that are not small


class ImageIntake:
    """Replaces each image of a request with a copy of the size that the model sees.

    Two images are decoded at a time: one for the small requests, and one for the large. So a large
    image delays neither a small request nor the model's thread.
    """

    def __init__(self, model: Backbone, max_tokens: int) -> None:
        self.vision, self.max_tokens = model.vision, max_tokens
        self._for_small, self._for_large = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._waiting_pixels = 0

    async def shrink(self, records: Sequence[Record]) -> Sequence[Record]:
        """Returns the records with small images, which give the model the very same input.

        Before it decodes any, it raises UserError if they are too large or too many, and Overloaded
        if too many large ones are waiting.
        """
        texts = (text for record in records for text in (record.prompt, *record.responses))
        if not (images := set(images_in(*texts))):
            return records
        if not self.vision:
            raise UserError("The request has an image, and this model takes none.")
        if len(images) * self.vision.tokens > self.max_tokens:
            raise UserError(f"The images take over {self.max_tokens:,} tokens (--max_tokens).")
        pixels = await asyncio.to_thread(lambda: sum(image.count_pixels() for image in images))
        if pixels > MAX_REQUEST_PIXELS:
            raise UserError(
                f"The request's images have {pixels:,} pixels, and the limit is "
                f"{MAX_REQUEST_PIXELS:,}. Scale them down."
            )
        counted = pixels if pixels > SMALL_REQUEST_PIXELS else 0
        if self._waiting_pixels + counted > MAX_WAITING_PIXELS:
            raise Overloaded("Too many large images are waiting to be decoded. Try again.")
        size, thread = (
            self.vision.preprocessing.image_size,
            self._for_large if counted else self._for_small,
        )
        self._waiting_pixels += counted
        try:
            small = await asyncio.wrap_future(thread.submit(_shrunk, images, size))
        finally:
            self._waiting_pixels -= counted
        return [
            record._replace(
                prompt=map_images(record.prompt, small.__getitem__),
                responses=tuple(map_images(x, small.__getitem__) for x in record.responses),
            )
            for record in records
        ]


def _shrunk(images: set[Image], size: int) -> dict[Image, Image]:
    return {image: as_image(image.load_square(size)) for image in images}
