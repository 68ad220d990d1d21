"""Checks that the saved model matches the trained one, before its folder is named `final/`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rwkv_rlhf.models import Backbone, load_backbone_mmap
from rwkv_rlhf.models.parameters import clone_without_weights
from rwkv_rlhf.models.probe import computing_in_fp32, thin_out
from rwkv_rlhf.models.reward.model import RewardModel
from rwkv_rlhf.training.context import RunContext

_MAX_LOST_FRACTION = 0.02  # of the change that training made
_FP32_NOISE = 3e-5  # as a fraction of the outputs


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
        self, folder: Path, weights: Mapping[str, Tensor], live_outputs: Tensor
    ) -> str | None:
        """Describes how the model in `folder` differs from the trained one, or returns None.

        `weights` are the trained weights, with any adapter not yet merged. `live_outputs` are the
        probe's outputs from the model on its training device.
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
        # The live model rounds in its own way, so this can only catch weights gathered wrongly.
        precision = self._context.trainer_setup.trainer.precision
        in_fp32 = precision == "32-true" and not self._context.options.trainer.tf32
        rounding = 0.01 if in_fp32 else 0.2
        live_gap = float((saved_outputs - live_outputs).abs().max())
        if not live_gap <= rounding * max(float(live_outputs.abs().max()), 1):
            return f"its outputs are off by {live_gap:.3g}"
        return None


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
