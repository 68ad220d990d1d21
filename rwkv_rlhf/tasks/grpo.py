"""GRPO and RLOO. The loss is the mean over a minibatch's tokens, not first over each reply."""

from torch import Tensor

from rwkv_rlhf.data.schedule import MicroBatch
from rwkv_rlhf.objectives.grpo import group_advantages, grpo_loss, leave_one_out_advantages
from rwkv_rlhf.options.policy import GRPOOptions
from rwkv_rlhf.tasks.language import compute_log_probs
from rwkv_rlhf.tasks.online import OnlineTask
from rwkv_rlhf.tasks.rollout import Rollout


class GRPOTask(OnlineTask):
    options: GRPOOptions

    def credit(self, rollout: Rollout, scores: Tensor) -> None:
        if self.options.method == "grpo":
            advantages = group_advantages(scores)
        else:
            charged = scores - self.options.kl_coef * rollout.log_ratio.sum(-1)
            advantages = leave_one_out_advantages(charged)
        rollout.per_token["advantages"] = advantages[..., None] * rollout.mask
        self.tally.add("train/flat_groups", scores.amax(-1) == scores.amin(-1))

    def loss(self, rollout: Rollout, epoch: int, minibatch: list[int], share: MicroBatch) -> Tensor:
        options, prompts = self.options, share.indices
        old, reference, advantages = (
            rollout.take(name, prompts).to(self.device)
            for name in ("log_probs", "reference", "advantages")
        )
        batch = self.pack([rollout.examples[index] for index in prompts])
        log_probs = compute_log_probs(self.model, batch, self.temperature).log_probs
        kl_coef = options.kl_coef * (options.method == "grpo")
        losses, clipped = grpo_loss(log_probs, old, reference, advantages, options.clip, kl_coef)
        self.note(share, policy_loss=losses, policy_clip_fraction=clipped)
        return losses.sum() / int(rollout.mask[minibatch].sum())
