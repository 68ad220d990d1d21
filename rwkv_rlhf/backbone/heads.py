"""What reads the backbone's hidden vectors."""

import math

from torch import Tensor, nn


class ScalarHead(nn.Linear):
    """[rows, width] -> [rows], always in fp32: half precision would tie close rewards."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 1, bias=False)
        nn.init.normal_(self.weight, std=1 / math.sqrt(width + 1))

    def forward(self, hidden: Tensor) -> Tensor:
        return (hidden.float() * self.weight.float()).sum(-1)
