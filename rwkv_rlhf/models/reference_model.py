"""The reference model: the policy as a run began."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rwkv_rlhf.models.base import Backbone
from rwkv_rlhf.models.parameters import clone_sharing_weights


def clone_for_reference(policy: Backbone) -> Backbone | None:
    """None with an adapter, as the policy with that turned off will do."""
    return None if policy.adapter else clone_sharing_weights(policy).requires_grad_(False)


@contextmanager
def as_reference(policy: Backbone, clone: Backbone | None) -> Iterator[Backbone]:
    """The model to call, given what `clone_for_reference` returned."""
    with policy.adapter.reference_mode() if policy.adapter else nullcontext():
        yield clone or policy
