import numpy as np
import pytest
import torch
from torch import nn

from fl_dp.errors import FlDpError
from fl_dp.models.custom import Custom
from tests.builders import job, synthetic, trained

DATA, OPACUS = synthetic(), ("opacus", "cpu")


def convolving(width, classes, channels=2):
    frozen = nn.Linear(width, width).requires_grad_(False)
    middle = nn.Unflatten(1, (1, width)), nn.Conv1d(1, channels, 3), nn.GroupNorm(1, channels)
    return nn.Sequential(frozen, *middle, nn.Dropout(0.1), nn.Flatten(), nn.LazyLinear(classes))


@pytest.mark.slow
def test_a_module_that_opacus_accepts_learns_and_is_repeatable():
    settings = job(
        50.0, model=Custom(convolving, {"channels": 4}), rounds=10, batch_size=25, lr=1.0, l2=0
    )
    first = trained(DATA, settings, on=OPACUS)
    torch.manual_seed(123)
    np.testing.assert_array_equal(
        trained(DATA, settings, on=OPACUS).state.weights, first.state.weights
    )
    commonest = np.bincount(DATA.test.labels).max() / len(DATA.test)
    assert first.state.history[-1]["accuracy"] > commonest + 0.1


class Centred(nn.Linear):
    def forward(self, rows):
        return super().forward(rows - rows.mean(0))


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda i, o: nn.Sequential(nn.Linear(i, o), nn.BatchNorm1d(o)), r"'1' \(BatchNorm1d\)"),
        (
            lambda i, o: nn.Sequential(nn.BatchNorm1d(i, affine=False), nn.Linear(i, o)),
            "BatchNorm1d",
        ),
        (lambda i, o: nn.Linear(i, 5), r"shape \(3, 5\)"),
        (Centred, "other rows"),
    ],
)
def test_a_module_that_is_not_safe_is_refused(factory, message):
    with pytest.raises(FlDpError, match=message):
        Custom(factory, {}).build(6, 2)


def test_any_change_to_what_a_module_computes_changes_its_digest():
    def making(width, activation):
        return lambda i, o: nn.Sequential(
            nn.Linear(i, width), Applying(activation), nn.Linear(width, o)
        )

    variants = [(4, torch.relu), (4, torch.relu), (5, torch.relu), (4, torch.tanh)]
    same, again, *changed = (Custom(making(*v), {}).digest(6, 2) for v in variants)
    assert same == again and len({same, *changed}) == 3


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, rows):
        return self.function(rows)


def test_an_in_place_activation_is_accepted():
    model = Custom(lambda i, o: nn.Sequential(nn.Linear(i, 4), nn.ReLU(True), nn.Linear(4, o)), {})
    assert not trained(DATA, job(model=model, rounds=1), on=OPACUS).failure
