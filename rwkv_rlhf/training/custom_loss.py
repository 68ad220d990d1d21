"""Wraps a user's loss function, which replaces a method's built-in loss."""

from collections.abc import Sequence

from torch import Tensor

from rwkv_rlhf.errors import UserError, describe_exception
from rwkv_rlhf.support.imports import import_function, wanted_arguments


class CustomLoss:
    """Calls a user's loss function, and checks its result.

    The function receives the method's tensors that its parameters name, or all of them if it takes
    `**kwargs`.
    """

    def __init__(self, spec: str, offered: Sequence[str]) -> None:
        self.name, self.function = spec, import_function(spec)
        self.argument_names = wanted_arguments(self.function, offered, f"The loss {spec}")

    def __call__(self, **inputs: Tensor) -> Tensor:
        """Returns the user's unreduced losses, in the shape that all the inputs share.

        The user's function receives the inputs flattened to one dimension.
        """
        first = next(iter(inputs.values()))
        try:
            losses = self.function(**{name: inputs[name].flatten() for name in self.argument_names})
        except (Exception, SystemExit) as error:
            raise UserError(f"The loss {self.name} raised {describe_exception(error)}.") from error
        if not isinstance(losses, Tensor) or losses.shape != (first.numel(),):
            found = (
                f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else f"{losses!r:.40}"
            )
            raise UserError(
                f"The loss {self.name} must return a tensor shaped as its arguments, "
                f"[{first.numel()}], and returned {found}. Leave the mean to the trainer, which "
                "takes it across micro-batches and ranks."
            )
        if first.requires_grad and not losses.requires_grad:
            raise UserError(f"The loss {self.name} returned a tensor that has no gradient.")
        return losses.view_as(first)
