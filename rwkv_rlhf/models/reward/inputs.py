"""Records as the sequences that a reward model reads."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.tokenized.examples import Example, Truncation, encode, truncate
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.reward import RewardConfig
from rwkv_rlhf.packing import Images, Span, TokenKind, span
from rwkv_rlhf.text import ChatFormat, as_prompt, as_text
from rwkv_rlhf.text.image_marks import images_by_digest, locate_images
from rwkv_rlhf.text.transcripts import as_response, split_conversations

Messages = Sequence[Mapping[str, Any]]
Responses = str | Sequence[str | Messages | Mapping[str, Any]]


def as_records(prompt: str | Messages, responses: Responses) -> list[Record]:
    """Reads the arguments of `RewardModel.score`. The user's own code may name image files."""
    texts = [responses] if isinstance(responses, str) else responses
    return list(map(_with_images_located, scorable_records(prompt, texts)))


def sampled_records(prompts: Sequence[Any], completions: Sequence[Any]) -> list[Record]:
    """Reads the arguments of a reward function. Neighbours with one prompt share a record."""
    if isinstance(prompts, str) or isinstance(completions, str):
        raise UserError("prompts and completions are lists. Put a single text in one: [text].")
    if len(prompts) != len(completions):
        raise UserError(f"There are {len(prompts)} prompts and {len(completions)} completions.")
    pairs = groupby(zip(prompts, completions, strict=True), key=lambda pair: pair[0])
    return [
        _with_images_located(record)
        for prompt, run in pairs
        for record in scorable_records(prompt, [reply for _, reply in run], are_sampled=True)
    ]


def scorable_records(
    prompt: object, responses: Sequence[object], are_sampled: bool = False
) -> list[Record]:
    """Reads responses as a data file's are read, in their order. It opens no image file.

    Whole conversations that differ before their last reply go into records of their own.
    """
    asked = as_prompt(prompt)
    texts = [as_text(each) if are_sampled else as_response(each, asked) for each in responses]
    if () in texts:
        raise UserError("A response's list of messages is empty.")
    exchanges = groupby((split_conversations(asked, [text]) for text in texts), itemgetter(0))
    records = [Record(shared, tuple(reply for _, (reply,) in run)) for shared, run in exchanges]
    return records or [Record(asked, ())]


def _with_images_located(record: Record) -> Record:
    return Record(locate_images(record.prompt), tuple(map(locate_images, record.responses)))


def record_images(records: Sequence[Record]) -> Images:
    """All that they show."""
    return images_by_digest(*(text for x in records for text in (x.prompt, *x.responses)))


def example_sequences(example: Example, config: RewardConfig) -> list[Span]:
    """The prompt with each response, padded if the model was trained so."""
    if config.padding == "skip":
        return example.sequences()
    padding = span([0] * _padded_length(config), TokenKind.PADDING)
    return [
        np.concatenate([sequence, padding[len(sequence) :]]) for sequence in example.sequences()
    ]


def record_sequences(record: Record, chat_format: ChatFormat, config: RewardConfig) -> list[Span]:
    """The record's responses as tokens, each after the prompt."""
    if chat_format.template == "plain" and record.has_roles:
        warnings.warn("Scoring messages with a model trained on plain text.", stacklevel=3)
    example = encode(record, chat_format, for_reward=True)
    if config.padding == "skip":
        return example.sequences()
    length = _padded_length(config)
    if any(len(sequence) > length for sequence in example.sequences()):
        warnings.warn(f"This model reads {length} tokens, so longer text is cut.", stacklevel=3)
    # One by one, or a long response would shorten the prompt of its neighbours.
    alone = (
        truncate(example._replace(responses=(response,)), Truncation(length))
        for response in example.responses
    )
    return [example_sequences(single, config)[0] for single in alone]


def _padded_length(config: RewardConfig) -> int:
    if config.max_length is None:
        raise UserError('With padding="embed", set max_length to the length used in training.')
    return config.max_length
