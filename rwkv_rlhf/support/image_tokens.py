"""Encodes an image in a token sequence as placeholder tokens.

Each placeholder is a negative id that encodes the image's digest and the token's index within the
image. Two prompts therefore share a prefix past an image only if it is the same image, and no model
can sample a placeholder.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_IMAGE_TOKENS = 4096


def placeholder_tokens(digest: int, count: int) -> list[int]:
    """Returns the `count` negative token ids that stand for the image with this digest."""
    return [~(digest * MAX_IMAGE_TOKENS + place) for place in range(count)]


def digests_and_places(placeholders: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Decodes placeholder token ids into their images' digests and their indices in the images."""
    return np.divmod(~placeholders, MAX_IMAGE_TOKENS)
