"""Modules such as users bring."""

from torch import Tensor, nn


class Plain(nn.Module):
    """The main sweep's MLP, written as a user would write it."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(in_features, 64), nn.Linear(64, 32)
        self.head = nn.Linear(32, out_features)

    def forward(self, rows: Tensor) -> Tensor:
        return self.head(self.second(self.first(rows).relu()).relu())


class Residual(nn.Module):
    """Two blocks of the ResNet for tables of Gorishniy et al. 2021, with LayerNorm."""

    def __init__(self, in_features: int, out_features: int, width: int = 64) -> None:
        super().__init__()
        self.first = nn.Linear(in_features, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                *(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU()),
                *(nn.Dropout(0.1), nn.Linear(width, width)),
            )
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.ReLU(), nn.Linear(width, out_features))

    def forward(self, rows: Tensor) -> Tensor:
        hidden = self.first(rows)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden)
