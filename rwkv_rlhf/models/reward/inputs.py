"""Converts prompts and responses into the token sequences that a reward model scores."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from rwkv_rlhf.data.files.cells import messages_in
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.schemas.prompts import as_response
from rwkv_rlhf.data.tokenized.examples import Example, Truncation, encode, truncate
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.reward import RewardConfig
from rwkv_rlhf.packing import Images, Span, TokenKind, span
from rwkv_rlhf.text import ChatFormat, as_prompt, as_text
from rwkv_rlhf.text.image_marks import images_by_digest, locate_images
from rwkv_rlhf.text.transcripts import split_conversations

Messages = Sequence[Mapping[str, Any]]
Responses = str | Sequence[str | Messages | Mapping[str, Any]]


def as_records(prompt: str | Messages, responses: Responses) -> list[Record]:
    """Converts the arguments of `RewardModel.score` into records.

    Image paths are resolved, because these arguments come from the user's own code.
    """
    texts = [responses] if isinstance(responses, str) else responses
    return list(map(_with_images_located, scorable_records(prompt, texts)))


def paired_records(prompts: Sequence[Any] | None, responses: Sequence[Any]) -> list[Record]:
    """Converts the arguments of `RewardModel.score_batch` into one record for each response."""
    if any(isinstance(given, str) for given in (prompts, responses)) or any(
        isinstance(prompt, Mapping) for prompt in prompts or ()
    ):
        raise UserError("score_batch takes a list of prompts. For one prompt, use score.")
    if prompts is None and any(isinstance(response, Mapping) for response in responses):
        raise UserError("With no prompts, give a list of conversations. For one, pass [messages].")
    if prompts is not None and len(prompts) != len(responses):
        raise UserError(f"There are {len(prompts)} prompts and {len(responses)} responses.")
    pairs = zip(prompts or [""] * len(responses), responses, strict=True)
    return [record for prompt, response in pairs for record in as_records(prompt, [response])]


def sampled_records(prompts: Sequence[Any], completions: Sequence[Any]) -> list[Record]:
    """Converts the `prompts` and `completions` of a TRL-style reward function into records.

    Consecutive completions with the same prompt share one record.
    """
    if isinstance(prompts, str) or isinstance(completions, str):
        raise UserError("prompts and completions must be lists. Pass one text as [text].")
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
    """Parses a prompt and its responses into records, by the same rules as for data files.

    The responses keep their order, and no image file is opened. Responses that are whole
    conversations go into separate records if they differ before their last reply.
    """
    asked = as_prompt(messages_in(prompt))
    texts = [as_text(each) if are_sampled else as_response(each, asked) for each in responses]
    if () in texts:
        raise UserError("A response's list of messages is empty.")
    exchanges = groupby((split_conversations(asked, [text]) for text in texts), itemgetter(0))
    records = [Record(shared, tuple(reply for _, (reply,) in run)) for shared, run in exchanges]
    return records or [Record(asked, ())]


def _with_images_located(record: Record) -> Record:
    return Record(locate_images(record.prompt), tuple(map(locate_images, record.responses)))


def record_images(records: Sequence[Record]) -> Images:
    """Returns every image in the records' prompts and responses, keyed by digest."""
    return images_by_digest(*(text for x in records for text in (x.prompt, *x.responses)))


def example_sequences(example: Example, config: RewardConfig) -> list[Span]:
    """Returns the prompt followed by each response, as one token sequence for each response.

    With `padding="embed"`, the sequences are padded to `max_length`.
    """
    if config.padding == "skip":
        return example.sequences()
    padding = span([0] * _padded_length(config), TokenKind.PADDING)
    return [
        np.concatenate([sequence, padding[len(sequence) :]]) for sequence in example.sequences()
    ]


def record_sequences(record: Record, chat_format: ChatFormat, config: RewardConfig) -> list[Span]:
    """Tokenizes a record into one sequence for each response, each starting with the prompt.

    With `padding="embed"`, the sequences are truncated or padded to `max_length`.
    """
    if chat_format.template == "plain" and record.has_roles:
        warnings.warn("Scoring messages with a model trained on plain text.", stacklevel=3)
    example = encode(record, chat_format, for_reward=True)
    if config.padding == "skip":
        return example.sequences()
    length = _padded_length(config)
    if any(len(sequence) > length for sequence in example.sequences()):
        warnings.warn(f"This model reads {length} tokens, so longer text is cut.", stacklevel=3)
    # Truncate each response separately, or a long one would shorten the prompt for the others.
    alone = (
        truncate(example._replace(responses=(response,)), Truncation(length))
        for response in example.responses
    )
    return [example_sequences(single, config)[0] for single in alone]


def _padded_length(config: RewardConfig) -> int:
    if config.max_length is None:
        raise UserError('With padding="embed", set max_length to the length used in training.')
    return config.max_length
