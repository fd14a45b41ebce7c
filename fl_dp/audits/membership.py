"""The loss-threshold membership test of Yeom et al. 2018, on the final model."""

from dataclasses import dataclass

import numpy as np

from fl_dp.data.dataset import Split
from fl_dp.data.encoding import clip_rows
from fl_dp.evaluation.ranking import Ranking
from fl_dp.federated.audit import Audit, Target
from fl_dp.federated.context import Memory
from fl_dp.models.losses import loss_of


@dataclass(frozen=True)
class Membership(Audit):
    def results(self, target: Target, model: np.ndarray, memory: Memory) -> dict[str, float]:
        data = target.source
        members, others = _losses(target, model, data.train), _losses(target, model, data.held_out)
        metrics = {f"audit/{name}": value for name, value in separation(members, others).items()}
        for index, group in enumerate(data.groups):
            found = separation(
                members[data.train.groups == index], others[data.held_out.groups == index]
            )
            metrics |= {f"audit/{name}/{group}": value for name, value in found.items()}
        return metrics


def _losses(target: Target, model: np.ndarray, split: Split) -> np.ndarray:
    features = clip_rows(split.features, target.data.encoding.row_norm)
    scores = target.architecture.scores(model, features).astype(float)
    own = split.labels[:, None] == np.arange(scores.shape[1])
    return loss_of(target.architecture.hinge).value(scores, own)


def separation(members: np.ndarray, others: np.ndarray) -> dict[str, float]:
    """How well a low loss tells members from others."""
    if not len(members) or not len(others):
        return {"auc": np.nan, "tpr_at_1pct_fpr": np.nan}
    ranking = Ranking.of(np.concatenate([members, others])[None], others[None])
    return {
        "auc": float(ranking.roc_auc()[0]),
        "tpr_at_1pct_fpr": float(np.mean(members < ranking.positives[0, len(others) // 100])),
    }
