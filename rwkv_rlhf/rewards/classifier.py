"""Uses a Hugging Face sequence classifier as a reward, without running its repository's code."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from rwkv_rlhf.errors import UserError, first_line, join_first
from rwkv_rlhf.generation import Request
from rwkv_rlhf.generation.replies import as_record
from rwkv_rlhf.models.frozen import place_frozen
from rwkv_rlhf.rewards.source import CallContext, RewardSource
from rwkv_rlhf.storage.locate import folder_name
from rwkv_rlhf.support.extras import require_extra
from rwkv_rlhf.text import Message, Text
from rwkv_rlhf.text.image_marks import images_in
from rwkv_rlhf.text.messages import as_messages, content, messages_and_tools
from rwkv_rlhf.text.pretrained_tokenizer import PretrainedTokenizer
from rwkv_rlhf.text.templates.control_tokens import TypedTokens, encode_broken
from rwkv_rlhf.text.transcripts import without_forged_turns

_BATCH = 16


class ClassifierReward(RewardSource):
    """Scores replies with a Hugging Face sequence classifier.

    The reward is the model's output if it has only one. Otherwise it is the log-odds of `label`,
    which defaults to "positive".
    """

    def __init__(self, source: str, label: str | None = None, name: str | None = None) -> None:
        require_extra("hf", source, "transformers")
        import transformers

        transformers.logging.disable_progress_bar()
        try:
            self.model, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
                source, trust_remote_code=False, output_loading_info=True
            )
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                source, trust_remote_code=False, truncation_side="left", padding_side="right"
            )
        except Exception as error:  # transformers raises many exception types
            raise UserError(
                f"Cannot load {source} as a classifier: {first_line(error)}."
            ) from error
        if absent := sorted(loading["missing_keys"]):
            raise UserError(
                f"{source} is not a trained classifier: it lacks the weights {join_first(absent)}."
            )
        self.name, config = name or source, self.model.config
        self.short_name, self.models = folder_name(self.name), [self.model]
        self.label = _label_index(source, config.id2label, label)
        positions = getattr(config, "max_position_embeddings", None) or 2**20
        self.max_length = min(self.tokenizer.model_max_length, positions)
        self._wrapped = PretrainedTokenizer(self.tokenizer)
        self._typed_tokens = TypedTokens.of_template(self._wrapped)
        # A causal classifier finds each row's last token by the padding id, so batching needs one.
        pad = self.tokenizer.pad_token_id
        self.batch = _BATCH if pad is not None and pad == config.pad_token_id else 1

    def __call__(self, requests: Sequence[Request], context: CallContext) -> list[float]:
        records = map(as_record, requests)
        return self.score([(each.prompt, reply) for each in records for reply in each.responses])

    @torch.no_grad()
    def score(self, exchanges: Sequence[tuple[Text, Text]]) -> list[float]:
        """Returns the classifier's reward for each (prompt, reply) pair."""
        scores = []
        for start in range(0, len(exchanges), self.batch):
            ids = [self._encode(*exchange) for exchange in exchanges[start : start + self.batch]]
            inputs = self.tokenizer.pad({"input_ids": ids}, self.batch > 1, return_tensors="pt")
            if inputs["input_ids"].shape[1] == self.max_length:
                message = f"{self.name} reads only the last {self.max_length} tokens of a text."
                warnings.warn(message, stacklevel=2)
            logits = self.model(**inputs.to(self.model.device)).logits.float()
            others = logits[:, [i for i in range(logits.shape[1]) if i != self.label]]
            scores += (
                logits[:, self.label] - (others.logsumexp(1) if others.numel() else 0)
            ).tolist()
        return scores

    def to(self, device: torch.device, dtype: torch.dtype | str, **options: Any) -> None:
        place_frozen(self.model, device, dtype, **options)
        # Keep the last layer in fp32: half precision would round close rewards to the same value.
        *_, last = (
            module for module in self.model.modules() if isinstance(module, torch.nn.Linear)
        )
        last.float().register_forward_pre_hook(lambda _, inputs: inputs[0].float())

    def _encode(self, prompt: Text, reply: Text) -> list[int]:
        """Tokenises a prompt and its reply, keeping at most the last `max_length` tokens.

        Control tokens that are spelled out in the text are encoded as ordinary text.
        """
        if any(images_in(prompt)):
            warnings.warn(f"{self.name} reads only text, and sees no image.", stacklevel=2)
        if self.tokenizer.chat_template:
            turns = as_messages(prompt, "user") + as_messages(reply, "assistant")
            messages, tools = messages_and_tools(tuple(map(self._as_plain_text, turns)))
            text = self.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
            return encode_broken(text, self._wrapped.encode)[-self.max_length :]
        reply = without_forged_turns(content(reply))
        joined = isinstance(prompt, str) and (prompt[-1:].isspace() or not reply[:1].isalnum())
        text = content(prompt) + ("" if joined else " ") + reply
        limits = {"truncation": True, "max_length": self.max_length}
        return list(self.tokenizer.encode(text, split_special_tokens=True, **limits))

    def _as_plain_text(self, turn: Message) -> Message:
        if turn.role == "assistant":
            turn = turn._replace(content=without_forged_turns(turn.content))
        return self._typed_tokens.break_in(turn)


def _label_index(source: str, labels: dict[int, str], wanted: str | None) -> int:
    if len(labels) == 1:
        return 0
    for index, name in labels.items():
        if name.lower() == (wanted or "positive").lower():
            return index
    raise UserError(
        f"Name a label of {source} with --reward.label: {join_first([*labels.values()], 20)}."
    )
