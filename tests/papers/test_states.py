import pandas as pd
import pytest

import fl_dp
from tests import figures


@pytest.mark.slow
def test_each_groups_cost_is_its_change_from_the_run_without_dp(small, unrendered):
    runs = fl_dp.sweep(
        *small,
        "tracking.experiment=states",
        "dataset.protected=sex,site",
        epsilon=[1, float("inf")],
        decision=["argmax", "odds"],
        seed=range(2),
    )
    report = fl_dp.report("states", figures="states,trade_offs")
    assert figures.spoilt(report) == {}
    folder = report.page.parent
    costs = pd.read_csv(folder / "cost_by_group.csv").set_index("group")
    plain = runs[(runs["decision"] == "argmax") & (runs["dataset.protected"] == "sex")]
    private, base = (own for _, own in plain.groupby("epsilon"))
    changes = {g: private[m].mean() - base[m].mean() for g in "FM" for m in [f"fairness/tpr/{g}"]}
    shown = costs.loc["F", ["tpr change", "tpr change, less the privileged"]]
    assert shown.tolist() == pytest.approx([changes["F"], changes["F"] - changes["M"]])
    assert changes["F"] != changes["M"] != 0 and len(costs) == 5
    assert len(pd.read_csv(folder / "differences.csv")) == 4 and (folder / "states.png").exists()
