"""LoRA and state tuning: adapters that train a small change to a frozen model.

A saved model has the change merged into its weights.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rwkv_rlhf.distributed import compat
from rwkv_rlhf.errors import UserError, first_line, join_first
from rwkv_rlhf.models.merged_adapter import LORA_FILE, LORA_PREFIX, MergedAdapter
from rwkv_rlhf.models.parameters import block_linears, clone_sharing_weights, weights_digest
from rwkv_rlhf.models.rwkv.layers import MatrixMixer
from rwkv_rlhf.models.rwkv.weight_names import REWARD_KEYS
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.storage.model_folder import ADAPTER
from rwkv_rlhf.storage.weights import LazyWeights, getters, read_weights, write_weights
from rwkv_rlhf.support.extras import require_extra
from rwkv_rlhf.support.json_files import check_format, read_json

ADAPTER_FORMAT = 1
HEADS = "heads.safetensors"


class Adapter(ABC):
    """A small trainable part, attached to a frozen model."""

    kind: str

    def __init__(self, model: nn.Module) -> None:
        self.base = weights_digest(model)
        self.earlier: MergedAdapter | None = getattr(model, "merged_adapter", None)
        # The format that the base is held in, or that an earlier run has rounded it to.
        self.quantization = self.earlier.quantization if self.earlier else None
        model.requires_grad_(False)

    @abstractmethod
    def reference_mode(self) -> AbstractContextManager[None]:
        """Returns a context manager in which the model computes what it did before training."""

    @abstractmethod
    def merge_weights(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Merges the adapter into `weights`, and returns the equivalent plain state dict."""

    @abstractmethod
    def _write(self, folder: Path, weights: Mapping[str, Tensor]) -> None: ...

    def write(self, folder: Path, weights: Mapping[str, Tensor], settings: dict[str, Any]) -> None:
        """Saves the adapter to `folder`, without the base model's weights.

        A reward model's head and token-kind embeddings are saved with it.
        """
        folder.mkdir()
        own = {name.removeprefix("rwkv."): get for name, get in getters(weights).items()}
        self._write(folder, LazyWeights(own))
        if self.earlier:
            self.earlier.write_as_earlier(folder)
        if heads := {name: weights[name] for name in REWARD_KEYS if name in weights}:
            write_weights(folder / HEADS, heads)
        about = {"kind": self.kind, "base": self.base, "template": None} | settings
        about |= {"quantization": self.quantization} if self.quantization else {}
        atomic.write_json(folder / "adapter.json", {"format_version": ADAPTER_FORMAT} | about)


class StateTuning(Adapter):
    """An adapter that trains only the initial recurrent state of each RWKV layer."""

    kind = "state"

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.mixers = [module for module in model.modules() if isinstance(module, MatrixMixer)]
        if not self.mixers:
            raise UserError("State tuning needs RWKV-5 or later. Set adapter.kind to lora.")
        for mixer in self.mixers:
            heads, size = mixer.head_shape
            mixer.time_state_change = nn.Parameter(torch.zeros(heads, size, size))

    def reference_mode(self) -> AbstractContextManager[None]:
        return _setting(self.mixers, "changed", False)

    def merge_weights(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        def changed(state: str) -> Tensor:
            return weights[f"{state}_change"].float() + weights.get(state, 0)

        merged = getters(weights)
        for name in [name for name in weights if name.endswith("_change")]:
            del merged[name]
            state = name.removesuffix("_change")
            merged[state] = partial(changed, state)
        return LazyWeights(merged)

    def _write(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        merged = self.merge_weights(weights)
        states = {name: merged[name] for name in merged if "time_state" in name}
        write_weights(folder / "state.safetensors", states)


class Lora(Adapter):
    """A LoRA adapter. It is built with peft, and saved in a format that peft can load."""

    kind = "lora"

    def __init__(self, model: nn.Module, rank: int, alpha: int, targets: Sequence[str]) -> None:
        require_extra("hf", "LoRA", "peft")
        import peft

        super().__init__(model)
        linear = list(block_linears(model))
        kinds = sorted({re.split(r"\.\d+\.", name)[-1] for name in linear})
        for target in targets:
            if not any(f".{name}".endswith(f".{target}") for name in linear):
                raise UserError(
                    f"adapter.targets has {target}, which matches no layer. "
                    f"Choose from: {join_first(kinds, 20)}."
                )
        self.config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=[*targets] or kinds)
        with _setting([model], "vision", None):  # its layers may have the same names
            peft.inject_adapter_in_model(self.config, model)
        self.layers = {
            name: module for name, module in model.named_modules() if hasattr(module, "lora_A")
        }
        self._start: list[str] = []  # the peft adapters that are active in reference mode
        for layer in self.layers.values():  # peft gave them the base weights' dtype
            layer.lora_A.float(), layer.lora_B.float()

    @classmethod
    def from_pretrained(cls, model: nn.Module, folder: Path, reference: bool) -> "Lora":
        """Attaches the LoRA adapter saved in `folder` to `model`, for further training.

        With `reference`, a frozen copy of the adapter is kept, so that `reference_mode` can run the
        model as it was loaded.
        """
        about, config = read_adapter_config(folder), read_json(folder / "adapter_config.json")
        lora = cls(model, config["r"], config["lora_alpha"], config["target_modules"])
        if about["base"] != lora.base:
            raise UserError(
                f"{folder} was trained on another model.base. Set model.base to that model, or "
                "leave adapter.path unset to continue from the merged model."
            )
        stored = read_weights(folder / LORA_FILE)
        lora._start = ["start"] if reference else []
        for name, layer in lora.layers.items():
            for part, modules in (("lora_A", layer.lora_A), ("lora_B", layer.lora_B)):
                try:
                    modules["default"].weight.data.copy_(
                        stored[f"{LORA_PREFIX}{name}.{part}.weight"]
                    )
                except (KeyError, RuntimeError) as error:
                    raise UserError(f"{folder} is damaged: {first_line(error)}.") from error
            for adapter_name in lora._start:
                for table in (layer.lora_A, layer.lora_B, layer.lora_dropout):
                    table[adapter_name] = clone_sharing_weights(table["default"]).requires_grad_(
                        False
                    )
                layer.scaling[adapter_name] = layer.scaling["default"]
        return lora

    def reference_mode(self) -> AbstractContextManager[None]:
        return _setting([*self.layers.values()], compat.PEFT_ACTIVE_ADAPTERS, self._start)

    def merge_weights(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        # In fp32: in bf16, a change much smaller than the weight would be lost to rounding.
        def updated(layer: str) -> Tensor:
            a, b = (weights[f"{layer}.lora_{part}.default.weight"].float() for part in "AB")
            base, scale = (
                weights[f"{layer}.base_layer.weight"],
                self.config.lora_alpha / self.config.r,
            )
            with torch.autocast(a.device.type, enabled=False):
                return torch.addmm(base.float(), b, a, alpha=scale)

        merged = {}
        for name, get in getters(weights).items():
            if name.endswith(".base_layer.weight"):
                get = partial(updated, name.removesuffix(".base_layer.weight"))
            if ".lora_" not in name:
                merged[name.replace(".base_layer", "")] = get
        return LazyWeights(merged)

    def _write(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        own = {name: weights[name] for name in weights if name.endswith(".default.weight")}
        named = {LORA_PREFIX + name.replace(".default", ""): tensor for name, tensor in own.items()}
        write_weights(folder / LORA_FILE, named)
        self.config.save_pretrained(str(folder))


def adapter_folder(source: str) -> Path:
    """Returns the adapter subfolder if `source` is a model folder with one, or else `source`."""
    path = Path(source).expanduser()
    return path / ADAPTER if (path / ADAPTER).is_dir() else path


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """Reads a LoRA folder's `adapter.json`.

    Raises UserError if the folder holds no LoRA adapter.
    """
    if not (folder / "adapter.json").is_file():
        raise UserError(f"{folder} is not an adapter folder, such as runs/sft/final/adapter.")
    about = read_json(folder / "adapter.json")
    check_format(folder, about.get("format_version"), ADAPTER_FORMAT)
    if about["kind"] != Lora.kind:
        raise UserError(
            "To continue state tuning, set model.base to the earlier run's final/ folder, and "
            "leave adapter.path unset."
        )
    return about


@contextmanager
def _setting(owners: Sequence[object], name: str, value: object) -> Iterator[None]:
    before = [getattr(owner, name) for owner in owners]
    try:
        for owner in owners:
            setattr(owner, name, value)
        yield
    finally:
        for owner, value_before in zip(owners, before, strict=True):
            setattr(owner, name, value_before)
