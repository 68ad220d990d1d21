"""Turns rows of preference data into the padded tensors that `RewardModel.train_forward` takes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rwkv_rlhf.data.files.sources import DictList
from rwkv_rlhf.data.schemas.fields import Fields
from rwkv_rlhf.data.schemas.kinds import PREFERENCE, LeftOut
from rwkv_rlhf.data.tokenized.examples import Truncation, encode, truncate
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models.reward.inputs import example_sequences
from rwkv_rlhf.options.reward import RewardConfig
from rwkv_rlhf.options.run import ReadOptions
from rwkv_rlhf.packing import Span, TokenKind
from rwkv_rlhf.text import ChatFormat


@dataclass(frozen=True)
class PairCollator:
    """A DataLoader's `collate_fn` that tokenises pairs as `rwkv-rlhf rm` does.

    It holds no weights, so it is cheap to send to worker processes.
    """

    chat_format: ChatFormat
    config: RewardConfig

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns `(x_p, x_a, m_p, m_a)`, each [pairs, time]. A ranking gives all its pairs."""
        if isinstance(rows, Mapping | str) or not len(rows):
            raise UserError("collate takes a list of dicts, one for each row. For one, pass [row].")
        pairs = []
        for index, (_, row, problem) in enumerate(DictList("rows", rows).rows(ReadOptions())):
            try:
                if problem:
                    raise UserError(problem)
                pairs += list(self._pairs(Fields(row, ReadOptions())))
            except (UserError, LeftOut) as error:
                # The rest of such a message suggests options of the command line.
                cause = str(error).partition(". Name ")[0]
                raise UserError(
                    f"Cannot collate the row at index {index}: {cause}. The simplest row has the "
                    "keys prompt, chosen and rejected."
                ) from None
        (x_p, m_p), (x_a, m_a) = map(_padded, zip(*pairs, strict=True))
        return x_p, x_a, m_p, m_a

    def _pairs(self, row: Fields) -> Iterator[tuple[Span, Span]]:
        max_length = self.config.max_length if self.config.padding == "embed" else None
        for record in PREFERENCE.read(row)[1]:
            has_images = record.has_images or row.peek("images")
            if record.ranks or record.probability < 1 or record.margin or has_images:
                raise UserError(
                    "it has a tie, a soft label, a margin or an image, which the four tensors "
                    'cannot hold. Leave it out, or use train("rm"), which learns from those'
                )
            if len(record.responses) < 2:
                raise UserError("it has one response, and a pair needs two")
            example = truncate(encode(record, self.chat_format, True), Truncation(max_length))
            sequences = example_sequences(example, self.config)
            yield from ((sequences[i], sequences[j]) for i, j, _ in example.comparisons())


def _padded(sequences: Sequence[Span]) -> tuple[Tensor, Tensor]:
    """Returns the sequences' token ids and token kinds, each padded on the right."""
    tokens, kinds = zip(*(torch.tensor(x, dtype=torch.long).T for x in sequences), strict=True)
    return (
        pad_sequence(list(tokens), batch_first=True),
        pad_sequence(list(kinds), batch_first=True, padding_value=TokenKind.PADDING),
    )
