"""The options of `rwkv-rlhf sft`."""

from dataclasses import dataclass

from rwkv_rlhf.options.run import RunOptions


@dataclass(frozen=True, kw_only=True)
class SFTRunOptions(RunOptions):
    """Fine-tune a language model on conversations or text."""
