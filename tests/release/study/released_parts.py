"""The module of a custom model that b20e0ed stored."""

from torch import nn


class Net(nn.Module):
    def __init__(self, in_features, out_features, hidden=(4,)):
        super().__init__()
        self.first = nn.Linear(in_features, hidden[0])
        self.rest = nn.Sequential(nn.Tanh(), nn.Dropout(0.1), nn.Linear(hidden[0], out_features))

    def forward(self, rows):
        return self.rest(self.first(rows))
