"""The placeholder tokens of an image.

Each is a negative id that holds the image's digest and the token's place in it. So two prompts
share a prefix past an image only if it is the same image, and no model can sample one.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_IMAGE_TOKENS = 4096


def placeholder_tokens(digest: int, count: int) -> list[int]:
    """Of the image that has this digest."""
    return [~(digest * MAX_IMAGE_TOKENS + place) for place in range(count)]


def digests_and_places(placeholders: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The inverse of `placeholder_tokens`."""
    return np.divmod(~placeholders, MAX_IMAGE_TOKENS)
