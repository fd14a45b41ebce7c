"""Logistic regression for two classes with one weight vector, as FLamby writes it.

`model=logistic` has a vector for each class and starts at zero, so the same rate and clip norm
would mean other steps there.
"""

from torch import Tensor, nn


class OneOutput(nn.Linear):
    def __init__(self, in_features: int) -> None:
        super().__init__(in_features, 1)

    def forward(self, rows: Tensor) -> Tensor:
        return nn.functional.pad(super().forward(rows), (1, 0))  # the first class scores 0
