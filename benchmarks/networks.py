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


class _ImageBlock(nn.Module):
    def __init__(self, inputs: int, channels: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *(nn.Conv2d(inputs, channels, 3, stride, 1, bias=False), nn.GroupNorm(4, channels)),
            nn.ReLU(),
            *(nn.Conv2d(channels, channels, 3, 1, 1, bias=False), nn.GroupNorm(4, channels)),
        )
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.append(nn.Conv2d(inputs, channels, 1, stride, bias=False))
            self.shortcut.append(nn.GroupNorm(4, channels))

    def forward(self, images: Tensor) -> Tensor:
        return (self.branch(images) + self.shortcut(images)).relu()


class ResNet(nn.Sequential):
    """The ResNet for CIFAR-10 of He et al. 2016, with one block in each stage, and GroupNorm."""

    def __init__(self, in_shape: tuple[int, ...], out_features: int) -> None:
        super().__init__(
            *(nn.Conv2d(in_shape[0], 16, 3, 1, 1, bias=False), nn.GroupNorm(4, 16), nn.ReLU()),
            *(_ImageBlock(16, 16, 1), _ImageBlock(16, 32, 2), _ImageBlock(32, 64, 2)),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, out_features)),
        )
