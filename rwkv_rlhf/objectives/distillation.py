"""On-policy distillation (Agarwal et al., 2024)."""

import math

import torch
from torch import Tensor


def generalized_jsd(student_logits: Tensor, teacher_logits: Tensor, beta: float) -> Tensor:
    """Computes the generalised Jensen-Shannon divergence between student and teacher, in nats.

    Both logits are [tokens, vocab], and the result is [tokens]. `beta` = 1 gives KL(student ‖
    teacher), and `beta` = 0 gives KL(teacher ‖ student). In between, `beta` is the teacher's weight
    in the mixture.
    """
    student, teacher = (
        x.log_softmax(-1, dtype=torch.float32) for x in (student_logits, teacher_logits)
    )
    if beta in (0, 1):
        return _kl(student, teacher) if beta else _kl(teacher, student)
    mixture = torch.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(-1)
