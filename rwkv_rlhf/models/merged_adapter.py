"""Reads the LoRA updates that earlier runs have merged into a saved model's weights."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from rwkv_rlhf.errors import UserError, first_line
from rwkv_rlhf.kernels import nf4
from rwkv_rlhf.models.parameters import block_linears, weights_digest
from rwkv_rlhf.storage.model_folder import ADAPTER, read_config
from rwkv_rlhf.storage.weights import Weights, read_weights, write_weights
from rwkv_rlhf.support.json_files import read_json

LORA_FILE, LORA_PREFIX = "adapter_model.safetensors", "base_model.model."  # as peft names them
_EARLIER_FILE = "earlier.safetensors"


@dataclass(frozen=True)
class MergedAdapter:
    """The low-rank part of a model's weights: each weight is `base + up @ down`.

    The weights are stored in fp32, so subtracting this part gives back the base. The updates of
    several runs in a row are joined along the rank.
    """

    factors: Mapping[str, tuple[Tensor, Tensor]]  # `down` and `up`, by the layer's name
    quantization: str | None  # the format in which the base was held for training

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    @classmethod
    def read(cls, model_folder: Path) -> Self | None:
        """Returns what the folder's `adapter/` holds, or None if there is no such subfolder."""
        folder = model_folder / ADAPTER
        if not (folder / "adapter.json").is_file():
            return None
        try:
            factors = _read_factors(folder / _EARLIER_FILE, 1.0)
            if (folder / LORA_FILE).exists():
                config = read_json(folder / "adapter_config.json")
                own = _read_factors(folder / LORA_FILE, config["lora_alpha"] / config["r"])
                for layer, (down, up) in own.items():
                    if earlier := factors.get(layer):
                        down, up = torch.cat([earlier[0], down]), torch.cat([earlier[1], up], 1)
                    factors[layer] = down, up
        except (KeyError, RuntimeError) as error:
            raise UserError(f"{folder} is damaged: {first_line(error)}.") from error
        return cls(factors, read_json(folder / "adapter.json").get("quantization"))

    def write_as_earlier(self, folder: Path) -> None:
        """Saves the factors in the folder of a later adapter, which was trained on top of them."""
        named = {
            f"{layer}.lora_{part}.weight": factor.contiguous()
            for layer, pair in self.factors.items()
            for part, factor in zip("AB", pair, strict=True)
        }
        if named:
            write_weights(folder / _EARLIER_FILE, named)

    def add_to(self, weight: Tensor, layer: str, sign: int = 1) -> Tensor:
        """Returns `weight` plus the layer's update, or with a sign of -1 minus it, in fp32."""
        if layer not in self.factors:
            return weight.float()
        down, up = (factor.to(weight.device) for factor in self.factors[layer])
        with torch.autocast(weight.device.type, enabled=False):
            return torch.addmm(weight.float(), up, down, alpha=sign)


NOTHING_MERGED = MergedAdapter({}, None)


def read_model_weights(path: Path, load_base: Callable[[str], nn.Module]) -> Weights:
    """Reads a model's weights. Those of an adapter run's checkpoint are rebuilt from its base.

    Each rebuilt matrix lies in a temporary file, so the host's memory need not hold them all.
    """
    own = read_weights(path)
    if not (origin := read_config(path).get("base")):
        return own
    base, adapter = _find_base(path, origin, load_base), MergedAdapter.read(path) or NOTHING_MERGED
    earlier: MergedAdapter = getattr(base, "merged_adapter", None) or NOTHING_MERGED
    weights = base.state_dict()
    for layer in block_linears(base):
        if adapter.quantization or layer in adapter.factors:
            weight = earlier.add_to(weights[f"{layer}.weight"], layer, -1)
            if adapter.quantization:
                weight = nf4.dequantize(*nf4.quantize(weight), (len(weight), weight.shape[1]))
            weights[f"{layer}.weight"] = _in_a_temporary_file(adapter.add_to(weight, layer))
    return weights | own


def _find_base(path: Path, origin: dict[str, str], load: Callable[[str], nn.Module]) -> nn.Module:
    """The base may have moved together with the checkpoint, so its relative path is tried too."""
    problem, beside = "", (path / origin["relative_path"]).resolve()
    for source in [origin["source"], *([str(beside)] if beside.exists() else [])]:
        try:
            if weights_digest(base := load(source)) == origin["digest"]:
                return base
            problem = problem or "Its weights have changed since."
        except UserError as error:
            problem = problem or str(error)
    raise UserError(
        f"{path.parent} holds only an adapter, and needs its base, {origin['source']}. {problem} "
        "Put the base back, or use the run's final/, which needs none."
    )


def _read_factors(file: Path, scale: float) -> dict[str, tuple[Tensor, Tensor]]:
    stored, suffix = read_weights(file) if file.exists() else {}, ".lora_A.weight"
    layers = [name.removesuffix(suffix) for name in stored if name.endswith(suffix)]
    return {
        layer.removeprefix(LORA_PREFIX): (
            stored[layer + suffix].float(),
            stored[f"{layer}.lora_B.weight"].float() * scale,
        )
        for layer in layers
    }


def _in_a_temporary_file(matrix: Tensor) -> Tensor:
    with tempfile.TemporaryFile() as file:  # the mapping outlives the file's name and handle
        matrix.numpy().tofile(file)
        file.flush()
        return torch.from_numpy(np.memmap(file, np.float32, "c", shape=tuple(matrix.shape)))
