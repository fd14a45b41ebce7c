"""The metrics of a predicted quantity, in its own units."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fl_dp.arrays import Array, cast, namespace
from fl_dp.evaluation.evaluator import Evaluator
from fl_dp.evaluation.fairness import gap
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.evaluation.tally import ratio


@dataclass(frozen=True)
class Errors(Evaluator):
    def summarise(self, scores: Array, predictions: Array, held_out: HeldOut) -> dict[str, Array]:
        xp, truth = namespace(scores), cast(held_out.targets[:, 1], "float64")
        errors, spread = predictions - truth, predictions - predictions.mean(axis=1)[:, None]
        each = xp.stack([errors**2, abs(errors), errors], 1)
        sets = [slice(None), *(rows for rows, _ in held_out.rows_of_group)]
        return {
            "errors": xp.stack([each[..., rows].sum(axis=-1) for rows in sets], 1),
            "line": xp.stack([(spread * truth).sum(axis=1), (spread**2).sum(axis=1)], 1),
            "loss": held_out.loss.value(scores, held_out.targets).mean(axis=-1),
        }

    def metrics(self, summary: dict[str, np.ndarray], held_out: HeldOut) -> dict[str, float]:
        rows, groups = held_out.on_host, held_out.group_names
        assert rows.values is not None
        sizes = np.array([len(rows), *held_out.group_sizes.sum(axis=1)])
        mse, mae, mean = ratio(summary["errors"].T, sizes)
        found: dict[str, Any] = {
            "mse": mse[0],
            "mae": mae[0],
            "r2": 1 - ratio(mse[0], rows.values[:, 1].var(dtype=float)),
            "calibration/mean_error": mean[0],
            "calibration/slope": ratio(*summary["line"]),
            "loss": summary["loss"],
        }
        by_group = {"fairness/mse": mse, "fairness/mae": mae, "calibration/mean_error": mean}
        for name, values in by_group.items():
            found |= {f"{name}/{g}": value for g, value in zip(groups, values[1:], strict=True)}
        return found | ({"fairness/mae_difference": float(gap(mae[1:]))} if groups else {})
