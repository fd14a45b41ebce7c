from dataclasses import dataclass

import pytest
from torch import nn

import fl_dp
from fl_dp.extend import Algorithm


@dataclass(frozen=True)
class Scheduled(Algorithm):
    milestones: tuple[int, ...] = ()
    rates: list[float] | None = None
    hidden: int = 0
    either: int | list[int] = 0


class Net(nn.Module):
    def __init__(self, i, o, widths: list[int], kernels=(3, 3), hidden=None, depth=1):
        super().__init__()


ALGORITHM, MODEL = {"algorithm._target_": Scheduled}, {"model": Net, "model.widths": [1]}


@pytest.mark.parametrize(
    ("part", "key", "jobs"),
    [
        (ALGORITHM, "algorithm.milestones", 1),
        (ALGORITHM, "algorithm.rates", 1),
        (ALGORITHM, "algorithm.hidden", 2),
        (ALGORITHM, "algorithm.either", 2),
        (MODEL, "model.widths", 1),
        (MODEL, "model.kernels", 1),
        (MODEL, "model.hidden", 1),
        (MODEL, "model.depth", 2),
        ({}, "model.hidden", 1),
        ({}, "dataset.drop", 1),
        ({}, "training.class_weights", 1),
        ({}, "training.batch_size", 2),
        ({"partition": ["iid", "dirichlet"]}, "partition.alpha", 3),
    ],
)
def test_a_list_is_an_axis_unless_the_setting_takes_a_list(part, key, jobs):
    assert len(fl_dp.sweep(part, {key: [4, 8]}, dry_run=True)) == jobs


def test_a_list_of_lists_is_an_axis_and_an_empty_list_is_a_value_only_where_it_can_be():
    swept = fl_dp.sweep(ALGORITHM, {"algorithm.milestones": [[1, 2], []]}, dry_run=True)
    assert swept["algorithm.milestones"].tolist() == ["[1,2]", "[]"]
    assert fl_dp.sweep({"model.hidden": []}, dry_run=True)["model.hidden"].item() == "[]"
    with pytest.raises(fl_dp.FlDpError, match="no values"):
        fl_dp.sweep({"training.lr": []}, dry_run=True)
