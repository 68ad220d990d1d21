from itertools import pairwise
from unittest import mock

import pytest
import torch

from rwkv_rlhf.optim import build_optimizer, lr_factor, parameter_groups
from rwkv_rlhf.options.run import OptimOptions
from tests.helpers import tiny_reward_model


def test_weight_decay_reaches_large_matrices_only():
    model = tiny_reward_model()
    groups = parameter_groups(model.named_parameters(), OptimOptions(lr=1, weight_decay=0.1))
    decayed = {id(x) for group in groups if group["weight_decay"] for x in group["params"]}
    names = {name.split(".")[-2] for name, x in model.named_parameters() if id(x) in decayed}
    assert names == {"emb", "receptance", "key", "value", "output"}
    assert sum(len(x["params"]) for x in groups) == sum(x.requires_grad for x in model.parameters())


def test_schedules_worked_out_on_paper():
    def factors(**options):
        return [lr_factor(step, 6, OptimOptions(warmup=2, **options)) for step in range(6)]

    assert factors(schedule="constant") == [0.5, 1, 1, 1, 1, 1]
    assert factors(schedule="linear") == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert factors(schedule="linear", final_lr_ratio=0.2) == pytest.approx(
        [0.5, 1, 1, 0.8, 0.6, 0.4]
    )
    assert factors(schedule="cosine") == pytest.approx([0.5, 1, 1, 0.85355, 0.5, 0.14645], abs=1e-5)


def test_the_rate_never_rises_after_the_warm_up_even_past_the_end():
    factors = [lr_factor(step, 50, OptimOptions(warmup=0.1)) for step in range(4, 200)]
    assert factors[0] == 1 and all(a >= b for a, b in pairwise(factors))


def test_the_optimizer_suits_the_device():
    from deepspeed.ops import adam

    def built(device, zero):
        named = tiny_reward_model().named_parameters()
        return build_optimizer(named, OptimOptions(lr=1), torch.device(device), zero)

    for zero in (None, {"stage": 2}):
        optimizer = built("cpu", zero)
        assert type(optimizer) is torch.optim.AdamW and optimizer.defaults["fused"]
    # FusedAdam needs a GPU, so only the choice is tested here. CPUAdam trains in test_strategies.
    with pytest.MonkeyPatch.context() as patch:
        for name in ("FusedAdam", "DeepSpeedCPUAdam"):
            patch.setattr(adam, name, lambda *_, name=name, **__: name)
        assert built("cuda", {"stage": 2}) == "FusedAdam"
        assert built("cuda", {"offload_optimizer": {"device": "cpu"}}) == "DeepSpeedCPUAdam"


@pytest.mark.skipif(torch.cuda.is_available(), reason="there FusedAdam may well build")
def test_a_fused_adam_that_cannot_be_built_gives_way_to_torchs():
    parameters = [("weight", torch.nn.Parameter(torch.ones(2, 2)))]
    with (
        mock.patch(
            "deepspeed.ops.adam.fused_adam.FusedAdamBuilder", side_effect=RuntimeError("no nvcc")
        ),
        pytest.warns(UserWarning, match="FusedAdam could not be built .no nvcc"),
    ):
        optimizer = build_optimizer(parameters, OptimOptions(lr=0.5), torch.device("cuda"), zero={})
    assert type(optimizer) is torch.optim.AdamW and optimizer.defaults["fused"]
