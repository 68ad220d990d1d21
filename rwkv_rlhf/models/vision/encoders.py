"""Image encoders: a small convolutional network, and Hugging Face's vision transformers.

Each maps pixels, [images, 3, size, size], to a grid of features, [images, width, rows, columns].
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from rwkv_rlhf.errors import UserError, first_line, join_first
from rwkv_rlhf.models.vision.pixels import Preprocessing
from rwkv_rlhf.storage.weights import Weights
from rwkv_rlhf.support.extras import require_extra
from rwkv_rlhf.support.json_files import read_json

_NEVER_READ = ("pooler", "head")  # these pool the image, and only patch features are used


class SmallEncoder(nn.Module):
    """A small image encoder that is trained from scratch.

    It has three convolutions that each halve the resolution, and a learned embedding for each
    position.
    """

    patch_size, width, config = 8, 128, None

    def __init__(self, image_size: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in ((3, 32), (32, 64), (64, self.width)):
            layers += [nn.Conv2d(inputs, outputs, 4, 2, 1), nn.GroupNorm(1, outputs), nn.GELU()]
        self.layers, grid = nn.Sequential(*layers), image_size // self.patch_size
        self.positions = nn.Parameter(0.02 * torch.randn(self.width, grid, grid))

    def forward(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.layers(pixels) + self.positions
        return features


class PretrainedEncoder(nn.Module):
    """Wraps a Hugging Face vision transformer, and returns its last layer's patch features.

    Class and register tokens are dropped. It always stays in eval mode, so it has no dropout.
    """

    def __init__(self, source: Path | Weights, config: Mapping[str, Any] | None = None) -> None:
        """Loads the encoder from a Hugging Face folder, or from a state dict and its `config`."""
        super().__init__()
        self.model = _load_vision_model(source, config).eval()
        self.config = self.model.config.to_dict()
        self.config.pop("_name_or_path", None)
        self.patch_size, self.width = self.config.get("patch_size"), self.config.get("hidden_size")
        if not isinstance(self.patch_size, int) or not self.width:
            raise UserError("it is not a vision transformer, such as SigLIP, CLIP, DINOv2 or ViT")

    def train(self, mode: bool = True) -> "PretrainedEncoder":
        return self

    def forward(self, pixels: Tensor) -> Tensor:
        grid = pixels.shape[-1] // self.patch_size
        is_resized = pixels.shape[-1] != self.config.get("image_size")
        options = {"interpolate_pos_encoding": True} if is_resized else {}
        hidden: Tensor = self.model(pixel_values=pixels, **options).last_hidden_state
        patches = hidden[:, -(grid**2) :]
        return rearrange(patches, "n (rows columns) d -> n d rows columns", rows=grid)


def read_preprocessing(folder: Path, config: Mapping[str, Any]) -> Preprocessing:
    """Reads the image size and normalisation that a Hugging Face encoder was trained with."""
    if not (file := folder / "preprocessor_config.json").is_file():
        raise UserError(f"it has no {file.name}")
    given = read_json(file)
    size = (given.get("do_center_crop") and given.get("crop_size")) or given.get("size")
    size = size.get("height", size.get("shortest_edge")) if isinstance(size, dict) else size
    mean, std = given.get("image_mean", [0.5] * 3), given.get("image_std", [0.5] * 3)
    if not given.get("do_normalize", True):
        mean, std = [0.0] * 3, [1.0] * 3
    return Preprocessing(size or config["image_size"], tuple(mean), tuple(std))


def _load_vision_model(source: Path | Weights, stored: Mapping[str, Any] | None) -> Any:
    require_extra("vision", "A pretrained vision encoder", "transformers")
    import transformers

    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would list the text tower as unexpected
    try:
        if isinstance(source, Path):
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
            config, weights = getattr(config, "vision_config", config), None
        else:
            config, weights = transformers.AutoConfig.for_model(**stored or {}), source
        # Its loader renames the keys that an earlier transformers stored.
        model, loading = transformers.MODEL_MAPPING[type(config)].from_pretrained(
            None if weights else source,
            config=config,
            state_dict=weights,
            dtype=torch.float32,
            output_loading_info=True,
        )
    except Exception as error:  # transformers raises many kinds of error
        raise UserError(first_line(error)) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    for module in (model, getattr(model, "vision_model", model)):
        for name in filter(lambda name: hasattr(module, name), _NEVER_READ):
            setattr(module, name, None)
        module.use_head = False
    if missing := sorted(model.state_dict().keys() & set(loading["missing_keys"])):
        raise UserError(f"missing keys: {join_first(missing)}")
    return model
