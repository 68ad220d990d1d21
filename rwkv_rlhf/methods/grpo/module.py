"""GRPO and RLOO. The loss is the mean over a minibatch's tokens, not first over each reply."""

from torch import Tensor

from rwkv_rlhf.data.schedule import MicroBatch
from rwkv_rlhf.methods.grpo.options import GRPORunOptions
from rwkv_rlhf.models.log_probs import compute_log_probs, pack_examples
from rwkv_rlhf.objectives.grpo import group_advantages, grpo_loss, leave_one_out_advantages
from rwkv_rlhf.rl.module import AdvantageEstimates, Minibatch, OnlineModule
from rwkv_rlhf.rl.rollout import Rollout


class GRPOModule(OnlineModule):
    """A reply's baseline is the other replies to its prompt, so there is no critic."""

    options: GRPORunOptions

    def compute_advantages(self, rollout: Rollout, scores: Tensor) -> AdvantageEstimates:
        options = self.options.grpo
        if options.method == "grpo":
            advantages = group_advantages(scores)
        else:
            advantages = leave_one_out_advantages(scores - options.kl_coef * rollout.kl)
        self.train_metrics.add("train/flat_groups", scores.amax(-1) == scores.amin(-1))
        return AdvantageEstimates(advantages[..., None].where(rollout.loss_mask, 0))

    def compute_loss(
        self,
        rollout: Rollout,
        estimates: AdvantageEstimates,
        minibatch: Minibatch,
        microbatch: MicroBatch,
    ) -> Tensor:
        options, prompts = self.options.grpo, microbatch.indices
        old_log_probs, ref_log_probs, advantages = (
            self.to_device(rollout.select_tokens(per_token, prompts))
            for per_token in (rollout.log_probs, rollout.ref_log_probs, estimates.advantages)
        )
        batch = pack_examples([rollout.examples[index] for index in prompts], self.device)
        log_probs = compute_log_probs(
            self.model, batch, self.options.sampling.temperature
        ).log_probs
        kl_coef = options.kl_coef if options.method == "grpo" else 0.0  # RLOO's is in the reward
        losses, clipped = grpo_loss(
            log_probs, old_log_probs, ref_log_probs, advantages, options.clip, kl_coef
        )
        if self.custom_loss:
            losses = self.custom_loss(
                log_probs=log_probs,
                old_log_probs=old_log_probs,
                ref_log_probs=ref_log_probs,
                advantages=advantages,
            )
        self.add_microbatch_metrics(microbatch, policy_loss=losses, policy_clip_fraction=clipped)
        return losses.sum() / rollout.count_tokens(minibatch.prompt_indices)
