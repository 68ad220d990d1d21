"""Holds frozen weights in few bits, without losing what an earlier run has learned.

A LoRA update is often smaller than a weight's rounding error in bf16, and far smaller than in NF4.
So wherever a merged model is held in fewer bits, each layer is split into its base, which is
rounded, and the low-rank update, which is added to the layer's output.
"""

from collections.abc import Mapping
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rwkv_rlhf import console
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.kernels import nf4
from rwkv_rlhf.models.base import Backbone
from rwkv_rlhf.models.device import inference_dtype
from rwkv_rlhf.models.heads import ScalarHead
from rwkv_rlhf.models.merged_adapter import NOTHING_MERGED, MergedAdapter
from rwkv_rlhf.models.parameters import Dtypes, block_linears, materialize
from rwkv_rlhf.storage.weights import LazyWeights, getters

Model = TypeVar("Model", bound=nn.Module)


class FrozenLinear(nn.Module):
    """A frozen linear layer whose base is dense or in NF4, with any low-rank update beside it.

    Until `materialize` calls `split`, `weight` is the merged matrix, and the layer cannot run.
    """

    def __init__(self, layer: nn.Linear, name: str, merged: MergedAdapter, quantized: bool) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.shape = (layer.out_features, layer.in_features)
        self.name, self.merged, self.is_split = name, merged, False
        blocks = -(-layer.weight.numel() // nf4.BLOCK)
        self.scales = _frozen(
            layer.weight.new_empty(blocks, dtype=torch.int32) if quantized else None
        )
        self.down, self.up = map(_frozen, merged.factors.get(name, (None, None)))

    def split(self, device: torch.device | None) -> None:
        """Replaces the merged matrix with its base, on the device, and quantises that if asked."""
        if self.is_split:
            return
        base = self.merged.add_to(self.weight.data.to(device), self.name, -1)
        if self.scales is not None:
            base, self.scales.data = nf4.quantize(base)
        self.weight.data, self.is_split = base, True

    def forward(self, x: Tensor) -> Tensor:
        if self.scales is None:
            y = F.linear(x, self.weight, self.bias)
        else:
            is_mixed = torch.is_autocast_enabled(x.device.type)
            x = x.to(torch.get_autocast_dtype(x.device.type)) if is_mixed else x
            y = nf4.matmul(x, self.weight, self.scales, list(self.shape), True)
            y = y if self.bias is None else y + self.bias.to(y.dtype)
        if self.down is None or self.up is None:
            return y
        return y + F.linear(F.linear(x, self.down), self.up)


def use_frozen_layers(model: nn.Module, dtype: torch.dtype, quantization: str | None) -> None:
    """Replaces the frozen linear layers of the model's blocks with `FrozenLinear`, where needed.

    `dtype` is the one in which the layers will compute.
    """
    merged: MergedAdapter = getattr(model, "merged_adapter", None) or NOTHING_MERGED
    if dtype == torch.float32 and not quantization:
        return
    layers = {name: x for name, x in block_linears(model).items() if not x.weight.requires_grad}
    if (
        quantization
        and not layers
        and not any(isinstance(x, FrozenLinear) for x in model.modules())
    ):
        raise UserError(f"This {type(model).__name__} has no frozen linear layers to quantise.")
    if layers and getattr(model, "lacks_its_adapter", False):
        console.info(
            "Warning: this model was trained with LoRA, and its adapter/ subfolder is missing. So "
            f"its merged weights are rounded to {quantization or str(dtype).removeprefix('torch.')}"
            ", which can lose most of what it learned. Restore adapter/, or run it in float32.",
            "yellow",
        )
    for path, layer in layers.items():
        name = path.removesuffix(".base_layer")  # peft's wrapper adds that
        if quantization or name in merged.factors:
            model.set_submodule(path, FrozenLinear(layer, name, merged, bool(quantization)))


def place_frozen(
    model: Model,
    device: torch.device,
    dtype: torch.dtype | str = "auto",
    quantization: str | None = None,
    offload: bool = False,
) -> Model:
    """Freezes a model, and moves it to the device one matrix at a time, for inference.

    A model that was trained on a base in NF4 is held so again, unless it runs in fp32 on a CPU.
    With `offload`, the weights are prepared for the device, but stay in host memory.
    """
    dtype = inference_dtype(model, device, dtype)
    prepare_frozen(model, device.type == "cpu", dtype, quantization)
    heads = {x.weight: torch.float32 for x in model.modules() if isinstance(x, ScalarHead)}
    return materialize(model, torch.device("cpu") if offload else device, dtype, heads)


def prepare_frozen(
    model: nn.Module, on_cpu: bool, dtype: torch.dtype, quantization: str | None
) -> None:
    """Freezes a model and chooses its layers as `place_frozen` does, but reads no weights."""
    inner = next((x for x in model.modules() if isinstance(x, Backbone)), model)
    merged: MergedAdapter = getattr(inner, "merged_adapter", None) or NOTHING_MERGED
    if not (on_cpu and dtype == torch.float32):
        quantization = quantization or merged.quantization
    model.eval().requires_grad_(False)
    use_frozen_layers(inner, dtype, quantization)


def frozen_dtypes(models: nn.Module, compute_dtype: torch.dtype) -> Dtypes:
    """Returns the frozen parameters that can be held in the compute dtype, each with that dtype.

    Autocast would round them so in every pass. The embeddings are only among them under an adapter,
    since a separate reference model must read the same embeddings as the policy.
    """
    found: list[nn.Parameter] = []
    for model in (x for x in models.modules() if isinstance(x, Backbone)):
        names = model.autocast_weight_names()
        found += (weight for name, weight in model.named_parameters() if name in names)
        for layer in (x for x in model.modules() if isinstance(x, FrozenLinear)):
            found += layer.parameters()
        if model.adapter:
            found += model.emb.parameters()
    return {weight: compute_dtype for weight in found if not weight.requires_grad}


def held_bytes(model: nn.Module, dtype: torch.dtype, dtypes: Dtypes) -> dict[Tensor, int]:
    """Returns the size that `materialize` will give each parameter."""
    sizes: dict[Tensor, int] = {
        x: x.numel() * (dtypes.get(x, dtype) if x.is_floating_point() else x.dtype).itemsize
        for x in model.parameters()
    }
    for layer in model.modules():
        if isinstance(layer, FrozenLinear) and layer.scales is not None:
            sizes[layer.weight] = layer.shape[0] * layer.shape[1] // 2
    return sizes


class FrozenWeights:
    """Turns a trained model's frozen weights back into plain matrices, to save them.

    A weight that was only rounded is saved as its file holds it, so that an earlier run's small
    changes survive. A quantised one is saved dequantised, since the adapter has learned on that.
    """

    def __init__(self, model: nn.Module, weight_dtype: torch.dtype, dtypes: Dtypes) -> None:
        """Notes where the weights lie. Call it before `materialize` moves them."""
        self._layers = {name: x for name, x in model.named_modules() if isinstance(x, FrozenLinear)}
        self._are_narrower = any(
            dtypes.get(x, weight_dtype) != weight_dtype for x in model.parameters()
        )
        self._originals = {
            name: x.data
            for name, x in model.named_parameters()
            if not x.requires_grad and dtypes.get(x, weight_dtype) not in (x.dtype, torch.float32)
        }

    def restore(self, gathered: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Returns a state dict without `FrozenLinear`'s tensors. Each matrix is made when read."""
        if not (self._layers or self._originals or self._are_narrower):
            return gathered
        found = getters(gathered)
        found |= {name: get for name, get in getters(self._originals).items() if name in found}
        for name, layer in self._layers.items():
            if f"{name}.scales" in found:
                packed = gathered[f"{name}.weight"], gathered[f"{name}.scales"]
                found[f"{name}.weight"] = partial(_dequantized, layer, *packed)
            for part in ("scales", "down", "up"):
                found.pop(f"{name}.{part}", None)
        return LazyWeights(found)


def _dequantized(layer: FrozenLinear, codes: Tensor, scales: Tensor) -> Tensor:
    return layer.merged.add_to(nf4.dequantize(codes, scales, layer.shape), layer.name)


def _frozen(tensor: Tensor | None) -> nn.Parameter | None:
    return None if tensor is None else nn.Parameter(tensor, requires_grad=False)
