"""Supervised fine-tuning: the mean loss over the assistant's tokens."""

from collections.abc import Sequence

from torch import Tensor

from rwkv_rlhf.data.examples import Example
from rwkv_rlhf.tasks.language import LanguageTask, compute_log_probs, response_tokens
from rwkv_rlhf.tasks.task import SupervisedTask


class SFTTask(LanguageTask, SupervisedTask):
    headline = ("train/loss", "val/loss")
    merit = ("val/loss", -1)

    def measure(self, examples: Sequence[Example], indices: Sequence[int]) -> dict[str, Tensor]:
        return {"loss": -compute_log_probs(self.model, self.pack(examples)).log_probs}

    def terms(self, example: Example) -> int:
        return response_tokens(example)
