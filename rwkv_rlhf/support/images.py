"""Loads and validates the images in messages, and converts them to RGB as a viewer shows them."""

import base64
import binascii
import hashlib
import io
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rwkv_rlhf.errors import UserError, first_line

if TYPE_CHECKING:
    import PIL.Image

MAX_PIXELS, MAX_FILE_BYTES = 80_000_000, 2**28
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # no external decoders


@dataclass(frozen=True)
class Image:
    """A reference to an image in a message, as a file path or a data URI.

    A path can be opened only on the copy that `located` returns, so that a request to a server
    cannot read local files.
    """

    source: str  # a path or a data URI. Empty until it is filled from the row's image column
    may_open_path: bool = field(default=False, compare=False)

    @property
    def is_inline(self) -> bool:
        """Returns whether the image is given as a data URI, and not as a path."""
        return self.source.startswith("data:")

    @cached_property
    def digest(self) -> int:
        """Returns a 48-bit hash of the image's bytes. Raises UserError if it cannot be decoded."""
        self._decode(data := self.read())
        return int.from_bytes(hashlib.blake2b(data, digest_size=6).digest())

    @classmethod
    def checked_earlier(cls, source: str, digest: int) -> "Image":
        """Returns an image whose digest is known from the data cache, and so skips decoding it."""
        vars(image := cls(source, may_open_path=True))["digest"] = digest
        return image

    def located(self, folder: Path) -> "Image":
        """Returns a copy that may be opened, with its path made absolute relative to `folder`."""
        if self.is_inline or not self.source:
            return self
        return Image(str(folder.absolute() / os.path.expanduser(self.source)), True)  # noqa: PTH111

    def load(self) -> "PIL.Image.Image":
        """Returns the decoded RGB image. Raises UserError if it is unreadable or too large."""
        return self._decode(self.read())

    def load_square(self, size: int) -> "PIL.Image.Image":
        """Returns the decoded image, resized to `size` pixels a side, as an encoder sees it."""
        from PIL.Image import Resampling

        return self.load().resize((size, size), Resampling.BICUBIC)

    def count_pixels(self) -> int:
        """Returns the width times the height, from the header. Raises UserError like `load`."""
        with self._opened(self.read()) as picture:
            return picture.width * picture.height

    def as_data_uri(self, longest_side: int | None = None) -> str:
        """Returns the image as a data URI.

        By default it holds the original bytes. With `longest_side`, it holds a JPEG of at most that
        many pixels a side, which any browser or API can show.
        """
        if longest_side is None:
            return self.source if self.is_inline else _data_uri(self.read())
        picture, data = self.load(), io.BytesIO()
        picture.thumbnail((longest_side, longest_side))
        picture.save(data, "JPEG", quality=92)
        return _data_uri(data.getvalue(), "image/jpeg")

    def __repr__(self) -> str:
        return "the inline image" if self.is_inline else f"the image {self.source:.300}"

    def read(self) -> bytes:
        """Returns the bytes of the image's file. Raises UserError if they cannot be read."""
        if self.is_inline:
            try:
                return base64.b64decode(self.source.partition(";base64,")[2])
            except (binascii.Error, ValueError):
                raise UserError("an image's data URI is not base64") from None
        if not self.source:
            raise UserError("a message has a part of type image, but no image for it")
        if not self.may_open_path:
            raise UserError("image paths are not allowed here. Send the image as a data URI")
        try:
            if not (path := Path(self.source)).is_file():
                raise UserError(f"{self} is missing")
            if path.stat().st_size > MAX_FILE_BYTES:
                raise UserError(f"{self} has over {MAX_FILE_BYTES >> 20} MiB. Scale it down")
            return path.read_bytes()
        except (OSError, ValueError) as error:
            raise UserError(f"{self} cannot be read: {first_line(error)}") from error

    def _decode(self, data: bytes) -> "PIL.Image.Image":
        with self._opened(data) as picture:
            return _as_viewed(picture)

    @contextmanager
    def _opened(self, data: bytes) -> Iterator["PIL.Image.Image"]:
        """Yields the image with only its header read, and turns any failure into a UserError."""
        import PIL.Image

        try:
            with warnings.catch_warnings(
                action="ignore", category=PIL.Image.DecompressionBombWarning
            ):
                picture = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
            if picture.width * picture.height > MAX_PIXELS:
                raise PIL.Image.DecompressionBombError
            yield picture
        except PIL.Image.DecompressionBombError:
            raise UserError(f"{self} has over {MAX_PIXELS:,} pixels. Scale it down") from None
        except PIL.UnidentifiedImageError:
            raise UserError(f"{self} is not in a supported format: {', '.join(_FORMATS)}") from None
        except Exception as error:  # a decoder may raise anything
            raise UserError(f"{self} is damaged: {first_line(error)}") from error


def as_image(value: Any) -> Image:
    """Builds an Image from a path, a data URI, bytes, a Pillow image, `{bytes, path}` or
    `{url}`."""
    if isinstance(value, Mapping):
        value = next(filter(None, map(value.get, ("bytes", "path", "url"))), None)
    if isinstance(value, bytes):
        return Image(_data_uri(value))
    if is_pillow_image(value):
        _as_viewed(value).save(data := io.BytesIO(), "PNG")
        return Image(_data_uri(data.getvalue(), "image/png"))
    if not isinstance(value, str | Path) or not value:
        raise UserError(f"an image must be a path or a data URI, and is {value!r:.40}")
    if "://" in str(value)[:16]:
        raise UserError(f"the image {value:.80} is a URL, which is not fetched. Download it first")
    return Image(str(value))


def is_pillow_image(value: object) -> bool:
    """Returns whether `value` is a Pillow image, without importing Pillow."""
    return any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__)


def _data_uri(data: bytes, kind: str = "application/octet-stream") -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def _as_viewed(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    """Converts a picture to RGB as a viewer shows it: upright, 8-bit, and on a white background.

    A plain `convert("RGB")` would clip 16-bit values to white, and reveal transparent pixels.
    """
    import numpy as np
    import PIL.Image
    from PIL import ImageCms, ImageOps

    picture.load()
    picture = ImageOps.exif_transpose(picture)
    if picture.mode[0] in "IF":
        levels = np.nan_to_num(np.array(picture, np.float32), copy=False)
        white = 65535 if picture.mode != "F" else 1 if levels.max() <= 1 else 255
        levels *= 255 / white
        picture = PIL.Image.fromarray(levels.clip(0, 255, levels).round(out=levels).astype("u1"))
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        screen = ImageCms.createProfile("sRGB")
        picture = (
            ImageCms.profileToProfile(picture, io.BytesIO(profile), screen, outputMode="RGB")
            or picture
        )
    if picture.has_transparency_data:
        paper = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(paper, picture.convert("RGBA"))
    return picture.convert("RGB")
