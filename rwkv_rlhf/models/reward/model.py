"""The reward model: it scores text, and is saved and loaded as a model folder."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.tokenized.examples import encode
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models import Backbone, load_backbone_mmap
from rwkv_rlhf.models.base import Chunking
from rwkv_rlhf.models.parameters import materialize
from rwkv_rlhf.models.reward import loading, scoring
from rwkv_rlhf.models.reward.collate import PairCollator
from rwkv_rlhf.models.reward.inputs import (
    Messages,
    Responses,
    as_records,
    paired_records,
    record_images,
    record_sequences,
    sampled_records,
)
from rwkv_rlhf.models.reward.network import READS_STEPS, RewardNetwork
from rwkv_rlhf.models.reward.readouts import RatingReadout, Readout, read_readout
from rwkv_rlhf.models.reward.scoring import check_scorable_length
from rwkv_rlhf.options.run import DataOptions
from rwkv_rlhf.packing import Images, Span, pack
from rwkv_rlhf.storage.lightning_checkpoint import embed_model_files
from rwkv_rlhf.storage.locate import folder_name, locate
from rwkv_rlhf.support.arguments import checked
from rwkv_rlhf.text import Tokenizer, WorldTokenizer
from rwkv_rlhf.text.templates.settings import for_training

NO_STATISTICS = (
    "stores no mean and standard deviation, so its scores are not normalised. To measure them: "
    "rwkv-rlhf rm --model.base MODEL --data.train FILE --trainer.max_steps 0"
)


class Trace(NamedTuple):
    """The reward of each prefix of a response, as `RewardModel.trace` returns it."""

    tokens: list[str]  # of the response, as text; the end token is empty
    scores: Tensor  # the reward after each token
    start: float  # the reward after the prompt alone


class RewardModel(RewardNetwork):
    """A language model with a scalar head, which scores a response to a prompt.

    `args` is a `RewardConfig`, or any namespace with some of its fields or of RWKV-LM's
    `warmup_steps`, `grad_cp` and `ctx_len`. The backbone's language head is kept but frozen: a
    reward never reads it.
    """

    @checked
    def __init__(self, args: object, rwkv: Backbone, *, _readout: Readout | None = None) -> None:
        if not (isinstance(args, Mapping) or hasattr(args, "__dict__")):
            raise UserError(
                f"args must be a RewardConfig, such as RewardConfig(), and is {args!r}."
            )
        super().__init__(args, rwkv, _readout or Readout())
        self.offset, self.scale = 0.0, 1.0  # the mean and std of held-out rewards
        self.temperature = 1.0  # P(A is preferred to B) = sigmoid((r(A) - r(B)) / temperature)
        self.head_offsets = [0.0] * self.args.heads  # subtracted, as the loss fixes no mean
        self._loaded_from: str | None = None

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer, with `encode(text)` and `decode(ids)`."""
        return self.rwkv.chat_format.tokenizer

    @property
    def collate(self) -> PairCollator:
        """A function from a list of dicts in any pair schema to `(x_p, x_a, m_p, m_a)`.

        It gives the tokens that `rwkv-rlhf rm` trains on, and can be a DataLoader's `collate_fn`.
        A new model takes on the chat format that `rm` would choose, so that `score` agrees with it.
        """
        if not self._loaded_from:
            own = for_training(self.rwkv.chat_format, DataOptions(), False, None)
            is_world = not own.template and own.tokenizer.name == WorldTokenizer.name
            self.rwkv.chat_format = own.as_chat() if is_world else own
        return PairCollator(self.rwkv.chat_format, self.args)

    @checked
    def score(
        self,
        prompt: str | Messages,
        responses: Responses,
        *,
        normalize: bool = False,
    ) -> Tensor:
        """Returns a reward for each response to the prompt, as a tensor of shape [responses].

        For a model trained on preferences, (r(A) - r(B)) / `temperature` is the log-odds that A is
        preferred to B. With `normalize`, the rewards have mean 0 and standard deviation 1 on the
        validation data.
        """
        return self.score_heads(as_records(prompt, responses), normalize).mean(-1)

    @checked
    def score_batch(
        self,
        prompts: Sequence[str | Messages] | None,
        responses: Sequence[str | Messages | Mapping[str, Any]],
        *,
        normalize: bool = False,
    ) -> Tensor:
        """Returns the reward of each response to its own prompt, as a tensor of shape [responses].

        If `prompts` is None, each response is a whole conversation, whose last reply is scored.
        """
        return self.score_heads(paired_records(prompts, responses), normalize).mean(-1)

    @checked
    @torch.no_grad()
    def embed(self, prompt: str | Messages, responses: Responses) -> Tensor:
        """Returns the hidden vector that the reward head reads for each response, in fp32.

        The shape is [responses, width].
        """
        records, read = as_records(prompt, responses), partial(self.head_outputs, before_head=True)
        parts, _ = scoring.run_in_batches(read, self._sequences(records), record_images(records))
        return torch.cat([torch.empty(0, self.rwkv.architecture.width), *parts]).float()

    @checked
    def score_attributes(self, prompt: str | Messages, responses: Responses) -> dict[str, Tensor]:
        """Returns each response's expected rating by attribute (a probability, if binary)."""
        if not isinstance(self.readout, RatingReadout):
            raise UserError(f"This model learned from {self.readout.objective}, not from ratings.")
        details = self.readout.details(self.predict(as_records(prompt, responses)))
        return {name: torch.tensor(ratings) for name, ratings in details["attributes"].items()}

    @checked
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

    @checked
    def spread(
        self, prompt: str | Messages, responses: Responses, *, normalize: bool = False
    ) -> Tensor:
        """Returns the std of the ensemble's rewards for each response, in the units of `score`."""
        if self.args.heads == 1:
            raise UserError("A spread needs an ensemble. Train with rm.heads above 1.")
        return self.score_heads(as_records(prompt, responses), normalize).std(-1, correction=0)

    @checked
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
            raise UserError(READS_STEPS)
        outputs = self.head_outputs(batch, positions, Chunking(scoring.TOKENS))
        rewards = self.readout.mean_reward(outputs).cpu()
        rewards = self.normalized(rewards) if normalize else rewards
        tokens = self.rwkv.chat_format.tokenizer.decode_each(
            example.responses[0][:, 0].clip(0).tolist()
        )
        return Trace(tokens, rewards[1:], float(rewards[0]))

    @checked
    def as_reward_function(self, *, normalize: bool = False) -> Callable[..., list[float]]:
        """Returns a reward function `f(prompts=, completions=, **columns)`, as TRL calls it.

        Its `__name__` is that of the model's folder, and it can be pickled, with its weights.
        """
        return _RewardFunction(self, normalize, folder_name(self._loaded_from or "reward_model"))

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
        groups = self._sequences(records)
        return self.predict_sequences(groups, record_images(records), show_progress)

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
    def gives_log_odds(self) -> bool:
        """Whether the model was trained on preferences, so that a margin gives a log-odds."""
        return type(self.readout) is Readout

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
    @checked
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
        model._loaded_from = str(path.absolute() if Path(source).exists() else source)
        return model.eval()

    @checked
    def load(self, path: str | Path) -> None:
        """Loads the backbone's and the reward head's weights from `path` into this model."""
        loading.load_all_weights(self, path)
        self._loaded_from = str(path)

    def load_head(self, path: Path) -> bool:
        """Loads the head, token-kind embeddings and statistics. Returns False if there are none."""
        if not loading.load_head_weights(self, path):
            return False
        stored = loading.read_settings(path)
        self.offset, self.scale = stored.get("offset", 0.0), stored.get("scale", 1.0)
        self.head_offsets = stored.get("head_offsets", self.head_offsets)
        self.temperature = stored.get("temperature", 1.0)
        return True

    @checked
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

    def _sequences(self, records: Sequence[Record]) -> Iterable[list[Span]]:
        """Checks the records' lengths at once, and then tokenises each as it is needed."""
        for record in records:
            check_scorable_length(record)
        groups = (record_sequences(x, self.rwkv.chat_format, self.args) for x in records)
        return filter(None, groups)


class _RewardFunction:
    """A reward model as a function of `prompts` and `completions`. A closure would not pickle."""

    def __init__(self, model: RewardModel, normalize: bool, name: str) -> None:
        self._model, self._normalize, self.__name__ = model, normalize, name

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **_: Any) -> list[float]:
        records = sampled_records(prompts, completions)
        return self._model.score_heads(records, self._normalize).mean(-1).tolist()
