"""The options of `rwkv-rlhf distill`."""

from dataclasses import dataclass, field

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.online import OnlineOptions, OnlineRunOptions
from rwkv_rlhf.options.validation import ranged


@dataclass(frozen=True, kw_only=True)
class DistillOptions(OnlineOptions):
    """Distillation. An iteration takes batch_size prompts for each device and micro-batch."""

    teacher: str | None = None
    """A file, a folder or a hub id, of a model with the student's tokenizer."""
    beta: float = ranged(1.0, 0, 1)
    """1 is the reverse KL, 0 the forward KL, and between them is a Jensen-Shannon divergence."""


@dataclass(frozen=True, kw_only=True)
class DistillRunOptions(OnlineRunOptions):
    """Train a language model to match a teacher on its own replies."""

    input_options = (*OnlineRunOptions.input_options, "distill.teacher")

    distill: DistillOptions = field(default_factory=DistillOptions)

    @property
    def algorithm_options(self) -> OnlineOptions:
        """The group of this method's own options."""
        return self.distill

    def check(self) -> None:
        """Also asks for the teacher."""
        super().check()
        if not self.distill.teacher:
            raise UserError("Name the model to learn from with --distill.teacher.")
        if self.loss:
            raise UserError(
                "distill takes no custom loss. Choose its divergence with distill.beta."
            )
