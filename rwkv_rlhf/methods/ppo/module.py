"""Trains a policy and a critic with PPO.

It departs from the paper as is usual for language models: the KL from the reference model is
subtracted from the reward at each token, and the value loss is clipped like the policy loss.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from rwkv_rlhf import console
from rwkv_rlhf.data.dataset import load_dataset
from rwkv_rlhf.data.schemas.kinds import SUPERVISED
from rwkv_rlhf.data.tokenized.batches import MicroBatch
from rwkv_rlhf.data.tokenized.examples import Example, Truncation
from rwkv_rlhf.methods.ppo.critic import build_critic
from rwkv_rlhf.methods.ppo.options import PPORunOptions
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.heads import ScalarHead
from rwkv_rlhf.models.log_probs import TokenLogProbs, compute_log_probs, pack_examples
from rwkv_rlhf.models.parameters import weights_digest
from rwkv_rlhf.objectives import ppo
from rwkv_rlhf.packing import PackedBatch
from rwkv_rlhf.rl.module import Minibatch
from rwkv_rlhf.rl.policy_gradient import PolicyGradientModule
from rwkv_rlhf.rl.rollout import AdvantageEstimates, Rollout, TokenInputs
from rwkv_rlhf.training.context import RunContext


class PPOModule(PolicyGradientModule):
    """Trains a policy and a critic with PPO. They share one optimizer and one backward pass."""

    options: PPORunOptions

    def __init__(self, context: RunContext, backbone: Backbone) -> None:
        super().__init__(context, backbone)
        self.critic = build_critic(self.options, self.reward, backbone)
        self.kl_coef = self.options.ppo.kl_coef
        self.sft_examples = _load_sft_examples(self.options, backbone)
        self._max_sft_tokens = max((example.num_tokens for example in self.sft_examples), default=0)

    def run_policy(self, batch: PackedBatch) -> TokenLogProbs:
        return self._run_policy_and_critic(batch, batch, self.options.sampling.temperature, True)

    def compute_advantages(self, rollout: Rollout, scores: Tensor) -> AdvantageEstimates:
        options, values = self.options.ppo, rollout.values
        mask = rollout.loss_mask & ~scores.isnan()[..., None]
        assert values is not None
        rewards = ppo.token_rewards(scores, rollout.ref_log_ratio, mask, self.kl_coef)
        if options.step_rewards and rollout.step_rewards is not None:
            rewards = ppo.pay_early(rewards, rollout.step_rewards, mask)
        advantages = ppo.gae(rewards, values, mask, options.gamma, options.lam)
        returns = advantages + values

        if mask.any():
            explained = ppo.explained_variance(values[mask], returns[mask])
            self.train_metrics.add("train/explained_variance", explained)
        self.train_metrics.add("train/kl_coef", self.kl_coef)
        if options.kl_target:
            kl, horizon_fraction = float(rollout.kl.mean()), scores.numel() / options.kl_horizon
            self.kl_coef = ppo.adapt_kl_coef(self.kl_coef, kl, options.kl_target, horizon_fraction)
        return AdvantageEstimates(
            ppo.whiten(advantages, mask) if options.whiten else advantages, returns
        )

    def compute_loss(
        self, rollout: Rollout, inputs: TokenInputs, minibatch: Minibatch, microbatch: MicroBatch
    ) -> Tensor:
        options, prompts = self.options.ppo, microbatch.indices
        assert inputs.old_values is not None and inputs.returns is not None

        # SFT examples are packed into the same batch, after the replies, with temperature 1.
        examples = [rollout.examples[index] for index in prompts]
        sft_examples = self._sft_examples_for(prompts, minibatch.epoch)
        old_log_probs = inputs.old_log_probs
        reply_batch, reply_tokens = pack_examples(examples, self.device), len(old_log_probs)
        batch = (
            pack_examples([*examples, *sft_examples], self.device) if sft_examples else reply_batch
        )
        temperature = old_log_probs.new_ones(reply_tokens + _count_loss_tokens(sft_examples), 1)
        temperature[:reply_tokens] = self.options.sampling.temperature
        current = self._run_policy_and_critic(
            batch, reply_batch, temperature, entropy=options.entropy_coef > 0
        )
        assert current.values is not None
        log_probs, sft_losses = current.log_probs[:reply_tokens], -current.log_probs[reply_tokens:]
        values = current.values[:reply_tokens]

        policy_losses, policy_clipped = self.compute_policy_loss(log_probs, inputs)
        value_losses, value_clipped = ppo.value_loss(
            values, inputs.old_values, inputs.returns, options.value_clip
        )
        self.add_microbatch_metrics(
            microbatch,
            policy_loss=policy_losses,
            value_loss=value_losses,
            policy_clip_fraction=policy_clipped,
            value_clip_fraction=value_clipped,
            ratio_gap=(log_probs - old_log_probs).expm1().abs(),
            sft_loss=sft_losses,
        )
        losses = policy_losses + options.value_coef * value_losses
        loss = self.reduce_losses(losses, current.entropy[:reply_tokens], inputs)
        if sft_examples:
            sft_tokens = _count_loss_tokens(self._sft_examples_for(*minibatch))
            loss = loss + options.sft_coef * sft_losses.sum() / sft_tokens
        return loss

    def example_token_counts(self, rollout: Rollout, minibatch: Minibatch) -> list[int]:
        sft_tokens = (example.num_tokens for example in self._sft_examples_for(*minibatch))
        return [
            tokens + next(sft_tokens, 0)
            for tokens in super().example_token_counts(rollout, minibatch)
        ]

    def max_example_tokens(self, example: Example) -> int:
        return super().max_example_tokens(example) + self._max_sft_tokens

    def group_peak_lr(self, group: Mapping[str, Any]) -> float:
        policy_lr = super().group_peak_lr(group)
        if not group["critic"]:
            return policy_lr
        if self.options.ppo.critic_lr is not None:
            return self.options.ppo.critic_lr
        # A zero-initialised head would barely move at a pretrained policy's learning rate.
        if isinstance(self.critic, ScalarHead):
            return max(policy_lr, 0.1 / self.backbone.architecture.width)
        return policy_lr

    def fixed_on_resume(self) -> dict[str, Any]:
        critic = self.critic
        return {
            "the critic": "a head"
            if isinstance(critic, ScalarHead)
            else weights_digest(critic.pred_reward)
        }

    def training_state(self) -> dict[str, Any]:
        return super().training_state() | {
            "kl_coef": self.kl_coef if self.options.ppo.kl_target else None
        }

    def load_training_state(self, state: Mapping[str, Any]) -> None:
        super().load_training_state(state)
        if state["kl_coef"] is not None and self.options.ppo.kl_target:
            self.kl_coef = state["kl_coef"]

    def _run_policy_and_critic(
        self, batch: PackedBatch, replies: PackedBatch, temperature: Tensor | float, entropy: bool
    ) -> TokenLogProbs:
        """`replies` is `batch` without any SFT examples, which a separate critic need not read."""
        critic = self.critic
        if isinstance(critic, ScalarHead):
            return compute_log_probs(self.model, batch, temperature, entropy, critic)
        current = compute_log_probs(self.model, batch, temperature, entropy)
        outputs = critic.head_outputs(replies, replies.previous[replies.loss_positions])
        rewards = critic.readout.mean_reward(outputs)
        return current._replace(values=(rewards - critic.offset) / critic.scale)

    def _sft_examples_for(self, prompts: list[int], epoch: int) -> list[Example]:
        """Returns one SFT example for each prompt index, or none if `ppo.sft_data` is unset."""
        if not self.sft_examples:
            return []
        turn = self.completed_steps * self.options.ppo.epochs + epoch
        indices = self.context.batch_plan.full_step_indices(turn, len(self.sft_examples))
        return [self.sft_examples[indices[prompt]] for prompt in prompts]


def _count_loss_tokens(examples: Sequence[Example]) -> int:
    return sum(sum(example.response_lengths) for example in examples)


def _load_sft_examples(options: PPORunOptions, policy: Backbone) -> Sequence[Example]:
    if not options.ppo.sft_data:
        return ()
    console.info(f"Mixing in the SFT loss on {options.ppo.sft_data}.")
    data = replace(options.data, train=[options.ppo.sft_data], val=[], val_fraction=0, columns={})
    truncation = Truncation(data.max_length, keep_eos=False)
    return load_dataset(data, SUPERVISED, policy.chat_format, truncation).train
