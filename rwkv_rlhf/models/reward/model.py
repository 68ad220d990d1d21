"""The reward model: a backbone, three learned embeddings and a scalar head."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from beartype import beartype
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn import functional as F

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.tokenized.examples import encode
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models import Backbone, State, load_backbone_mmap
from rwkv_rlhf.models.base import Chunking
from rwkv_rlhf.models.chunks import Rows, run_in_chunks
from rwkv_rlhf.models.heads import ScalarHead
from rwkv_rlhf.models.parameters import materialize
from rwkv_rlhf.models.reward import loading, own_trainer, scoring
from rwkv_rlhf.models.reward.inputs import (
    Messages,
    Responses,
    as_records,
    record_images,
    record_sequences,
    sampled_records,
)
from rwkv_rlhf.models.reward.masks import spans_from_masks
from rwkv_rlhf.models.reward.readouts import RatingReadout, Readout, StepReadout, read_readout
from rwkv_rlhf.models.reward.scoring import check_scorable_length
from rwkv_rlhf.packing import NO_IMAGES, Images, PackedBatch, Span, pack
from rwkv_rlhf.storage.lightning_checkpoint import embed_model_files
from rwkv_rlhf.storage.locate import locate

NO_STATISTICS = (
    "stores no mean and standard deviation, so its scores are not normalised. To measure them: "
    "rwkv-rlhf rm --model.base MODEL --data.train FILE --trainer.max_steps 0"
)
_READS_STEPS = "A process reward model reads steps. Give it text: use score_steps."


class RewardBatch(NamedTuple):
    """A packed batch, and the token positions at which the reward model reads a reward."""

    batch: PackedBatch
    positions: Tensor


class _OnePass(NamedTuple):
    """Asks `forward`, which sharding hooks need to see, for raw outputs and the final state."""

    batch: PackedBatch
    state: State | None
    positions: Tensor


class Trace(NamedTuple):
    """The reward of each prefix of a response, as `RewardModel.trace` returns it."""

    tokens: list[str]  # of the response, as text; the end token is empty
    scores: Tensor  # the reward after each token
    start: float  # the reward after the prompt alone


class RewardModel(LightningModule):
    """A language model with a scalar head, which scores a response to a prompt.

    `args` is a `RewardConfig`, or any namespace with some of its fields or of RWKV-LM's
    `warmup_steps`, `grad_cp` and `ctx_len`. The backbone's language head is kept but frozen: a
    reward never reads it.
    """

    @beartype
    def __init__(self, args: object, rwkv: Backbone, *, _readout: Readout | None = None) -> None:
        super().__init__()
        given = args if isinstance(args, Mapping) else vars(args)
        self.args = own_trainer.as_reward_config(given)
        rwkv.activation_checkpointing |= bool(given.get("grad_cp"))
        self.rwkv, self.readout = rwkv, _readout or Readout()
        self.offset, self.scale = 0.0, 1.0  # the mean and std of held-out rewards
        self.temperature = 1.0  # P(A is preferred to B) = sigmoid((r(A) - r(B)) / temperature)
        self.head_offsets = [0.0] * self.args.heads  # subtracted, as the loss fixes no mean

        width, like = rwkv.architecture.width, rwkv.emb.weight
        self.prompt_embed = nn.Parameter(like.new_zeros(width))
        self.response_embed = nn.Parameter(like.new_zeros(width))
        self.padding_embed = nn.Parameter(like.new_zeros(width), self.args.padding == "embed")
        outputs = self.readout.count_outputs(self.args.heads)
        self.pred_reward = ScalarHead(width, outputs).to(like.device)
        rwkv.head.requires_grad_(False)

    @beartype
    def forward(
        self,
        x: Tensor | RewardBatch | _OnePass,
        mask: Tensor | None = None,
        prompt_mask: Tensor | None = None,
        prompt_lengths: Tensor | Sequence[int] | None = None,
    ) -> Any:
        """Returns a reward for each row of token ids, mapping [batch, time] to [batch].

        `mask` is true for real tokens. An integer `prompt_mask` is 0 for the prompt, 1 for the
        response and 2 for padding; a boolean one is true for the prompt. `prompt_lengths` counts
        each prompt's real tokens. With neither argument, every token is part of the response.
        """
        if isinstance(x, Tensor):
            x = self.pack([[row] for row in self._spans(x, mask, prompt_mask, prompt_lengths)])
        if self.reads_steps and isinstance(x, RewardBatch):
            raise UserError(_READS_STEPS)
        hidden, final = self.hidden_states(x.batch, x.state if isinstance(x, _OnePass) else None)
        outputs = self.pred_reward(hidden[x.positions])
        return (outputs, final) if isinstance(x, _OnePass) else self.readout.mean_reward(outputs)

    def head_outputs(
        self,
        batch: PackedBatch,
        positions: Tensor,
        chunking: Chunking | None = None,
        count_tokens: Callable[[int], object] = int,
    ) -> Tensor:
        """Returns the head's outputs at the positions, and cuts a large batch into chunks.

        `count_tokens` is told the size of each pass, for a progress bar.
        """

        def run_pass(chunk: PackedBatch, state: State | None, at: Tensor, _: Rows) -> Any:
            outputs, final = self(_OnePass(chunk, state, at))
            count_tokens(len(chunk.tokens))
            return (outputs,), final

        return run_in_chunks(self.rwkv, run_pass, batch, positions, chunking)[0]

    def hidden_states(self, batch: PackedBatch, state: State | None = None) -> tuple[Tensor, State]:
        """Runs the backbone, adding each token's prompt, response or padding embedding."""
        kinds = torch.stack([self.prompt_embed, self.response_embed, self.padding_embed])
        return self.rwkv.hidden_states(batch, state, F.embedding(batch.kinds, kinds))

    @beartype
    def train_forward(
        self, x_p: Tensor, x_a: Tensor, m_p: Tensor | None, m_a: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the rewards of the preferred rows `x_p` and of the alternate rows `x_a`.

        `m_p` and `m_a` are their `prompt_mask`s. A pair's shared prefix is computed only once.
        """
        if len(x_p) != len(x_a):
            raise UserError(f"There are {len(x_p)} preferred rows and {len(x_a)} alternate ones.")
        pairs = zip(self._spans(x_p, None, m_p), self._spans(x_a, None, m_a), strict=True)
        rewards = self(self.pack(list(pairs)))
        return rewards[0::2], rewards[1::2]

    @beartype
    def score(
        self,
        prompt: str | Messages,
        responses: Responses,
        *,
        normalize: bool = False,
    ) -> Tensor:
        """Returns a reward for each response to the prompt, as a tensor of shape [responses].

        For a model trained on preferences, r(A) - r(B) is the log-odds that A is preferred to B.
        With `normalize`, the rewards have mean 0 and standard deviation 1 on the validation data.
        """
        return self.score_heads(as_records(prompt, responses), normalize).mean(-1)

    @beartype
    def score_attributes(self, prompt: str | Messages, responses: Responses) -> dict[str, Tensor]:
        """Returns each response's expected rating by attribute (a probability, if binary)."""
        if not isinstance(self.readout, RatingReadout):
            raise UserError(f"This model learned from {self.readout.objective}, not from ratings.")
        details = self.readout.details(self.predict(as_records(prompt, responses)))
        return {name: torch.tensor(ratings) for name, ratings in details["attributes"].items()}

    @beartype
    def score_steps(self, prompt: str | Messages, steps: str | Sequence[str]) -> Tensor:
        """Returns the probability that each step is correct.

        If `steps` is one string, it is split at the model's step separator.
        """
        if not self.reads_steps:
            raise UserError(f"This model learned from {self.readout.objective}, not from steps.")
        if isinstance(steps, str):
            return self.predict(as_records(prompt, steps))[0][:, 0]
        record = as_records(prompt, "")[0]._replace(steps=tuple((x, True) for x in steps))
        return self.predict([record])[0][:, 0] if steps else torch.empty(0)

    @beartype
    def spread(
        self, prompt: str | Messages, responses: Responses, *, normalize: bool = False
    ) -> Tensor:
        """Returns the std of the ensemble's rewards for each response, in the units of `score`."""
        if self.args.heads == 1:
            raise UserError("A spread needs an ensemble. Train with rm.heads above 1.")
        return self.score_heads(as_records(prompt, responses), normalize).std(-1, correction=0)

    @beartype
    @torch.no_grad()
    def trace(
        self, prompt: str | Messages, response: str | Messages, *, normalize: bool = False
    ) -> Trace:
        """Scores every prefix of the response in one pass. The last score equals `score`'s."""
        if self.args.padding == "embed":
            raise UserError("This model scores after its padding, so it has no trace.")
        check_scorable_length(record := as_records(prompt, [response])[0])
        example = encode(record, self.rwkv.chat_format, for_reward=True)
        batch = pack(example.sequences(), example.images)
        positions = torch.arange(len(example.prompt) - 1, len(batch.tokens))
        if self.reads_steps:
            raise UserError(_READS_STEPS)
        outputs = self.head_outputs(batch, positions, Chunking(scoring.TOKENS))
        rewards = self.readout.mean_reward(outputs).cpu()
        rewards = self.normalized(rewards) if normalize else rewards
        tokens = self.rwkv.chat_format.tokenizer.decode_each(
            example.responses[0][:, 0].clip(0).tolist()
        )
        return Trace(tokens, rewards[1:], float(rewards[0]))

    @beartype
    def as_reward_function(self, *, normalize: bool = False) -> Callable[..., list[float]]:
        """Returns a reward function `f(prompts=, completions=, **columns)`, as TRL calls it."""

        def reward_model(
            prompts: Sequence[Any], completions: Sequence[Any], **_: Any
        ) -> list[float]:
            records = sampled_records(prompts, completions)
            return self.score_heads(records, normalize).mean(-1).tolist()

        return reward_model

    def score_records(self, records: Sequence[Record], normalize: bool = False) -> list[Tensor]:
        """Returns a tensor for each record, which holds the rewards of that record's responses."""
        rewards = self.score_heads(records, normalize).mean(-1)
        return list(rewards.split([len(record.responses) for record in records]))

    def score_heads(
        self, records: Sequence[Record], normalize: bool = False, show_progress: bool = False
    ) -> Tensor:
        """Returns each head's reward minus that head's offset, as [responses, heads]."""
        return self.rewards_from(self.predict(records, show_progress), normalize)

    def predict(self, records: Sequence[Record], show_progress: bool = False) -> list[Tensor]:
        """Returns the readout's predictions for each response of the records, on the CPU.

        Each is [1, heads] for preferences, [1, attributes] for ratings, or [steps, 1] for step
        labels.
        """
        for record in records:
            check_scorable_length(record)
        groups = (record_sequences(x, self.rwkv.chat_format, self.args) for x in records)
        return self.predict_sequences(filter(None, groups), record_images(records), show_progress)

    @torch.no_grad()
    def predict_sequences(
        self, groups: Iterable[Sequence[Span]], images: Images, show_progress: bool = False
    ) -> list[Tensor]:
        """Returns the readout's predictions for each sequence in groups of tokenized sequences."""
        outputs, counts = scoring.run_in_batches(
            self.head_outputs, groups, images, self.reads_steps, show_progress
        )
        return list(self.readout.predict(torch.cat(outputs)).split(counts)) if outputs else []

    def rewards_from(self, predictions: Sequence[Tensor], normalize: bool = False) -> Tensor:
        """Converts the results of `predict` into rewards, of shape [responses, heads]."""
        last = (self.readout.rewards(own)[-1:] for own in predictions)
        rewards = torch.cat([torch.empty(0, self.args.heads), *last])
        rewards = rewards - torch.tensor(self.head_offsets)
        return self.normalized(rewards) if normalize else rewards

    def normalized(self, rewards: Tensor) -> Tensor:
        """Subtracts the stored mean, and divides by the stored standard deviation."""
        if not self.has_statistics:
            warnings.warn(f"This reward model {NO_STATISTICS}", stacklevel=2)
        return (rewards - self.offset) / self.scale

    @property
    def has_statistics(self) -> bool:
        """Whether the model stores the mean and standard deviation of its rewards."""
        return (self.offset, self.scale) != (0.0, 1.0)

    @property
    def reads_steps(self) -> bool:
        """Whether this is a process reward model, which scores each step of a response."""
        return isinstance(self.readout, StepReadout)

    @property
    def gives_log_odds(self) -> bool:
        """Whether the difference of two scores is a log-odds, as after training on preferences."""
        return type(self.readout) is Readout

    def pack(self, groups: Sequence[Sequence[Span]], images: Images = NO_IMAGES) -> RewardBatch:
        """Packs groups of sequences into a batch that gives one reward per sequence, in order."""
        batch = pack([sequence for group in groups for sequence in group], images)
        return RewardBatch(batch := batch.to(self.rwkv.device), batch.ends)

    def training_step(self, batch: Sequence[Tensor], batch_idx: int = 0) -> Tensor:
        """Returns the pairwise loss of a batch `(x_p, x_a, m_p, m_a)`, for your own Trainer."""
        return own_trainer.logged_loss(self, self.args, "train", *self.train_forward(*batch))

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int = 0) -> Tensor:
        """Logs `val/loss` and `val/accuracy` for a batch of pairs, for your own Trainer."""
        return own_trainer.logged_loss(self, self.args, "val", *self.train_forward(*batch))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """Returns AdamW and its schedule as `args` describes them, for your own Trainer."""
        return own_trainer.configure_optimizers(self, self.args)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Adds the tokenizer and the settings, so that the checkpoint loads by itself."""
        reward = self._stored_settings() | {"config": asdict(self.args)}
        names = (name for name, _ in self.named_parameters())
        embed_model_files(checkpoint, self.rwkv.model_files(names, reward=reward))

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, *others: Any, **keywords: Any
    ) -> "RewardModel":
        """Loads a checkpoint that your own Trainer saved. `args=` replaces its stored settings.

        If both `args=` and `rwkv=` are given, Lightning's own method does the loading.
        """
        if "rwkv" in keywords:
            return super().load_from_checkpoint(checkpoint_path, map_location, *others, **keywords)
        model = materialize(cls.load_mmap(checkpoint_path, args=keywords.get("args"))).train()
        return model.to(map_location) if isinstance(map_location, str | torch.device) else model

    @classmethod
    @beartype
    def from_pretrained(
        cls, source: str | Path, *, tokenizer: str | None = None, trust_remote_code: bool = False
    ) -> "RewardModel":
        """Loads a model folder from disk or the hub, a state dict, or a Trainer's checkpoint."""
        return materialize(cls.load_mmap(source, tokenizer, trust_remote_code))

    @classmethod
    def load_mmap(
        cls,
        source: str | Path,
        tokenizer: str | None = None,
        trust_remote_code: bool = False,
        args: object = None,
    ) -> "RewardModel":
        """Loads a reward model whose backbone's weights stay memory-mapped from their file."""
        path = locate(source)
        readout = read_readout(loading.read_settings(path))
        args = args or loading.read_args(path, readout)
        model = cls(args, load_backbone_mmap(path, tokenizer, trust_remote_code), _readout=readout)
        if not model.load_head(path):
            raise UserError(f"{source} is a language model. Train a reward model from it first.")
        return model.eval()

    @beartype
    def load(self, path: str | Path) -> None:
        """Loads the backbone's and the reward head's weights from `path` into this model."""
        loading.load_all_weights(self, path)

    def load_head(self, path: Path) -> bool:
        """Loads the head, token-kind embeddings and statistics. Returns False if there are none."""
        if not loading.load_head_weights(self, path):
            return False
        stored = loading.read_settings(path)
        self.offset, self.scale = stored.get("offset", 0.0), stored.get("scale", 1.0)
        self.head_offsets = stored.get("head_offsets", self.head_offsets)
        self.temperature = stored.get("temperature", 1.0)
        return True

    @beartype
    def save_pretrained(self, folder: str | Path) -> None:
        """Saves the model to `folder`, replacing an earlier model there but never other files."""
        self.write(Path(folder), self.state_dict())

    def write(self, folder: Path, weights: Mapping[str, Tensor], with_base: bool = True) -> None:
        """Saves a model folder from the given state dict, such as one gathered from shards."""
        self.rwkv.write(folder, weights, with_base, reward=self._stored_settings())

    def _stored_settings(self) -> dict[str, Any]:
        return {
            "padding": self.args.padding,
            "max_length": self.args.max_length,
            **self.readout.as_stored(),
            "offset": self.offset,
            "scale": self.scale,
            "head_offsets": self.head_offsets,
            "temperature": self.temperature,
        }

    def _spans(
        self,
        x: Tensor,
        mask: Tensor | None,
        prompt_mask: Tensor | None,
        prompt_lengths: Tensor | Sequence[int] | None = None,
    ) -> list[Span]:
        keep_padding = self.args.padding == "embed"
        rows = spans_from_masks(x, mask, prompt_mask, prompt_lengths, keep_padding)
        self.rwkv.check_tokens(torch.from_numpy(np.concatenate(rows)[None, :, 0]))
        return rows
