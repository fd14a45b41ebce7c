"""Membership attacks on the final model, which try to tell its training rows from held-out ones.

The first attack takes a low loss as a sign of membership (Yeom et al. 2018). The second compares
the model's confidence in a row with that of reference models which did not train on the row. It is
the offline LiRA of Carlini et al. (2022), with one variance for all rows.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fl_dp.audits.shadows import train_shadows
from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.encoding.features import clip_rows
from fl_dp.data.encoding.sparse import in_pieces
from fl_dp.errors import require
from fl_dp.evaluation.ranking import Ranking
from fl_dp.federated.audit import Audit, Target, verdict
from fl_dp.federated.round import Memory
from fl_dp.needs import Need

_RISK = 0.005  # the chance that the confidence bound on a true or a false positive rate is wrong
_MOST_SHADOWS = 256  # each takes as long as the run, and keeps a margin for every row


@dataclass(frozen=True)
class Membership(Audit):
    """The membership audit, which fails if an attack finds more members than ε and δ allow.

    `shadows` is the number of reference models. With none, only the attack by loss is run.
    """

    shadows: int = 0

    needs: ClassVar = (Need.CLASSES,)

    def __post_init__(self) -> None:
        advice = f"give an even number of reference models up to {_MOST_SHADOWS}, or 0 for none."
        require(
            self.shadows in range(0, _MOST_SHADOWS + 1, 2), "audit.shadows", self.shadows, advice
        )

    def results(self, target: Target, model: np.ndarray, memory: Memory) -> dict[str, float]:
        """Run the attacks, score them on all rows and within each group, and give the verdict."""
        data = _with_held_out_rows(target)
        rows = data.train
        non_members = len(target.source.held_out)
        members = len(rows) - non_members
        is_member = np.arange(len(rows)) < members

        # Each attack gives each row a value, and the lower it is, the likelier the row is a member.
        # The attacks are keyed by the prefix of their metrics' names, and the subsets by a suffix.
        attacks = {"": target.architecture.loss.value(*_scores_and_targets(target, model, rows))}
        if self.shadows:
            attacks["reference_"] = -self._excess_margins(target, model, data)
        subsets = {"": np.ones(len(rows), bool)}
        subsets |= {f"/{name}": rows.groups == index for index, name in enumerate(data.groups)}
        metrics: dict[str, float] = {}
        for prefix, values in attacks.items():
            for suffix, in_subset in subsets.items():
                success = separation(values[in_subset & is_member], values[in_subset & ~is_member])
                for name, value in success.items():
                    metrics[f"audit/{prefix}{name}{suffix}"] = value
        metrics["audit/tpr_allowed"] = _allowed_tpr(target, 0.01)

        # Both rates are estimates, so the verdict takes each at its most favourable to the run.
        allowed = _allowed_tpr(target, _fpr_upper_bound(non_members))
        rates = (metrics[f"audit/{prefix}tpr_at_1pct_fpr"] for prefix in attacks)
        failed = any(_tpr_lower_bound(rate, members) > allowed for rate in rates)
        # On most tables these attacks find nothing even without DP, so they can confirm nothing.
        return metrics | verdict(failed, sharp=False)

    def _excess_margins(self, target: Target, model: np.ndarray, data: Dataset) -> np.ndarray:
        """Find how far each row's margin exceeds that in the reference models that never saw it."""
        shadows, trained_on = train_shadows(target, data, self.shadows)
        shadow_margins = np.array([_margins(target, shadow, data.train) for shadow in shadows])
        as_member = np.mean(shadow_margins, axis=0, where=trained_on)
        as_non_member = np.mean(shadow_margins, axis=0, where=~trained_on)
        margins = _margins(target, model, data.train)
        # The run had more rows and its noise, so its margins may lie on another scale.
        middle = (as_member + as_non_member) / 2
        slope, offset = np.polyfit(middle, margins, 1) if np.ptp(middle) > 0 else (0.0, 0.0)
        return margins - offset - slope * as_non_member


def _with_held_out_rows(target: Target) -> Dataset:
    """Append the held-out rows to the training rows, all clipped as the model takes them."""
    source = target.source
    rows = Split.joined(source.train, source.held_out)
    features = clip_rows(rows.features, target.data.encoding.row_norm)
    return replace(source, train=replace(rows, features=features))


def _scores_and_targets(
    target: Target, model: np.ndarray, rows: Split
) -> tuple[np.ndarray, np.ndarray]:
    """Return the model's scores and a mask of the true classes, both as (rows, classes)."""
    by_piece = [target.architecture.scores(model, piece) for piece in in_pieces(rows.features)]
    scores = np.concatenate(by_piece).astype(float)
    return scores, rows.targets(scores.shape[1])


def _margins(target: Target, model: np.ndarray, rows: Split) -> np.ndarray:
    """Compute each row's margin, which is the log-odds that the model gives to its true class."""
    scores, is_true_class = _scores_and_targets(target, model, rows)
    other_scores = np.where(is_true_class, -np.inf, scores)
    return scores[is_true_class] - np.logaddexp.reduce(other_scores, axis=1)


def _allowed_tpr(target: Target, fpr: float) -> float:
    """Find the highest true positive rate that the run's ε and δ allow at a false positive rate.

    (ε, δ)-DP bounds the rate of hits among members, and also that of rejections among the others.
    """
    epsilon = max(client.ledger.epsilon() for client in target.clients)
    delta = max(client.ledger.delta() for client in target.clients)
    from_hits = math.exp(min(epsilon, 700)) * fpr + delta  # a larger power would overflow
    from_rejections = 1 - math.exp(-epsilon) * (1 - fpr - delta)
    return min(from_hits, from_rejections, 1.0)


def _fpr_upper_bound(non_members: int) -> float:
    """Bound the false positive rate of a threshold that flags 1% of these (Clopper–Pearson)."""
    from scipy.special import betaincinv

    flagged = non_members // 100
    return float(betaincinv(flagged + 1, non_members - flagged, 1 - _RISK))


def _tpr_lower_bound(rate: float, members: int) -> float:
    """Bound the true positive rate, given the rate seen among these members (Clopper–Pearson)."""
    from scipy.special import betaincinv

    flagged = round(rate * members)
    return float(betaincinv(flagged, members - flagged + 1, _RISK)) if flagged else 0.0


def separation(members: np.ndarray, others: np.ndarray) -> dict[str, float]:
    """Measure how well a low value tells members from others.

    It returns the AUC, and the true positive rate at a false positive rate of 1%. Both are NaN if
    either side has no rows.
    """
    if not len(members) or not len(others):
        return {"auc": np.nan, "tpr_at_1pct_fpr": np.nan}
    ranking = Ranking.of(np.concatenate([members, others])[None], others[None])
    threshold = ranking.positives[0, len(others) // 100]  # at most 1% of the others lie below it
    return {
        "auc": float(ranking.roc_auc()[0]),
        "tpr_at_1pct_fpr": float(np.mean(members < threshold)),
    }
