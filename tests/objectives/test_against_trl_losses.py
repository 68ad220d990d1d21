"""Each variant's loss and gradient, beside TRL's own code on the same log-probabilities."""

from types import SimpleNamespace

import datasets
import pytest
import torch
import trl
import trl.rewards
from trl.experimental.gkd import GKDTrainer

from rwkv_rlhf.methods.grpo.module import GRPOModule
from rwkv_rlhf.models.log_probs import TokenLogProbs
from rwkv_rlhf.objectives.distillation import generalized_jsd
from rwkv_rlhf.objectives.grpo import group_advantages
from rwkv_rlhf.objectives.policy_gradient import overlong_penalty
from rwkv_rlhf.rl.module import Minibatch
from rwkv_rlhf.rl.rollout import AdvantageEstimates, Rollout
from tests.helpers import tiny_transformer, trained

PROMPTS, SAMPLES, TIME = 4, 2, 12
SEQUENCE = {"importance_sampling_level": "sequence", "loss_type": "grpo"}
# Our options, and TRL's.
VARIANTS = {
    "default": ({"kl_coef": 0.3}, {"beta": 0.3}),
    "dapo": ({"preset": "dapo"}, {"epsilon_high": 0.28}),
    "dr_grpo": ({"preset": "dr_grpo"}, {"loss_type": "dr_grpo"}),
    "gspo": ({"preset": "gspo"}, SEQUENCE | {"epsilon": 3e-4, "epsilon_high": 4e-4}),
    "gspo, wide": (
        {"preset": "gspo", "clip": 0.2, "clip_high": 0.3, "kl_coef": 0.1},
        SEQUENCE | {"epsilon_high": 0.3, "beta": 0.1},
    ),
    "cispo": ({"preset": "cispo"}, {"loss_type": "cispo", "epsilon_high": 5}),
    "sampler gap": ({"max_sampler_weight": 2, "kl_coef": 0.3}, {"beta": 0.3}),
    "entropy": (
        {"preset": "dr_grpo", "entropy_coef": 0.5},
        {"loss_type": "dr_grpo", "entropy_coef": 0.5},
    ),
    "truncated": ({"kl_coef": 0, "mask_truncated": True}, {}),
    "truncated, by reply": (
        {"kl_coef": 0, "mask_truncated": True, "loss_normalization": "sequence"},
        {"loss_type": "grpo"},
    ),
}


@pytest.fixture(scope="module")
def their_trainer(tmp_path_factory):
    tiny_transformer(folder := tmp_path_factory.mktemp("base"))
    prompts = datasets.Dataset.from_list([{"prompt": "a"}] * 8)

    def build(**options):
        options |= {"max_completion_length": TIME, "use_cpu": True, "bf16": False}
        config = trl.GRPOConfig(f"{folder}/out", report_to="none", **options)
        return trl.GRPOTrainer(str(folder), lambda **_: [], config, prompts)

    return build


@pytest.mark.parametrize(("ours", "theirs"), VARIANTS.values(), ids=VARIANTS)
def test_the_loss_and_its_gradient(grpo, their_trainer, monkeypatch, ours, theirs):
    """Ours goes through the module, in two micro-batches. The mask has holes, as with tools."""
    shape = (PROMPTS, SAMPLES, TIME)
    mask = (torch.arange(TIME) < torch.randint(3, TIME, (*shape[:2], 1))) & (
        torch.rand(shape) > 0.2
    )
    current = (-torch.rand(2, *shape)).requires_grad_()  # log-probabilities, and entropies
    old, reference, sampler = current[0].detach() + torch.randn(3, *shape)
    advantages, stopped = torch.randn(shape[:2]), torch.rand(shape[:2]) > 0.4

    settings = {f"grpo.{name}": value for name, value in ours.items()}
    settings |= {"trainer.max_steps": 0, "data.val": None, "data.val_fraction": 0}
    settings |= {"data.batch_size": 2, "trainer.accumulate_grad_batches": 2, "grpo.iterations": 0}
    settings |= {"data.max_tokens": 0}  # which keeps the micro-batches apart
    module = trained("grpo", grpo | settings)
    examples = [SimpleNamespace(num_tokens=1, index=index) for index in range(PROMPTS)]
    rollout = Rollout(
        examples, stopped, mask.sum(-1), advantages, mask, sampler, old, old, reference
    )
    losses = []
    name = GRPOModule.__module__
    monkeypatch.setattr(f"{name}.pack_examples", lambda given, _: [x.index for x in given])
    monkeypatch.setattr(
        f"{name}.compute_log_probs",
        lambda _, rows, *__: TokenLogProbs(*current[:, rows][:, mask[rows]], None),
    )
    module.update_weights = lambda closures, _: losses.extend(closure() for closure in closures)
    estimates = AdvantageEstimates(advantages[..., None].where(mask, 0))
    module._update(rollout, estimates, Minibatch(list(range(PROMPTS)), 0), None)
    assert len(losses) == 2

    trainer = their_trainer(**theirs)
    trainer.model.eval()
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (*current.flatten(1, 2), None)
    if "max_sampler_weight" in ours:
        trainer.use_vllm, trainer.vllm_importance_sampling_mode = True, "token_truncate"
        trainer.vllm_importance_sampling_clip_max = 2
    if "mask_truncated" in ours:  # TRL does this to the mask as it generates
        mask = mask & stopped[..., None]
    tokens = torch.zeros(PROMPTS * SAMPLES, TIME).long()
    inputs = {"prompt_ids": tokens, "prompt_mask": tokens, "completion_ids": tokens}
    inputs |= {"advantages": advantages.flatten(), "num_items_in_batch": mask.sum()}
    tables = {"old_per_token_logps": old, "ref_per_token_logps": reference}
    tables |= {"sampling_per_token_logps": sampler, "completion_mask": mask.long()}
    expected = trainer._compute_loss(
        trainer.model, inputs | {x: y.flatten(0, 1) for x, y in tables.items()}
    )
    torch.testing.assert_close(sum(losses), expected)
    gradients = [torch.autograd.grad(loss, current)[0] for loss in (sum(losses), expected)]
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-5)
    assert gradients[0].abs().max() > 1e-3


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_the_advantages(their_trainer, scale):
    scores = torch.tensor([[0.0, 1, 3, 3], [2, torch.nan, 5, 1]])
    trainer = their_trainer(scale_rewards=scale, num_generations=4)
    trainer._calculate_rewards = lambda *_, **__: scores.reshape(-1, 1)
    found = trainer._generate_and_score_completions([{"prompt": "a"}] * 8)["advantages"]
    torch.testing.assert_close(group_advantages(scores, scale).flatten(), found)


def test_the_overlong_penalty():
    lengths = torch.arange(1, 21)
    theirs = trl.rewards.get_soft_overlong_punishment(20, 4)([[0] * n for n in lengths])
    assert (-overlong_penalty(lengths, 20, 4)).tolist() == pytest.approx(theirs)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_distillations_loss_and_its_gradient(beta):
    student, teacher = torch.randn(2, 5, 7)
    student.requires_grad_()
    losses = (
        generalized_jsd(student, teacher, beta).mean(),
        GKDTrainer.generalized_jsd_loss(student, teacher, beta=beta),
    )
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, student)[0] for loss in losses))
