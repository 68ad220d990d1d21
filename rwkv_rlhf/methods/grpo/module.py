"""GRPO, and the other methods that need no critic."""

from collections.abc import Callable

from torch import Tensor

from rwkv_rlhf import console
from rwkv_rlhf.data.tokenized.batches import MicroBatch
from rwkv_rlhf.generation.decoding.requests import Request, total_scores
from rwkv_rlhf.methods.grpo.options import GRPORunOptions
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.log_probs import compute_log_probs, pack_examples
from rwkv_rlhf.objectives import grpo
from rwkv_rlhf.optim import FUSED_BACKWARD_OPTIMIZERS
from rwkv_rlhf.rl.module import Minibatch
from rwkv_rlhf.rl.policy_gradient import PolicyGradientModule
from rwkv_rlhf.rl.rollout import AdvantageEstimates, Rollout, TokenInputs
from rwkv_rlhf.training.context import RunContext


class GRPOModule(PolicyGradientModule):
    """Trains a policy with GRPO or another policy-gradient method that needs no critic.

    The baseline for a reply's advantage comes from the rewards of the other sampled replies.
    """

    options: GRPORunOptions

    def __init__(self, context: RunContext, backbone: Backbone) -> None:
        super().__init__(context, backbone)
        options = self.options.grpo
        updates_once = options.epochs * options.minibatches == 1
        # A KL in the reward is needed before the update, and LOMO updates before the KL is checked.
        has_kl_in_reward = options.method != "grpo" and options.kl_coef > 0
        is_fused = self.options.optim.name in FUSED_BACKWARD_OPTIMIZERS
        self.has_one_pass = updates_once and not (has_kl_in_reward or is_fused)
        if options.clip_high and updates_once:
            console.info(
                "With one update for each rollout, the probability ratio stays 1, so clipping has "
                "no effect. For more updates, raise grpo.minibatches."
            )

    def choose_groups(
        self, groups: list[Request], sample_more: Callable[[], list[Request]]
    ) -> list[Request]:
        """Replaces groups whose replies all have the same reward (DAPO's dynamic sampling).

        It samples up to `grpo.dynamic_sampling` extra batches, and keeps any such group for which
        it finds no replacement.
        """
        is_flat = grpo.is_flat(total_scores(groups))
        if self.options.grpo.samples > 1:
            self.train_metrics.add("train/flat_groups", is_flat)
        chosen, places, rounds = list(groups), is_flat.nonzero()[:, 0].tolist(), 0
        while places and rounds < self.options.grpo.dynamic_sampling:
            rounds += 1
            for each in sample_more():
                if places and not grpo.is_flat(total_scores([each])):
                    chosen[places.pop(0)] = each
        if self.options.grpo.dynamic_sampling:
            self.train_metrics.add("train/refill_batches", rounds)
            self.train_metrics.add("train/flat_groups_left", len(places) / len(groups))
        return chosen

    def compute_advantages(self, rollout: Rollout, scores: Tensor) -> AdvantageEstimates:
        options, mask = self.options.grpo, rollout.loss_mask
        if options.method == "reinforce_pp":
            return AdvantageEstimates(
                grpo.reinforce_pp_advantages(scores, rollout.ref_log_ratio, mask, options.kl_coef)
            )
        if options.method == "grpo":
            advantages = grpo.group_advantages(scores, options.scale_advantages or "group")
        else:
            rewards = scores - options.kl_coef * rollout.kl
            advantages = grpo.leave_one_out_advantages(rewards, options.scale_advantages or "none")
        return AdvantageEstimates(advantages[..., None].where(mask, 0))

    def compute_loss(
        self, rollout: Rollout, inputs: TokenInputs, minibatch: Minibatch, microbatch: MicroBatch
    ) -> Tensor:
        options, temperature = self.options.grpo, self.options.sampling.temperature
        batch = pack_examples([rollout.examples[x] for x in microbatch.indices], self.device)
        entropy = self.has_one_pass or options.entropy_coef > 0
        current = compute_log_probs(self.model, batch, temperature, entropy)
        if self.has_one_pass:
            inputs = self.take_as_old(current, inputs, microbatch)
        losses, clipped = self.compute_policy_loss(current.log_probs, inputs)
        # The other methods have the KL in the reward, and a custom loss adds its own KL term.
        if options.method == "grpo" and options.kl_coef and not self.custom_loss:
            assert inputs.ref_log_probs is not None
            kl = grpo.kl_penalty(current.log_probs, inputs.old_log_probs, inputs.ref_log_probs)
            losses = losses + options.kl_coef * kl
        self.add_microbatch_metrics(microbatch, policy_loss=losses, policy_clip_fraction=clipped)
        return self.reduce_losses(losses, current.entropy, inputs)
