"""A fitted model gives its architecture's scores after its head, before and after it is stored."""

import numpy as np
import pytest
import torch
from torch import nn

from fl_dp.data.encoding.features import Block, Encoding
from fl_dp.models.custom import Custom
from fl_dp.models.dense import Mlp
from fl_dp.models.fitted import Head, fitted_with
from fl_dp.runner.model_files import ClientModels, StoredModel
from fl_dp.streams import Streams
from fl_dp.tasks.classification import Classification
from fl_dp.tracking.models import WITHOUT_DP, read_folder

ROWS = np.random.default_rng(0).normal(size=(20, 5)).astype(np.float32)
MATRIX, OFFSETS = np.array([[2, 1, 0], [0, -1, 0], [0.5, 0, 3]]), np.array([1, -2, 0.25])
HEAD = Head.of(lambda scores: scores @ MATRIX + OFFSETS, 3)


class Squashed(nn.Module):
    """It ends in no dense layer, so a head cannot be folded into it."""

    def __init__(self, in_features, out_features):
        super().__init__()
        self.layer = nn.Linear(in_features, out_features)

    def forward(self, rows):
        return self.layer(rows).tanh()


@pytest.mark.parametrize("model", [Mlp((4,)), Custom(Squashed, {})], ids=["dense", "module"])
def test_the_shared_model_and_each_clients_keep_their_scores_through_their_files(model, tmp_path):
    architecture = model.build(5, 3)
    weights = [architecture.initial(Streams(seed)) for seed in range(3)]
    fitted = [fitted_with(architecture, one, 5).with_head(HEAD) for one in weights]
    encoding, classes = Encoding(block=Block((5,), 0.0, 1.0)), ("a", "b", "c")
    stored = StoredModel(fitted[0], Classification(), encoding, classes, "y", {}, None, WITHOUT_DP)
    stored.save(tmp_path / "model", ClientModels(["north", "south"], fitted[1:], private=False))

    for client, one, before in zip([None, "north", "south"], weights, fitted, strict=True):
        expected = architecture.scores(one, ROWS) @ MATRIX + OFFSETS
        loaded = StoredModel.load(read_folder(tmp_path, client)).fitted
        by_module = loaded.module()(torch.tensor(ROWS)).detach()
        for scores in (before.scores(ROWS), loaded.scores(ROWS), by_module):
            np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_a_network_loses_the_features_that_an_audit_added():
    network = Mlp((4,)).build(7, 2)
    weights = network.initial(Streams(0))
    expected = network.scores(weights, np.pad(ROWS, ((0, 0), (0, 2))))
    np.testing.assert_allclose(fitted_with(network, weights, 5).scores(ROWS), expected, atol=1e-6)
