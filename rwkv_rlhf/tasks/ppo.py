"""PPO. It departs from the paper as is usual for language models: the KL from the starting model
is charged as a reward at each token, and the critic's loss is clipped like the policy's."""

from collections.abc import Sequence

from torch import Tensor, nn

from rwkv_rlhf.data.examples import Example
from rwkv_rlhf.data.schedule import MicroBatch
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.heads import ScalarHead
from rwkv_rlhf.models.reward_model import RewardBatch, RewardModel
from rwkv_rlhf.objectives import ppo
from rwkv_rlhf.optim import peak_lr
from rwkv_rlhf.options.policy import PPOOptions, SamplingOptions
from rwkv_rlhf.packing import PackedBatch, TokenKind
from rwkv_rlhf.tasks.language import TokenLogProbs, compute_log_probs, response_tokens
from rwkv_rlhf.tasks.online import OnlineTask
from rwkv_rlhf.tasks.rollout import Reward, Rollout
from rwkv_rlhf.tasks.task import Plan


class PPOTask(OnlineTask):
    options: PPOOptions

    def __init__(
        self,
        plan: Plan,
        model: Backbone,
        reward: Reward,
        options: PPOOptions,
        sampling: SamplingOptions,
        critic: RewardModel | None = None,
        demonstrations: Sequence[Example] = (),
    ) -> None:
        super().__init__(plan, model, reward, options, sampling)
        self.demonstrations, self.kl_coef = demonstrations, options.kl_coef
        self._longest_demonstration = max((each.num_tokens for each in demonstrations), default=0)
        if options.kl_target:
            self.remembered = (*self.remembered, "kl_coef")
        width, lr = model.architecture.width, peak_lr(plan.optim)
        self.critic = critic or ScalarHead(width)
        if isinstance(self.critic, ScalarHead):
            nn.init.zeros_(self.critic.weight)
            lr = max(lr, 0.1 / width)  # at a pretrained policy's rate it would never leave zero
        self.critic_lr = lr if options.critic_lr is None else options.critic_lr

    def extras(self, batch: PackedBatch, prediction: TokenLogProbs) -> dict[str, Tensor]:
        return {"values": self._values(batch, prediction.hidden)}

    def most_tokens(self, example: Example) -> int:
        return super().most_tokens(example) + self._longest_demonstration

    def pass_tokens(self, rollout: Rollout, epoch: int, prompts: list[int]) -> list[int]:
        shown = (each.num_tokens for each in self._shown(epoch, prompts))
        return [own + next(shown, 0) for own in super().pass_tokens(rollout, epoch, prompts)]

    def credit(self, rollout: Rollout, scores: Tensor) -> None:
        options, mask, values = self.options, rollout.mask, rollout.per_token["values"]
        rewards = ppo.token_rewards(scores, rollout.log_ratio, mask, self.kl_coef)
        advantages = ppo.gae(rewards, values, mask, options.gamma, options.lam)
        rollout.per_token["returns"] = returns = advantages + values
        rollout.per_token["advantages"] = (
            ppo.whiten(advantages, mask) if options.whiten else advantages
        )

        self.tally.add(
            "train/explained_variance", ppo.explained_variance(values[mask], returns[mask])
        )
        self.tally.add("train/kl_coef", self.kl_coef)
        if options.kl_target:
            kl, share = float(rollout.log_ratio.sum(-1).mean()), scores.numel() / options.kl_horizon
            self.kl_coef = ppo.adapt_kl_coef(self.kl_coef, kl, options.kl_target, share)

    def loss(self, rollout: Rollout, epoch: int, minibatch: list[int], share: MicroBatch) -> Tensor:
        options, prompts = self.options, share.indices
        old, old_values, advantages, returns = (
            rollout.take(name, prompts).to(self.device)
            for name in ("log_probs", "values", "advantages", "returns")
        )
        # Demonstrations ride in the same pass, after the replies, at a temperature of 1.
        examples, shown = [rollout.examples[i] for i in prompts], self._shown(epoch, prompts)
        batch, replies = self.pack(examples), len(old)
        temperature = old.new_ones(replies + sum(map(response_tokens, shown)), 1)
        temperature[:replies] = self.temperature
        both = self.pack([*examples, *shown]) if shown else batch
        now = compute_log_probs(self.model, both, temperature, entropy=options.entropy_coef > 0)

        log_probs, values = now.log_probs[:replies], self._values(batch, now.hidden[:replies])
        policy = ppo.policy_loss(log_probs, old, advantages, options.clip)
        value = ppo.value_loss(values, old_values, returns, options.value_clip)
        self.note(
            share,
            policy_loss=policy.loss,
            value_loss=value.loss,
            policy_clip_fraction=policy.clipped,
            value_clip_fraction=value.clipped,
            ratio_gap=(log_probs - old).expm1().abs(),
            sft_loss=-now.log_probs[replies:],
        )
        losses = policy.loss + options.value_coef * value.loss
        if options.entropy_coef:
            losses = losses - options.entropy_coef * now.entropy[:replies]
        loss: Tensor = losses.sum() / int(rollout.mask[minibatch].sum())
        if shown:
            tokens = sum(map(response_tokens, self._shown(epoch, minibatch)))
            loss = loss - options.sft_coef * now.log_probs[replies:].sum() / tokens
        return loss

    def _values(self, batch: PackedBatch, hidden: Tensor) -> Tensor:
        """Of the state before each reply token."""
        if isinstance(self.critic, ScalarHead):
            values: Tensor = self.critic(hidden)[:, 0]
        else:
            rewards = self.critic(
                RewardBatch(batch, batch.previous[batch.kinds == TokenKind.RESPONSE])
            )
            values = (rewards - self.critic.offset) / self.critic.scale
        return values

    def _shown(self, epoch: int, prompts: list[int]) -> list[Example]:
        """The demonstration that goes with each of those prompts."""
        if not self.demonstrations:
            return []
        turn = self.done * self.options.epochs + epoch
        partners = self.plan.order.stream(turn, len(self.demonstrations))
        return [self.demonstrations[partners[index]] for index in prompts]
