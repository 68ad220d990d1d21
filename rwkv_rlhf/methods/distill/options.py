"""The options of `rwkv-rlhf distill`."""

from dataclasses import dataclass, field

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.online import OnlineOptions, OnlineRunOptions
from rwkv_rlhf.options.validation import ranged


@dataclass(frozen=True, kw_only=True)
class DistillOptions(OnlineOptions):
    """On-policy distillation."""

    teacher: str | None = None
    """Teacher model, which is required: a weights file, a model folder or a hub id. It must have
    the same tokenizer as the student."""
    beta: float = ranged(1.0, 0, 1)
    """Interpolation coefficient of the generalised Jensen-Shannon divergence that is minimised. 0
    is the forward KL(teacher || student), and 1 is the reverse KL(student || teacher)."""


@dataclass(frozen=True, kw_only=True)
class DistillRunOptions(OnlineRunOptions):
    """Train a student model to match a teacher's token distributions on the student's own
    replies."""

    input_options = (*OnlineRunOptions.input_options, "distill.teacher")

    distill: DistillOptions = field(default_factory=DistillOptions)

    @property
    def algorithm_options(self) -> OnlineOptions:
        """Returns the `distill` group of options."""
        return self.distill

    def check(self) -> None:
        """Raises UserError if options conflict, no teacher is set, or a custom loss is set."""
        super().check()
        if not self.distill.teacher:
            raise UserError("Name the model to learn from with --distill.teacher.")
        if self.loss:
            raise UserError(
                "distill takes no custom loss. Choose its divergence with distill.beta."
            )
