"""Loads images as pixel tensors for an encoder, using background threads and a bounded cache."""

import os
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from rwkv_rlhf.support.images import Image

MAX_CACHED_BYTES = 2**28


@dataclass(frozen=True)
class Preprocessing:
    """The image size and the normalisation that an encoder expects.

    The whole image is resized to a square, so nothing is cropped. The fields are saved in
    `config.json`.
    """

    image_size: int
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)

    def prefetch(self, images: Iterable[Image]) -> list["Future[Tensor]"]:
        """Starts loading images in the background, and returns futures of [size, size, 3] uint8."""
        return [_loader().submit(image, self.image_size) for image in images]

    def load(self, images: Iterable[Image], device: torch.device) -> Tensor:
        """Returns the resized and normalised images on `device`, as [images, 3, size, size]."""
        stacked = torch.stack([future.result() for future in self.prefetch(images)])
        mean, std = torch.tensor([self.mean, self.std]).to(device, non_blocking=True)
        pixels: Tensor = (stacked.to(device, non_blocking=True) / 255 - mean) / std
        return pixels.permute(0, 3, 1, 2)


class _Loader:
    """Loads and resizes images in a thread pool, with a least-recently-used cache."""

    def __init__(self) -> None:
        self._threads, self._lock = ThreadPoolExecutor(4, "images"), threading.Lock()
        self._cached: dict[tuple[int, int], Future[Tensor]] = {}
        self._bytes = 0

    def submit(self, image: Image, size: int) -> "Future[Tensor]":
        key = image.digest, size
        with self._lock:
            self._bytes += 3 * size**2 * (key not in self._cached)
            future = self._cached.pop(key, None)
            if future is None or (future.done() and future.exception()):
                future = self._threads.submit(_resized, image, size)
            self._cached[key] = future
            while self._bytes > MAX_CACHED_BYTES:
                del self._cached[oldest := next(iter(self._cached))]
                self._bytes -= 3 * oldest[1] ** 2
        return future


_loader = cache(_Loader)
if hasattr(os, "register_at_fork"):  # a forked process does not inherit the threads
    os.register_at_fork(after_in_child=_loader.cache_clear)


def _resized(image: Image, size: int) -> Tensor:
    return torch.from_numpy(np.array(image.load_square(size)))
