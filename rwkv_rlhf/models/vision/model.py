"""An encoder and a projector, whose output replaces the embeddings of an image's tokens."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from rwkv_rlhf.distributed.sharding import is_sharded
from rwkv_rlhf.errors import UserError, first_line
from rwkv_rlhf.models.rwkv.weight_names import VISION, match_weights
from rwkv_rlhf.models.vision.encoders import PretrainedEncoder, SmallEncoder, read_preprocessing
from rwkv_rlhf.models.vision.pixels import Preprocessing
from rwkv_rlhf.packing import BatchImages
from rwkv_rlhf.storage.locate import locate
from rwkv_rlhf.storage.weights import Weights
from rwkv_rlhf.support.image_tokens import MAX_IMAGE_TOKENS

SCRATCH = "scratch"
_SCRATCH_IMAGE_SIZE = 64
_IMAGES_AT_A_TIME = 32


class Vision(nn.Module):
    """An image encoder and a projector, which turn each image into `tokens` input embeddings.

    The grid of patch features is average-pooled to `tokens` cells. The projector is an MLP, as in
    LLaVA.
    """

    is_layer_unit = True  # an encoder's modules read each other's weights

    def __init__(
        self,
        source: str,
        encoder: SmallEncoder | PretrainedEncoder,
        preprocessing: Preprocessing,
        tokens: int | None,
        width: int,
    ) -> None:
        super().__init__()
        patches = (preprocessing.image_size // encoder.patch_size) ** 2
        self.source, self.preprocessing, self.tokens = source, preprocessing, tokens or patches
        if preprocessing.image_size % encoder.patch_size:
            raise UserError(f"model.image_size must be a multiple of {encoder.patch_size}")
        if math.isqrt(self.tokens) ** 2 != self.tokens or self.tokens > min(
            patches, MAX_IMAGE_TOKENS
        ):
            raise UserError(
                f"model.image_tokens must be a square number, and at most "
                f"{min(patches, MAX_IMAGE_TOKENS)}"
            )
        self.encoder = encoder
        self.projector = nn.Sequential(
            nn.LayerNorm(encoder.width),
            nn.Linear(encoder.width, width),
            nn.GELU(),
            nn.Linear(width, width),
        )

    @classmethod
    def new(cls, source: str, image_size: int | None, tokens: int | None, width: int) -> "Vision":
        """Builds a vision module with a new, untrained projector.

        `source` is `scratch` for a small untrained encoder, or the path or hub id of a pretrained
        one.
        """
        try:
            if source == SCRATCH:
                size = image_size or _SCRATCH_IMAGE_SIZE
                return cls(source, SmallEncoder(size), Preprocessing(size), tokens, width)
            folder = locate(source)
            encoder = PretrainedEncoder(folder)
            given = read_preprocessing(folder, encoder.config)
            preprocessing = replace(given, image_size=image_size or given.image_size)
            vision = cls(source, encoder, preprocessing, tokens, width)
            with torch.no_grad():
                vision(vision._blank())
        except (UserError, TypeError, ValueError, RuntimeError) as error:
            cause = first_line(error).rstrip(".")
            raise UserError(f"Cannot use {source} as model.vision: {cause}.") from error
        return vision

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], weights: Weights, width: int) -> "Vision":
        """Rebuilds a saved vision module, or raises UserError if the weights do not fit.

        `stored` is the result of `as_stored`, and `weights` holds the tensors whose names start
        with `vision.`.
        """
        own = {name.removeprefix(VISION): tensor for name, tensor in weights.items()}
        size, pretrained = stored["image_size"], None
        if stored["encoder"]:
            inner = [name for name in own if name.startswith("encoder.model.")]
            given = {name.removeprefix("encoder.model."): own.pop(name) for name in inner}
            pretrained = PretrainedEncoder(given, stored["encoder"])
            own |= pretrained.state_dict(prefix="encoder.")
        preprocessing = Preprocessing(size, tuple(stored["mean"]), tuple(stored["std"]))
        vision = cls(
            stored["source"],
            pretrained or SmallEncoder(size),
            preprocessing,
            stored["tokens"],
            width,
        )
        vision.load_state_dict(match_weights(own, vision), assign=True)
        return vision

    def as_stored(self) -> dict[str, Any]:
        """Returns the vision settings as a dict for `config.json`. Never rename a key."""
        own = {"source": self.source, "tokens": self.tokens, "encoder": self.encoder.config}
        return own | asdict(self.preprocessing)

    def forward(self, pixels: Tensor) -> Tensor:
        """Maps pixels, [images, 3, size, size], to embeddings, [images, tokens, width]."""
        pixels = pixels.to(self.projector[1].weight.dtype)  # type: ignore[arg-type]
        # Split the batch only if that saves memory. Sharded weights are gathered for each call.
        is_whole = torch.is_grad_enabled() or any(map(is_sharded, self.encoder.parameters()))
        parts = [pixels] if is_whole else pixels.split(_IMAGES_AT_A_TIME)
        grid = torch.cat([self.encoder(part) for part in parts])
        if grid.shape[-1] != (side := math.isqrt(self.tokens)):
            grid = F.adaptive_avg_pool2d(grid, side)
        embeddings: Tensor = self.projector(
            rearrange(grid, "n d rows columns -> n (rows columns) d")
        )
        return embeddings

    def fill(self, embeddings: Tensor, shown: BatchImages | None) -> Tensor:
        """Returns `embeddings`, [tokens, width], with image features at the placeholder tokens.

        A batch without images may still encode a blank image and discard the result, because all
        ranks must gather the same weights and reduce the same gradients.
        """
        if shown:
            pixels = self.preprocessing.load(shown.images, embeddings.device)
        elif self._must_run():
            nowhere = torch.zeros(0, dtype=torch.int64, device=embeddings.device)
            pixels, shown = self._blank(embeddings.device), BatchImages((), *[nowhere] * 3)
        else:
            return embeddings
        rows = (
            self(pixels).flatten(0, 1).index_select(0, shown.indices * self.tokens + shown.places)
        )
        return embeddings.index_copy(0, shown.positions, rows.to(embeddings.dtype))

    def set_trainable(self, trains_encoder: bool) -> None:
        """Makes the projector trainable, and the encoder too if `trains_encoder` is true.

        Weights that no output depends on stay frozen, since DDP would wait for their gradients.
        """
        self.requires_grad_(True)
        if trains_encoder and isinstance(self.encoder, PretrainedEncoder):
            weights = list(self.encoder.parameters())
            with torch.enable_grad():
                output = self.encoder(self._blank()).sum()
            gradients = torch.autograd.grad(output, weights, allow_unused=True)
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.requires_grad_(gradient is not None)
        else:
            self.encoder.requires_grad_(trains_encoder)

    def _must_run(self) -> bool:
        weight = next(self.projector.parameters())
        return is_sharded(weight) or (torch.is_grad_enabled() and weight.requires_grad)

    def _blank(self, device: torch.device | None = None) -> Tensor:
        return torch.zeros(1, 3, *[self.preprocessing.image_size] * 2, device=device)
