"""Checks that the saved model matches the trained one, before its folder is named `final/`."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rwkv_rlhf.distributed.sharding import full_shape, is_dtensor
from rwkv_rlhf.models import Backbone, load_backbone_mmap
from rwkv_rlhf.models.frozen import FrozenLinear
from rwkv_rlhf.models.parameters import clone_without_weights
from rwkv_rlhf.models.probe import computing_in_fp32, thin_out
from rwkv_rlhf.models.reward.model import RewardModel
from rwkv_rlhf.training.context import RunContext

_MAX_LOST_FRACTION = 0.02  # of the change that training made
_FP32_NOISE = 3e-5  # as a fraction of the outputs
_MAX_WEIGHT_ERROR = 0.02  # as a fraction of a tensor; ZeRO++ may gather weights in 8 bits
_SAMPLED_WEIGHTS = 1024  # of each tensor


class LiveProbe(NamedTuple):
    """What the model on its training device read and computed, in one pass on a fixed input."""

    outputs: Tensor
    weight_samples: dict[str, Tensor]


def probe_live_model(model: nn.Module, probe: Callable[[Any], Tensor]) -> LiveProbe:
    """Runs the probe, and samples each layer's weights while it runs. All ranks must call this.

    A sharded weight is whole at that moment, and was not gathered by the code that saves it.
    """
    samples = {}

    def sample(path: str, layer: nn.Module, *_: Any) -> None:
        for name, weight in layer.named_parameters(path, recurse=False):
            if not is_dtensor(weight) and weight.shape == full_shape(weight):
                samples[name] = _sample(weight).to("cpu", copy=True)

    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
        for path, layer in model.named_modules():
            if not isinstance(layer, FrozenLinear):  # which holds its weight in another form
                hooks.enter_context(layer.register_forward_pre_hook(partial(sample, path)))
        return LiveProbe(probe(model).float().cpu(), samples)


class SavedModelVerifier:
    """Reloads a saved model, and compares its weights and outputs with the trained model's.

    It computes in fp32 on rank 0's CPU, so that rounding cannot hide a small difference.
    """

    def __init__(
        self, context: RunContext, model: Backbone | RewardModel, probe: Callable[[Any], Tensor]
    ) -> None:
        """Records the untrained model's outputs.

        Call it before the weights are moved to the device or sharded. `probe` runs a model on a
        fixed input.
        """
        self._context, self._model, self._probe = context, model, probe
        self._empty_model = clone_without_weights(model)
        with computing_in_fp32(model, context.trainer_setup.weight_dtype):
            self.starting_outputs = probe(model)
        if isinstance(model, Backbone):
            model.starting_logits = thin_out(self.starting_outputs).tolist()

    def find_mismatch(
        self, folder: Path, weights: Mapping[str, Tensor], live: LiveProbe
    ) -> str | None:
        """Describes how the model in `folder` differs from the trained one, or returns None.

        `weights` are the trained weights, with any adapter not yet merged.
        """
        # Load the folder as a user would. Its remote code is safe to trust: it has already run.
        saved: Backbone | RewardModel
        if isinstance(backbone := self._model, Backbone):
            saved = load_backbone_mmap(folder, trust_remote_code=True)
        else:
            saved, backbone = RewardModel.load_mmap(folder, trust_remote_code=True), backbone.rwkv
        merged = backbone.merge_weights(weights)
        if not all(
            torch.equal(tensor.float(), merged[name].float())
            for name, tensor in saved.state_dict().items()
        ):
            return "its weights differ"
        del merged
        with computing_in_fp32(self._empty_model, weights=weights), computing_in_fp32(saved):
            trained_outputs, saved_outputs = map(self._probe, (self._empty_model, saved))

        gap, change = (
            _rms(saved_outputs - trained_outputs),
            _rms(trained_outputs - self.starting_outputs),
        )
        if not gap <= _MAX_LOST_FRACTION * change + _FP32_NOISE * max(_rms(trained_outputs), 1):
            return f"its outputs are off by {gap:.3g}, and training changed them by {change:.3g}"
        for name, read in live.weight_samples.items():
            gathered = _sample(weights[name]).to(read.dtype).float()
            if not _rms(gathered - read.float()) <= _MAX_WEIGHT_ERROR * _rms(gathered):
                return f"its {name} is not the one that the run computed with"
        # In less than fp32, rounding alone can move a real model's outputs by a sixth.
        precision = self._context.trainer_setup.trainer.precision
        if precision == "32-true" and not self._context.options.trainer.tf32:
            live_gap = float((saved_outputs - live.outputs).abs().max())
            if not live_gap <= 0.01 * max(float(live.outputs.abs().max()), 1):
                return f"its outputs are off by {live_gap:.3g}"
        return None


def _sample(weight: Tensor) -> Tensor:
    return weight.detach().flatten()[:: weight.numel() // _SAMPLED_WEIGHTS + 1]


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
