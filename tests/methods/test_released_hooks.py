from dataclasses import dataclass, replace

import numpy as np
import pytest

import fl_dp
from fl_dp.extend import DpSgd, Mechanism
from fl_dp.methods.fedavgm import FedAvgM
from fl_dp.methods.released.settings import adapted
from tests.builders import job, synthetic, trained


@dataclass(frozen=True)
class Erasing(DpSgd):
    """Does not set `changes_rows`, and changes the rows in place."""

    def prepare(self, federation):
        federation.data.train.features[:] = 0
        return federation.data


def test_changed_rows_are_trained_on_by_their_own_job_alone(small):
    targets = ["fl_dp.extend.DpSgd", Erasing, "fl_dp.methods.dpsgd.DpSgd"]
    quiet = *small, "epsilon=1e6", "rounds=40", "training.lr=0.5"
    before, erased, after = fl_dp.sweep(*quiet, {"mechanism._target_": targets}, n_jobs=1)["f1"]
    assert before == after > 0.7 and erased == 0


@dataclass(frozen=True)
class Solving(Mechanism):
    def solve(self, federation, lane):
        return np.full(len(lane.start), 7.0)


@dataclass(frozen=True)
class Declining(Solving):
    solves = False


def test_a_solver_is_used_unless_its_class_declines():
    solved, stepped = (
        trained(synthetic(), job(mechanism=adapted(m()))) for m in (Solving, Declining)
    )
    assert set(solved.state.weights) == {7} and 7 not in stepped.state.weights


def test_hooks_combine_with_a_later_algorithm():
    settings = {"algorithm": FedAvgM("size", 1, 0.5), "rounds": 3}
    hooked = trained(synthetic(), job(mechanism=adapted(DpSgd()), **settings))
    assert hooked.state.weights == pytest.approx(
        trained(synthetic(), job(**settings)).state.weights
    )


@dataclass(frozen=True)
class Resting(Mechanism):
    def prepare(self, federation):
        plan = federation.plans[0]
        federation.plans[0] = replace(plan, schedule=replace(plan.schedule, steps=0))
        return federation.data


def test_a_plan_that_a_hook_changes_is_the_one_that_runs():
    done = trained(synthetic(), job(mechanism=adapted(Resting()), nodes=1))
    assert done.rounds_done == 2 and not done.state.weights.any()
