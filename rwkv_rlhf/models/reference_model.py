"""The reference model, which is the policy as it was at the start of a run."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rwkv_rlhf.models.base import Backbone
from rwkv_rlhf.models.parameters import clone_sharing_weights


def clone_for_reference(policy: Backbone) -> Backbone | None:
    """Returns a frozen copy of the policy, to serve as the reference model.

    Returns None if the policy has an adapter. No copy is needed then, because the policy itself is
    the reference model while its adapter is reset to the run's starting point.
    """
    return None if policy.adapter else clone_sharing_weights(policy).requires_grad_(False)


@contextmanager
def as_reference(policy: Backbone, clone: Backbone | None) -> Iterator[Backbone]:
    """Yields the reference model: `clone`, or else the policy in its adapter's reference mode.

    `clone` is the result of `clone_for_reference`.
    """
    with policy.adapter.reference_mode() if policy.adapter else nullcontext():
        yield clone or policy
