import numpy as np
import pytest

from fl_dp.evaluation.chance import GroupSizes
from fl_dp.evaluation.fairness import fairness
from fl_dp.evaluation.tally import count_outcomes

GROUPS = np.repeat([0, 0, 1, 1, 2, 2], [900, 300, 400, 31, 49, 0])
LABELS = np.repeat([0, 1] * 3, [900, 300, 400, 31, 49, 0])
SIZES = GroupSizes.of("abc", GROUPS, LABELS)


def measured(chances, seed=0):
    """Of a model that predicts each row positive with its chance."""
    guesses = 1 * (np.random.default_rng(seed).random(len(LABELS)) < chances)
    return fairness(count_outcomes(GROUPS, LABELS, guesses[None], 3)[0], "abc", 0, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gap", "chances"),
    [("equalized_odds", np.where(LABELS, 0.4, 0.02)), ("demographic_parity", 0.2)],
)
def test_the_floor_is_what_models_that_are_fair_by_construction_score(gap, chances):
    models, metric = [measured(chances, seed) for seed in range(1500)], f"fairness/{gap}_difference"
    floors = [SIZES.gaps_if_fair(each)[metric] for each in models[:30]]
    assert np.mean(floors) == pytest.approx(np.mean([each[metric] for each in models]), rel=0.05)


def test_small_groups_and_models_that_hardly_ever_say_yes_are_named():
    assert SIZES.too_small() == ["b (31 positives)", "c (0 positives)"]
    assert SIZES.predicts_few_positives(measured(LABELS * 0.05))
    assert not SIZES.predicts_few_positives(measured(LABELS * 0.2))
